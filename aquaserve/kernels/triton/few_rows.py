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
from aquaserve.kernels.triton.fragments import Slices, load_along, multiply_rows, thread_order, weight_row


class Tile(NamedTuple):
    """The block sizes and options of a launch that stages its weights in shared memory."""

    rows: int  # 1 multiplies in registers, and more on tensor cores
    columns: int  # rows of the weight that a program reads
    depth: int
    warps: int
    stages: int


_AHEAD = tl.constexpr(1024)  # numbers or bytes in each row of weights, fetched before the last kernel has ended

# By the most rows that they take. The first that suits serves where nothing has been tuned.
CANDIDATES: dict[int, list[Tile | Slices]] = {
    1: [
        Slices(8, 16, 2, 4),
        Slices(8, 32, 1, 8),
        Tile(1, 8, 512, 4, 3),
        Tile(1, 2, 2048, 4, 1),
        Tile(1, 4, 1024, 4, 1),
        Tile(1, 8, 1024, 8, 1),
    ],
    8: [Slices(8, 16, 2, 4), Slices(8, 32, 1, 8), Tile(16, 32, 256, 4, 4)],
    16: [Slices(16, 32, 1, 8), Slices(16, 64, 1, 4), Tile(16, 32, 256, 4, 4), Tile(16, 64, 128, 4, 5)],
}


def candidates(rows: int, matrix: Matrix) -> list[Tile | Slices]:
    """The tiles worth trying on so many rows. Tensor cores take no fp32, and Slices unpack codes the fastest."""
    tiles = CANDIDATES[rows]
    if matrix.dtype.itemsize > 2:
        tiles = [tile for tile in tiles if tile.rows == 1]
    elif isinstance(matrix, QuantizedMatrix):
        tiles = [tile for tile in tiles if isinstance(tile, Slices)]
    return [tile._replace(columns=64) for tile in tiles] if INTERPRETED else tiles  # it pays for each program


@triton.jit
def _multiply_staged(
    inputs: tl.tensor, gain: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, PITCH: tl.constexpr, GRID: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """As `multiply_rows`, given each row of x and of the weight once."""
    ROWS: tl.constexpr = inputs.shape[0]
    i, squares = tl.arange(0, DEPTH)[None, :], tl.full([ROWS, DEPTH], 0.0, tl.float32)
    total = tl.full([rows.shape[0], DEPTH] if ROWS == 1 else [ROWS, rows.shape[0]], 0.0, tl.float32)
    for start in tl.range(0, INPUTS, DEPTH, num_stages=STAGES):
        a = load_along(inputs, start + i, True, INPUTS, DEPTH)
        if BITS >= 16:
            w = load_along(weight + rows * PITCH, start + i, True, INPUTS, DEPTH)
        else:  # only in fp32
            w = load_quantized(weight, scales, zeros, rows, start, PITCH, GRID, BITS, GROUP, DEPTH)
        if gain is not None:
            a = a.to(tl.float32)
            squares += a * a
            a *= load_along(gain, start + i, True, INPUTS, DEPTH).to(tl.float32)
        if ROWS == 1:
            total += a.to(tl.float32) * w.to(tl.float32)
        else:
            total = dot(a.to(w.dtype), tl.trans(w), total)
    return tl.sum(total, 1)[None, :] if ROWS == 1 else total, tl.sum(squares, 1)


@triton.jit(do_not_specialize=["count"])
def _few_rows(
    x: tl.tensor, gain: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor,
    x_stride: int, residual_stride: int, count: int, eps: float, scale: float,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, MATRICES: tl.constexpr, ACTIVATION: tl.constexpr, PITCH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WARPS: tl.constexpr, STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
    units: tl.tensor, scales: tl.tensor, zeros: tl.tensor, GRID: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """MATRICES is 2 if gated. Then a tile's columns alternate between the two. For Slices, STAGES is 0."""
    RESULTS: tl.constexpr = COLUMNS // MATRICES
    first, first_row = tl.program_id(0) * RESULTS, tl.program_id(1) * ROWS
    source = weight_row(first, tl.arange(0, COLUMNS), OUTPUTS, MATRICES).to(tl.int64)
    row = first_row + tl.arange(0, ROWS)[:, None]
    let_next_begin(DEPENDENT)
    if DEPENDENT:
        prefetch(weight + source[:, None] * PITCH + tl.minimum(tl.arange(0, _AHEAD // 64)[None, :] * 64, PITCH - 1))
    if STAGES:
        await_previous(DEPENDENT)
        y, squares = _multiply_staged(
            x + tl.minimum(row, count - 1) * x_stride, gain, weight, scales, zeros, source[:, None],
            INPUTS, PITCH, GRID, BITS, GROUP, DEPTH, STAGES,
        )  # fmt: skip
    else:
        own = first_row + thread_order(ROWS, BITS, DEPTH, WARPS)[0]
        rows = weight_row(first, thread_order(COLUMNS, 16, DEPTH, WARPS)[0], OUTPUTS, MATRICES).to(tl.int64)
        y, squares = multiply_rows(
            x + own * x_stride, own < count, gain, weight, scales, zeros, rows,
            INPUTS, PITCH, GRID, BITS, GROUP, ROWS, COLUMNS, DEPTH, WARPS, DEPENDENT,
        )  # fmt: skip

    if units is not None:
        y *= tl.load(units + source)[None, :]
    if gain is not None:
        y *= tl.rsqrt(squares / INPUTS + eps)[:, None]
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
    tile: Tile | Slices | None, x: Tensor, gain: Tensor | None, eps: float, matrix: Matrix, residual: Tensor | None,
    scale: float,
) -> Tensor:  # fmt: skip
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
        matrix.data.shape[1], *tile, *[0] * isinstance(tile, Slices),
        num_warps=tile.warps, **dependent(), **arguments(matrix),
    )  # fmt: skip
    return out
