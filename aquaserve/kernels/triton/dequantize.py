"""Unpacks quantized weights one at a time, to fp32 and in their own order. `pairs` is faster, where it can be used."""

from typing import Any

import triton
import triton.language as tl

from aquaserve.kernels.layout import Matrix
from aquaserve.kernels.quantized import Grid, QuantizedMatrix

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
