"""Arithmetic that kernels inline. All of it is in fp32: 16-bit numbers are only stored and fed to `dot`."""

import triton
import triton.language as tl

from aquaserve.kernels.triton.constants import (
    CLAMPED,
    CLAMPED_LIMIT,
    CLAMPED_SLOPE,
    GELU,
    INTERPRETED,
    PAGE,
    SILU,
    UNSEEN,
)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` + a @ b. fp32 operands are not rounded to tf32."""
    if INTERPRETED:  # the interpreter would multiply bf16's bit patterns as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def activate(x: tl.tensor, gates: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`layout.Activation` has the formulas."""
    if ACTIVATION == SILU:
        factors = silu(gates)
    elif ACTIVATION == GELU:
        factors = gates * sigmoid(gates * (1.59576912 + 0.07135482 * gates * gates))
    elif ACTIVATION == CLAMPED:
        x = tl.clamp(x, -CLAMPED_LIMIT, CLAMPED_LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1
        gates = tl.minimum(gates, CLAMPED_LIMIT, propagate_nan=tl.PropagateNan.ALL)
        factors = gates * sigmoid(gates * CLAMPED_SLOPE)
    else:
        factors = sigmoid(gates)
    return factors * x


@triton.jit
def cap_and_hide(scores: tl.tensor, distance: tl.tensor, WINDOW: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """Soft-caps scores at CAP, in their own units, and hides keys that are WINDOW or more before their query."""
    if CAP > 0:
        scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP)))
    if WINDOW > 0:
        scores = tl.where(distance < WINDOW, scores, UNSEEN)
    return scores


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 0, 2, 1))


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def _times_halves(x: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    left, right = _halves(columns)
    zeros = tl.full([x.shape[0], left.shape[1]], 0.0, tl.float32)
    return _side_by_side(dot(x, tl.load(rows + left), zeros), dot(x, tl.load(rows + right), zeros))


@triton.jit
def change_basis(x: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """x times the matrix at pointers `rows` [D, 1] plus `columns` [1, D]. The widest is staged in quarters."""
    if x.shape[1] > 128:
        left, right = _halves(columns)
        y = _side_by_side(_times_halves(x, rows, left), _times_halves(x, rows, right))
    else:
        y = dot(x, tl.load(rows + columns), tl.full(x.shape, 0.0, tl.float32))
    return y


@triton.jit
def saturate(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to `dtype`, saturating fp16: one infinity would turn all of its token's later layers into NaN."""
    if dtype == tl.float16:
        x = tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    return x.to(dtype)


@triton.jit
def apply_rope(
    x: tl.tensor, partner: tl.tensor, rope: tl.tensor, page: tl.tensor, d: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """RoPE on rows `d` [n, 1] of a head's page, given rows d ^ D/2 too. A negated `partner` gives the inverse."""
    at = rope + page * (D * PAGE) + d % (D // 2) * PAGE + tl.arange(0, PAGE)[None, :]
    return x * tl.load(at) + tl.where(d < D // 2, -partner, partner) * tl.load(at + D // 2 * PAGE)
