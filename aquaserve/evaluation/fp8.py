"""Simulates the cache that users would otherwise choose: keys after RoPE, and values, in E4M3 with a scale of 1.

That is what vLLM's `--kv-cache-dtype fp8` stores for a checkpoint that has no scales of its own.
"""

import torch
from torch import Tensor

from aquaserve.kernels.reference.dense import rotate
from aquaserve.kv_cache.cache import KVCache
from aquaserve.worker.model_runner import ModelRunner

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def _rounded(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).float()


class _RoundingCache:
    """A Context that rounds keys and values on their way into a cache."""

    def __init__(self, cache: KVCache, positions: Tensor) -> None:
        self._cache, self._positions, self.recurrence = cache, positions, cache.recurrence
        groups = zip(cache.placement.groups, cache.groups, strict=True)
        self._ropes = {n: rope for one, group in groups for n, rope in zip(one.group.layers, group.ropes, strict=True)}

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sink_bias: Tensor | None = None) -> Tensor:
        at, rope = self._positions, self._ropes[layer]
        keys = rotate(_rounded(rotate(k.float(), at, rope)), at, rope, inverse=True)
        return self._cache.attention(layer, q, keys.to(k.dtype), _rounded(v).to(v.dtype), sink_bias)


def simulate_fp8(runner: ModelRunner) -> None:
    """Makes a runner with an exact cache round what it stores. Its steps are then run eagerly."""

    def forward(rows: int) -> Tensor:
        assert runner.batch
        positions = [position for span in runner.batch.spans for position in range(span.start, span.end)]
        context = _RoundingCache(runner.cache, torch.tensor(positions, device=runner.ids.device))
        return runner.decoder.forward(runner.ids[:rows], context)

    runner.layers = forward
