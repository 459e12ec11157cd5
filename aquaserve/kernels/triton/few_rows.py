"""A linear layer on a few rows, where reading the weights is all the work.

The norm before it, and the bias, gating, scale and residual after it, are in the same kernel. It starts fetching its
weights while the kernel before it still runs, so the memory bus doesn't idle between them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import Matrix
from aquaserve.kernels.quantized import QuantizedMatrix
from aquaserve.kernels.triton import dense
from aquaserve.kernels.triton.arithmetic import activate, dot
from aquaserve.kernels.triton.card import await_previous, dependent, let_next_begin, prefetch
from aquaserve.kernels.triton.constants import INTERPRETED
from aquaserve.kernels.triton.dequantize import arguments, load_quantized


class Tile(NamedTuple):
    """The block sizes and options of a launch."""

    rows: int  # 1 multiplies in registers, and more on tensor cores
    columns: int  # rows of the weight that a program reads
    depth: int
    warps: int
    stages: int
    ahead: int  # inputs whose weights a program fetches before the last kernel has ended


# By the most rows that they take. The first of each serves where nothing has been tuned.
CANDIDATES = {
    1: [
        Tile(1, 8, 512, 4, 3, 1024),
        Tile(1, 2, 2048, 4, 1, 1024),
        Tile(1, 4, 1024, 4, 1, 1024),
        Tile(1, 8, 1024, 8, 1, 1024),
        Tile(1, 16, 512, 8, 4, 1024),
        Tile(16, 32, 256, 4, 4, 1024),
    ],
    16: [
        Tile(16, 32, 256, 4, 4, 1024),
        Tile(16, 16, 256, 2, 4, 1024),
        Tile(16, 32, 128, 4, 6, 1024),
        Tile(16, 64, 128, 4, 5, 1024),
    ],
}


def candidates(rows: int, matrix: Matrix) -> list[Tile]:
    """The tiles worth trying on so many rows. Tensor cores take no fp32."""
    tiles = [tile for tile in CANDIDATES[rows] if tile.rows == 1 or matrix.dtype.itemsize == 2]
    return [tile._replace(columns=64) for tile in tiles] if INTERPRETED else tiles  # it pays for each program


@triton.jit
def _load(pointers: tl.tensor, i: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointers + i) if INPUTS % DEPTH == 0 else tl.load(pointers + i, i < INPUTS, 0.0)


@triton.jit(do_not_specialize=["count"])
def _few_rows(
    x: tl.tensor, gain: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor,
    x_stride: int, residual_stride: int, count: int, eps: float, scale: float,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, MATRICES: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, AHEAD: tl.constexpr,
    PITCH: tl.constexpr, DEPENDENT: tl.constexpr,
    units: tl.tensor, scales: tl.tensor, zeros: tl.tensor, GRID: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """MATRICES is 2 if gated. Then a tile's columns alternate between the two."""
    RESULTS: tl.constexpr = COLUMNS // MATRICES
    column, first = tl.arange(0, COLUMNS), tl.program_id(0) * RESULTS
    source = column % MATRICES * OUTPUTS + tl.minimum(first + column // MATRICES, OUTPUTS - 1)
    weights = weight + source.to(tl.int64)[:, None] * PITCH
    let_next_begin(DEPENDENT)
    if DEPENDENT and AHEAD:
        prefetch(weights + tl.minimum(tl.arange(0, AHEAD // 64)[None, :] * 64, PITCH - 1))
    await_previous(DEPENDENT)

    row, i = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    inputs = x + tl.minimum(row, count - 1) * x_stride
    squares = tl.full([ROWS, DEPTH], 0.0, tl.float32)
    total = tl.full([COLUMNS, DEPTH] if ROWS == 1 else [ROWS, COLUMNS], 0.0, tl.float32)
    for start in tl.range(0, INPUTS, DEPTH, num_stages=STAGES):
        a = _load(inputs, start + i, INPUTS, DEPTH)
        if units is None:
            w = _load(weights, start + i, INPUTS, DEPTH)
        else:
            w = load_quantized(
                weight, scales, zeros, source.to(tl.int64)[:, None], start, PITCH, GRID, BITS, GROUP, DEPTH
            )
            w = w if ROWS == 1 else w.to(a.dtype)
        if gain is not None:
            a = a.to(tl.float32)
            squares += a * a
            a *= _load(gain, start + i, INPUTS, DEPTH).to(tl.float32)
        if ROWS == 1:
            total += a.to(tl.float32) * w.to(tl.float32)
        else:
            total = dot(a.to(w.dtype), tl.trans(w), total)
    y = tl.sum(total, 1)[None, :] if ROWS == 1 else total

    if units is not None:
        y *= tl.load(units + source)[None, :]
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)[:, None]
    if bias is not None:
        y += tl.load(bias + source).to(tl.float32)[None, :]
    if MATRICES == 2:
        gates, others = tl.split(tl.reshape(y, [ROWS, RESULTS, 2]))
        y = activate(others, gates, ACTIVATION)
    y *= scale
    output = first + tl.arange(0, RESULTS)[None, :]
    live = (row < count) & (output < OUTPUTS)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + output, live, 0.0).to(tl.float32)
    tl.store(out + row.to(tl.int64) * OUTPUTS + output, y, live)


def in_order(x: Tensor, matrix: Matrix) -> Tensor:
    """The inputs that the matrix's columns multiply."""
    return x.index_select(1, matrix.order) if isinstance(matrix, QuantizedMatrix) and matrix.order is not None else x


def linear(
    tile: Tile | None, x: Tensor, gain: Tensor | None, eps: float, matrix: Matrix, residual: Tensor | None, scale: float
) -> Tensor:
    """The layer on the RMS norm of x if there is a `gain`, and otherwise on x. With no tile it is cuBLAS's."""
    # A tensor core's input is rounded before the norm divides it, which could overflow fp16.
    reordered = isinstance(matrix, QuantizedMatrix) and matrix.order is not None
    if gain is not None and (reordered or not (tile and (tile.rows == 1 or x.dtype == torch.bfloat16))):
        x, gain = dense.rms_norm(x, gain, eps), None
    if not tile:
        return dense.linear(x, matrix, residual, scale)
    x, out, matrices = in_order(x, matrix), x.new_empty(len(x), matrix.outputs), 1 + matrix.gated
    _few_rows[triton.cdiv(matrices * matrix.outputs, tile.columns), triton.cdiv(len(x), tile.rows)](
        x, gain, matrix.data, matrix.bias, residual, out, x.stride(0), 0 if residual is None else residual.stride(0),
        len(x), float(eps), float(scale), x.shape[1], matrix.outputs, matrices, int(matrix.activation),
        tile.rows, tile.columns, tile.depth, tile.stages, tile.ahead, matrix.data.shape[1],
        num_warps=tile.warps, **dependent(), **arguments(matrix),
    )  # fmt: skip
    return out
