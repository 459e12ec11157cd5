"""Times the decoder's element-wise kernels, and holds the RoPE kernel that the baselines use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.config.paging import pages_for
from aquaserve.kernels.check.cache import random_rope
from aquaserve.kernels.layout import TAPS, Activation, RecurrentWeights, States
from aquaserve.kernels.quantized import nearest
from aquaserve.kernels.reference import dense as reference
from aquaserve.kernels.reference import recurrent
from aquaserve.kernels.triton import dense
from aquaserve.kernels.triton.constants import PAGE
from aquaserve.kernels.worklist import StateSegment, Worklist
from aquaserve.models.quantization.scheme import AT_LOAD
from gpu.jobs import Jobs
from gpu.scale import Scale
from gpu.table import Row
from gpu.timer import race

_TILE = 2048  # elements for a program of four warps: two 16-byte loads a thread


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    x: tl.tensor, positions: tl.tensor, rope: tl.tensor, out: tl.tensor, stride: int, tokens: int,
    H: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    head = tl.arange(0, HEADS)[None, :, None]
    d = tl.arange(0, D // 2)[None, None, :]
    position = tl.load(positions + token, token < tokens, 0)
    angle = rope + (position // PAGE * D + d) * PAGE + position % PAGE
    cos, sin = tl.load(angle), tl.load(angle + D // 2 * PAGE)

    live = (token < tokens) & (head < H)
    source, target = x + token * stride + head * D + d, out + (token * H + head) * D + d
    a, b = tl.load(source, live, 0.0).to(tl.float32), tl.load(source + D // 2, live, 0.0).to(tl.float32)
    tl.store(target, a * cos - b * sin, live)
    tl.store(target + D // 2, b * cos + a * sin, live)


def rotate(x: Tensor, positions: Tensor, rope: Tensor) -> Tensor:
    """RoPE on every head of x, in one pass. A baseline that stores nothing needs it apart from the cache's kernel."""
    out, size = x.new_empty(x.shape), rope.shape[1]
    heads = x.shape[1] // size
    padded = triton.next_power_of_2(heads)
    together = max(1, _TILE // (padded * size))
    _rotate[(triton.cdiv(len(x), together),)](
        x, positions, rope, out, x.stride(0), len(x), heads, size, together, padded
    )
    return out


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
        lambda: rotate(x, at, rope),
        lambda: reference.rotate(x, at, rope),
        nbytes=2 * x.nbytes,
    )
    both = scale.random(tokens, 2 * scale.shape.ffn)
    gates, others = both.chunk(2, 1)
    yield race(
        f"gate, T={tokens}",
        lambda: dense.gate(others, gates, Activation.SILU),
        lambda: F.silu(gates) * others,
        nbytes=3 * gates.nbytes,
    )


def _time_quantized(scale: Scale, tokens: int) -> Iterator[Row]:
    """Beside cuBLAS on the same weights in bf16."""
    ops, x, weight = scale.backend(), scale.random(tokens, scale.hidden), scale.random(scale.shape.ffn, scale.hidden)
    for method, form in AT_LOAD.items():
        matrix = ops.pack(replace(nearest(weight, *form), fp8_inputs=True))
        ours = partial(_discarding, ops.linear, x, matrix)  # whose result the checks hold to the reference
        yield race(f"linear, {method}, T={tokens}", ours, partial(F.linear, x, weight), nbytes=matrix.data.nbytes)


def _discarding(call: Callable[..., Tensor], *arguments: object) -> None:
    call(*arguments)


def _time_recurrent(scale: Scale, tokens: int) -> Iterator[Row]:
    """One sequence from no state, beside the reference's chunked form."""
    ops = scale.backend()
    for name, shape in scale.recurrences.items():
        sizes = (TAPS, shape.channels), (shape.channels,), *[(shape.heads,)] * 3
        weights = RecurrentWeights(*(scale.random(*size).float().abs() / 4 for size in sizes))
        arena = torch.zeros(1, shape.tiles * shape.tile_bytes, dtype=torch.uint8, device=ops.device)
        states = States(shape, arena, torch.zeros(1, 1, dtype=torch.int32, device=ops.device))
        work = Worklist(StateSegment, 1, ops.device).fill([StateSegment(0, tokens, -1, 0, -1, 0)])
        x, gates = scale.random(tokens, shape.channels), scale.random(tokens, shape.heads * (1 + shape.delta_rule))
        for kernel, inputs in (("convolve", (x,)), ("scan", (x, gates))):
            ours, theirs = (partial(getattr(by, kernel), *inputs, weights, states, work, 0) for by in (ops, recurrent))
            yield race(f"{kernel}, {name}, T={tokens}", ours, theirs)


def _time_all(scale: Scale) -> Iterator[Row]:
    for tokens in scale.tokens:
        for timed in (_time, _time_quantized, _time_recurrent):
            yield from timed(scale, tokens)


def jobs(scale: Scale) -> Jobs:
    return [("timing the decoder's kernels", partial(_time_all, scale))]
