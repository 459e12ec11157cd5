"""A quantized linear layer on more rows than `few_rows` is tuned for.

FP8 weights with a scale for each output go to torch's FP8 product, where the GPU has one. Others are unpacked in the
product's registers, until there are so many rows that it pays to write them out for cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import Matrix
from aquaserve.kernels.quantized import Grid, QuantizedMatrix
from aquaserve.kernels.triton import dense, few_rows
from aquaserve.kernels.triton.card import card
from aquaserve.kernels.triton.constants import INTERPRETED
from aquaserve.kernels.triton.dequantize import arguments, load_quantized
from aquaserve.kernels.triton.fragments import Slices

FUSED_ROWS = 128  # the most for which weights are unpacked in registers
MOST_EXPANDED = 1 << 28  # weights. A vocabulary's head is never written out.
_SLICES, _FP32_TILE = Slices(32, 32, 1, 8), few_rows.Tile(64, 64, 64, 4, 4)
_EXPANDED = 16, 256  # outputs and columns of a program


@triton.jit
def _expand(
    codes: tl.tensor, out: tl.tensor, units: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    GRID: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * DEPTH
    source, column = tl.minimum(row, OUTPUTS - 1), start + tl.arange(0, DEPTH)[None, :]
    weights = load_quantized(codes, scales, zeros, source, start, PITCH, GRID, BITS, GROUP, DEPTH)
    tl.store(out + row * INPUTS + column, weights * tl.load(units + source), (row < OUTPUTS) & (column < INPUTS))


@triton.jit
def _round_to_fp8(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, units: tl.tensor, stride: int, eps: float,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With a `gain` it rounds the row's RMS norm."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    y = tl.load(x + row * stride + column, column < WIDTH, 0.0).to(tl.float32)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * tl.load(gain + column, column < WIDTH, 0.0).to(tl.float32)
    unit = tl.maximum(tl.max(tl.abs(y)), 1e-12) / 448
    tl.store(units + row, unit)
    y *= 1 / unit
    if INTERPRETED:  # its rounding never carries into the exponent
        y = (y.to(tl.int32, bitcast=True) + (1 << 19) & -(1 << 20)).to(tl.float32, bitcast=True)
    tl.store(out + row * WIDTH + column, y.to(tl.float8e4nv), column < WIDTH)


def _takes_fp8(x: Tensor, matrix: QuantizedMatrix) -> bool:
    """torch's product with a scale for each row and column gives only bf16, and takes only aligned sizes."""
    suits = matrix.fp8_inputs and matrix.grid == Grid.FP8 and matrix.scales is None and x.dtype == torch.bfloat16
    aligned = matrix.data.shape[1] == matrix.columns and len(matrix.data) % 16 == 0
    return suits and aligned and (INTERPRETED or card().capability >= 89)


def _fp8_product(x: Tensor, gain: Tensor | None, eps: float, matrix: QuantizedMatrix) -> Tensor:
    rounded, units = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32)
    columns = triton.next_power_of_2(x.shape[1])
    _round_to_fp8[(len(x),)](
        x, gain, rounded, units, x.stride(0), float(eps), x.shape[1], columns,
        num_warps=min(16, max(4, columns // 1024)),
    )  # fmt: skip
    weights = matrix.data.view(torch.float8_e4m3fn).T
    return torch._scaled_mm(rounded, weights, units, matrix.units[None], matrix.bias, out_dtype=x.dtype)


def linear(
    x: Tensor, gain: Tensor | None, eps: float, matrix: QuantizedMatrix, residual: Tensor | None, scale: float
) -> Tensor:
    """The layer on the RMS norm of x if there is a `gain`, and otherwise on x."""
    (outputs, pitch), fp8 = matrix.data.shape, _takes_fp8(x, matrix)
    if gain is not None and (not fp8 or matrix.order is not None):
        x, gain = dense.rms_norm(x, gain, eps), None
    if not fp8 and (outputs * matrix.columns > MOST_EXPANDED or (len(x) <= FUSED_ROWS and x.itemsize == 2)):
        return few_rows.linear(_SLICES if x.itemsize == 2 else _FP32_TILE, x, None, 0, matrix, residual, scale)
    x = few_rows.in_order(x, matrix)
    if fp8:
        return dense.finish(_fp8_product(x, gain, eps, matrix), matrix, residual, scale)
    weights = x.new_empty(outputs, matrix.columns)
    grid = triton.cdiv(outputs, _EXPANDED[0]), triton.cdiv(matrix.columns, _EXPANDED[1])
    _expand[grid](
        matrix.data, weights, OUTPUTS=outputs, INPUTS=matrix.columns, PITCH=pitch,
        ROWS=_EXPANDED[0], DEPTH=_EXPANDED[1], **arguments(matrix),
    )  # fmt: skip
    expanded = Matrix(weights, matrix.bias, matrix.outputs, matrix.columns, matrix.gated, matrix.activation)
    return dense.linear(x, expanded, residual, scale)
