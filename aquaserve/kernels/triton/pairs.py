"""Unpacks quantized weights to 16-bit floats, two with each instruction.

A *pair* is an int32 that holds two such floats. Its codes are those at the same place in each half of a word. Pairs
are computed in PTX, since the compiler would split them and join them again.
"""

import triton
import triton.language as tl

from aquaserve.kernels.triton.constants import INTERPRETED
from aquaserve.kernels.triton.dequantize import FP4, FP8

_BOTH = tl.constexpr(0x10001)
_SIGNS = tl.constexpr(-0x7FFF8000)


@triton.jit
def _floats(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each pair's floats, along a new axis."""
    if INTERPRETED and dtype == tl.bfloat16:  # whose subnormal numbers it would misread
        floats = tl.join(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        floats = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)
    return floats


@triton.jit
def _bits(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # to which it rounds toward 0, and a GPU to the nearest
        x = (x.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    return x.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """a · b + c, for pairs."""
    if INTERPRETED:
        exact = _floats(a, dtype).to(tl.float32) * _floats(b, dtype).to(tl.float32) + _floats(c, dtype).to(tl.float32)
        low, high = tl.split(_bits(exact, dtype))
        pairs = low | high << 16
    else:
        PTX: tl.constexpr = f"fma.rn.{'bf16' if dtype == tl.bfloat16 else 'f16'}x2 $0, $1, $2, $3;"
        pairs = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    return pairs


@triton.jit
def _masked(words: tl.tensor, LEFT: tl.constexpr, MASK: tl.constexpr, flipped: tl.tensor) -> tl.tensor:
    """words << LEFT & MASK ^ flipped. LEFT may be negative."""
    moved = words << LEFT if LEFT >= 0 else words >> -LEFT
    if INTERPRETED:
        pairs = moved & MASK ^ flipped
    else:  # one instruction, where the compiler takes two
        operands = [moved, tl.full([], MASK, tl.int32), flipped + tl.zeros_like(words)]
        pairs = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", operands, tl.int32, True, 1)
    return pairs


@triton.jit
def _for_each_word(groups: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From fp32 [n, groups] to pairs [n, 4], which hold their group's number twice."""
    N: tl.constexpr = groups.shape[0]
    pairs = (_bits(groups, dtype) * _BOTH)[:, :, None]
    return tl.reshape(tl.broadcast_to(pairs, [N, groups.shape[1], 4 // groups.shape[1]]), [N, 4])


@triton.jit
def _weights(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor,
    AT: tl.constexpr, GRID: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The pairs for the codes at bit AT."""
    MANTISSA: tl.constexpr = dtype.fp_mantissa_width
    WHOLE: tl.constexpr = (dtype.exponent_bias + MANTISSA << MANTISSA) * _BOTH  # floats whose last bit is worth 1
    nothing = tl.full([words.shape[0], 1], 0.0, tl.float32)
    factor, shift = nothing + 1, nothing if zero is None else -zero.to(tl.float32)
    if GRID >= FP4:  # its bits become a float's, whose exponent has another bias
        PLACE: tl.constexpr = MANTISSA - (3 if GRID == FP8 else 1)
        signs = words << 16 - BITS - AT & _SIGNS
        pairs = _masked(words, PLACE - AT, ((1 << BITS - 1) - 1 << PLACE) * _BOTH, signs)
        factor *= 2.0 ** (dtype.exponent_bias - (7 if GRID == FP8 else 1))
    elif BITS <= MANTISSA:
        pairs = _masked(words, -AT, ((1 << BITS) - 1) * _BOTH, WHOLE)
        shift -= (1 << MANTISSA) + (1 << BITS - 1)
    else:  # bf16 has room for 7 bits. The eighth says whether to take off 128 or 256.
        less = _masked(words, -AT, 0x80 * _BOTH, WHOLE | 0x80 * _BOTH | _SIGNS)
        pairs = _fma(_masked(words, -AT, 0x7F * _BOTH, WHOLE), _for_each_word(factor, dtype), less, dtype)
    if zero is not None or scale is None or (GRID < FP4 and BITS <= MANTISSA):
        pairs = _fma(pairs, _for_each_word(factor, dtype), _for_each_word(shift, dtype), dtype)
        factor = nothing + 1
    if scale is not None:
        pairs = _fma(pairs, _for_each_word(factor * scale, dtype), _for_each_word(nothing, dtype), dtype)
    return pairs


@triton.jit
def unpack_words(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, GRID: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """From int32 [n, 4] to weights in their outputs' units, [n, 128 / BITS], pair after pair.

    `scale` and `zero` are [n, groups] or None. Zeros are whole numbers.
    """
    pairs = tl.join(
        _weights(words, scale, zero, 0, GRID, BITS, dtype), _weights(words, scale, zero, 8, GRID, BITS, dtype)
    )
    if BITS == 4:
        odd = _weights(words, scale, zero, 4, GRID, BITS, dtype), _weights(words, scale, zero, 12, GRID, BITS, dtype)
        pairs = tl.join(pairs, tl.join(odd[0], odd[1]))
    return tl.reshape(_floats(pairs, dtype), [words.shape[0], 128 // BITS]).to(dtype)
