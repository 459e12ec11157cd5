"""Arithmetic that kernels inline. All of it is in fp32: 16-bit numbers are only stored and fed to `dot`."""

import triton
import triton.language as tl

from aquaserve.kernels.triton.constants import INTERPRETED, PAGE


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
