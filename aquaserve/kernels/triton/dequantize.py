"""Unpacks quantized weights in registers, for the kernels that multiply by them."""

from typing import Any

import triton
import triton.language as tl

from aquaserve.kernels.layout import Matrix
from aquaserve.kernels.quantized import Grid, QuantizedMatrix
from aquaserve.kernels.triton.constants import INTERPRETED

FP4, FP8 = (tl.constexpr(int(grid)) for grid in (Grid.FP4, Grid.FP8))  # the grids before them are of integers


def arguments(matrix: Matrix) -> dict[str, Any]:
    """What a kernel is told of a matrix's quantization. It has none if `units` is None."""
    if not isinstance(matrix, QuantizedMatrix):
        return {"units": None, "scales": None, "zeros": None, "GRID": 0, "BITS": 8 * matrix.dtype.itemsize, "GROUP": 0}
    tensors = {"units": matrix.units, "scales": matrix.scales, "zeros": matrix.zeros}
    return tensors | {"GRID": int(matrix.grid), "BITS": matrix.grid.bits, "GROUP": matrix.group}


@triton.jit
def _values(codes: tl.tensor, GRID: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """From int32 codes to fp32, by moving bits: converting an integer is slow, and sm_80 has no FP8."""
    if GRID == FP8:
        values = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 256
    elif GRID == FP4:
        values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 16384
    else:
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + (1 << BITS - 1))
    return values


@triton.jit
def load_quantized(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, rows: tl.tensor, start: tl.tensor,
    PITCH: tl.constexpr, GRID: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """DEPTH columns from `start` of some `rows`, int64 [n, 1], as fp32 in their outputs' units. A row is PITCH bytes.

    Columns past the end are finite, and must meet inputs of 0.
    """
    BYTES: tl.constexpr = DEPTH * BITS // 8
    byte = start // DEPTH * BYTES + tl.arange(0, BYTES)[None, :]
    at = codes + rows * PITCH + byte
    raw = (tl.load(at) if PITCH % BYTES == 0 else tl.load(at, byte < PITCH, 0)).to(tl.int32)
    weights = _values(tl.interleave(raw & 15, raw >> 4) if BITS == 4 else raw, GRID, BITS)
    if scales is not None:
        RUN: tl.constexpr = GROUP if GROUP < DEPTH else DEPTH
        GROUPS: tl.constexpr = PITCH * 8 // BITS // GROUP
        group = rows * GROUPS + tl.minimum(start // GROUP + tl.arange(0, DEPTH // RUN)[None, :], GROUPS - 1)
        runs = tl.reshape(weights, [rows.shape[0], DEPTH // RUN, RUN])
        if zeros is not None:
            runs -= tl.load(zeros + group).to(tl.float32)[:, :, None]
        weights = tl.reshape(runs * tl.load(scales + group).to(tl.float32)[:, :, None], [rows.shape[0], DEPTH])
    return weights


@triton.jit
def _shifted(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return words << LEFT if LEFT >= 0 else words >> -LEFT


@triton.jit
def _floats(words: tl.tensor, mask: tl.tensor, flipped: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The two 16-bit floats whose bits are words & mask ^ flipped, along a new axis."""
    if INTERPRETED:
        both = words & mask ^ flipped
    else:  # the same in one instruction, which the compiler can't split into halves
        operands = [words, tl.full([], mask, tl.int32), flipped + tl.zeros_like(words)]
        both = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", operands, tl.int32, True, 1)
    if INTERPRETED and dtype == tl.bfloat16:  # in which it has no arithmetic
        halves = tl.join(both << 16, both >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        halves = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(dtype, bitcast=True)
    return halves


@triton.jit
def _two_values(
    words: tl.tensor, AT: tl.constexpr, GRID: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The values of the codes at bit AT of each half of a word. A float's exponent still has its own bias."""
    MANTISSA: tl.constexpr = dtype.fp_mantissa_width
    BOTH: tl.constexpr = 0x10001
    ONES: tl.constexpr = (dtype.exponent_bias + MANTISSA << MANTISSA) * BOTH  # floats whose last bit is worth 1
    if GRID >= FP4:
        PLACE: tl.constexpr = MANTISSA - (3 if GRID == FP8 else 1)
        signs = _shifted(words, 16 - BITS - AT) & -0x7FFF8000
        pair = _floats(_shifted(words, PLACE - AT), ((1 << BITS - 1) - 1 << PLACE) * BOTH, signs, dtype)
    elif BITS <= MANTISSA:
        pair = _floats(words >> AT, ((1 << BITS) - 1) * BOTH, ONES, dtype) - ((1 << MANTISSA) + (1 << BITS - 1))
    else:  # bf16 has room for 7 bits. The eighth says whether to take off 128 or 256.
        low = _floats(words >> AT, 0x7F * BOTH, ONES, dtype)
        pair = low - _floats(words >> AT, 0x80 * BOTH, ONES | 0x80 * BOTH, dtype)
    return pair


@triton.jit
def unpack_words(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, GRID: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """From int32 [n, 4] to weights in their outputs' units, [n, 128 / BITS]. `scale` and `zero` are [n, groups].

    Each instruction works on two codes, one from each half of a word, and they stay side by side.
    """
    N: tl.constexpr = words.shape[0]
    if BITS == 8:
        pairs = tl.permute(
            tl.join(_two_values(words, 0, GRID, 8, dtype), _two_values(words, 8, GRID, 8, dtype)), 0, 1, 3, 2
        )
    else:
        even = tl.join(_two_values(words, 0, GRID, 4, dtype), _two_values(words, 8, GRID, 4, dtype))
        odd = tl.join(_two_values(words, 4, GRID, 4, dtype), _two_values(words, 12, GRID, 4, dtype))
        pairs = tl.permute(tl.join(even, odd), 0, 1, 3, 4, 2)
    UNIT: tl.constexpr = 2.0 ** (dtype.exponent_bias - (7 if GRID == FP8 else 1)) if GRID >= FP4 else 1.0
    if scale is None:
        weights = pairs * UNIT
    else:
        weights = tl.reshape(pairs, [N, scale.shape[1], 128 // BITS // scale.shape[1]])
        if zero is not None:
            weights -= zero.to(pairs.dtype)[:, :, None]
        weights *= (scale.to(tl.float32) * UNIT).to(pairs.dtype)[:, :, None]
    return tl.reshape(weights, [N, 128 // BITS]).to(dtype)
