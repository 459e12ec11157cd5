"""Checks of the recurrent layers' kernels. States lie in shuffled blocks, and every other byte is NaN."""

import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import TAPS, Recurrence, RecurrentWeights, States
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.kernels.worklist import StateSegment, Worklist

LAYERS, ENTRIES = 2, 6


def check_recurrent(
    backend: Backend, shape: Recurrence, dtype: torch.dtype, tokens: int = 70, skipped_bytes: int = 0
) -> list[CheckResult]:
    """Checks `convolve` and `scan` over two steps: from nothing, in place, from a snapshot, and leaving some.

    `skipped_bytes` of the arena come before the states, and are never touched.
    """
    rng, device, activations = torch.Generator().manual_seed(0), backend.device, backend.activation_dtype(dtype)

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=rng).to(device)

    heads = shape.heads
    weights = RecurrentWeights(
        random(TAPS, shape.channels), random(shape.channels), random(heads).exp() / 4, 3 * random(heads), random(heads)
    )
    parts = -(-LAYERS * shape.tiles // 3)
    block_bytes = 3 * shape.tile_bytes + 256
    skipped = -(-skipped_bytes // block_bytes)
    table = (torch.randperm(ENTRIES * parts, generator=rng) + skipped).int().view(ENTRIES, parts).to(device)
    steps = (
        [StateSegment(0, tokens, -1, 0, 1, tokens - 5), StateSegment(tokens, 1, -1, 2, -1, 0)],
        [
            StateSegment(0, 1, 0, 0, 3, 1),
            StateSegment(1, tokens - 4, 1, 4, 5, 2),
            StateSegment(tokens - 3, 2, 2, 2, -1, 0),
            StateSegment(tokens - 1, 2, 1, -1, -1, 0),
        ],
    )
    width = heads * (1 + shape.delta_rule)
    inputs = [
        random(tokens + 1, shape.channels + width).to(activations).split([shape.channels, width], 1) for _ in steps
    ]

    def run(by: Backend) -> dict[str, Tensor]:
        arena = torch.empty(skipped + ENTRIES * parts, block_bytes, dtype=torch.uint8, device=device)
        arena[skipped:].fill_(255)
        states, convolved, scanned = States(shape, arena, table), [], []
        for segments, (x, gates) in zip(steps, inputs, strict=True):
            work = Worklist(StateSegment, len(segments), device).fill(segments)
            convolved.append(by.convolve(x, weights, states, work, LAYERS - 1))
            scanned.append(by.scan(x, gates, weights, states, work, LAYERS - 1))
        kept = arena[skipped:].view(torch.float32).nan_to_num(0.0)
        return {"convolve": torch.cat(convolved), "scan": torch.cat(scanned), "scan: states": kept}

    got, want = run(backend), run(ReferenceBackend(device))
    return [CheckResult(name, relative_error(got[name], want[name]), rounding_limit(activations)) for name in want]
