"""Simulates the cache that users would otherwise choose: keys after RoPE, and values, in E4M3 with a scale of 1.

That is what vLLM's `--kv-cache-dtype fp8` stores for a checkpoint that has no scales of its own.
"""

import torch
from torch import Tensor

from aquaserve.kernels.reference.dense import rotate
from aquaserve.worker.model_runner import ModelRunner

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def _rounded(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).float()


def simulate_fp8(runner: ModelRunner) -> None:
    """Makes a runner with an exact cache round what it stores. Its steps are then run eagerly."""
    (group,) = runner.cache.groups

    def forward(rows: int) -> Tensor:
        assert runner.batch
        positions = [position for span in runner.batch.spans for position in range(span.start, span.end)]
        at = torch.tensor(positions, device=runner.ids.device)

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            rope = group.ropes[layer]
            keys = rotate(_rounded(rotate(k.float(), at, rope)), at, rope, inverse=True)
            return runner.cache.attention(layer, q, keys.to(k.dtype), _rounded(v).to(v.dtype))

        return runner.decoder.forward(runner.ids[:rows], attention)

    runner.layers = forward
