"""Times the decoder's element-wise kernels."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from aquaserve.config.paging import pages_for
from aquaserve.kernels.check.cache import random_rope
from aquaserve.kernels.reference import dense as reference
from aquaserve.kernels.triton import dense
from gpu.jobs import Jobs
from gpu.scale import Scale
from gpu.table import Row
from gpu.timer import race


def _time(scale: Scale, tokens: int) -> Iterator[Row]:
    ops, x, gain = scale.backend(), scale.random(tokens, scale.hidden), scale.random(scale.hidden)
    yield race(
        f"rms_norm, T={tokens}",
        lambda: ops.rms_norm(x, gain, 1e-5),
        lambda: F.rms_norm(x, gain.shape, gain, 1e-5),
        nbytes=2 * x.nbytes,
    )
    rope = random_rope(pages_for(tokens), scale.heads.size).to(x.device)
    at = torch.arange(tokens, dtype=torch.int32, device=x.device)
    yield race(
        f"rotate, T={tokens}",
        lambda: ops.rotate(x, at, rope),
        lambda: reference.rotate(x, at, rope),
        nbytes=2 * x.nbytes,
    )
    both = scale.random(tokens, 2 * scale.ffn)
    gates, others = both.chunk(2, 1)
    yield race(f"gate, T={tokens}", lambda: dense.gate(both), lambda: F.silu(gates) * others, nbytes=3 * gates.nbytes)


def _time_all(scale: Scale) -> Iterator[Row]:
    for tokens in scale.tokens:
        yield from _time(scale, tokens)


def jobs(scale: Scale) -> Jobs:
    return [("timing the decoder's kernels", partial(_time_all, scale))]
