"""The decoder's element-wise kernels. Its matrix products are cuBLAS's."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import Activation, Matrix
from aquaserve.kernels.triton.arithmetic import activate

_TILE = 2048  # elements for a program of four warps: two 16-byte loads a thread


@triton.jit(do_not_specialize=["runs"])
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, residual: tl.tensor, out: tl.tensor, stride: int, runs: int, eps: float,
    WIDTH: tl.constexpr, RUNS_A_ROW: tl.constexpr, RUNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (run < runs) & (column < WIDTH)
    y = tl.load(x + run // RUNS_A_ROW * stride + run % RUNS_A_ROW * WIDTH + column, live, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1) / WIDTH + eps)[:, None] * gain
    if residual is not None:
        y += tl.load(residual + run * WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(out + run * WIDTH + column, y, live)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    out, width, residual = x.new_empty(x.shape), len(weight), None if residual is None else residual.contiguous()
    runs, columns = x.numel() // width, triton.next_power_of_2(width)
    together = max(1, _TILE // columns)
    _rms_norm[(triton.cdiv(runs, together),)](
        x, weight, residual, out, x.stride(0), runs, eps, width, x.shape[1] // width, together, columns,
        num_warps=min(16, 4 * together * columns // _TILE),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    x: tl.tensor, gates: tl.tensor, bias: tl.tensor, out: tl.tensor, x_stride: int, gate_stride: int, tokens: int,
    WIDTH: tl.constexpr, RUN: tl.constexpr, ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (token < tokens) & (column < WIDTH)
    g = tl.load(gates + token * gate_stride + column // RUN, live, 0.0).to(tl.float32)
    if bias is not None:
        g += tl.load(bias + column // RUN, column < WIDTH, 0.0)
    others = tl.load(x + token * x_stride + column, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, activate(others, g, ACTIVATION), live)


def row_tiles(out: Tensor) -> tuple[tuple[int, int], int, int]:
    """A grid that covers `out`, and the rows and columns of a tile."""
    columns = min(_TILE, triton.next_power_of_2(out.shape[1]))
    rows = _TILE // columns
    return (triton.cdiv(len(out), rows), triton.cdiv(out.shape[1], columns)), rows, columns


def gate(x: Tensor, gates: Tensor, activation: Activation, bias: Tensor | None = None) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    grid, *tile = row_tiles(out)
    _gate[grid](
        x,
        gates,
        bias,
        out,
        x.stride(0),
        gates.stride(0),
        len(x),
        width,
        width // gates.shape[1],
        int(activation),
        *tile,
    )
    return out


def linear(x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    if residual is not None and residual.is_contiguous() and matrix.bias is None and not matrix.gated:
        return residual.addmm_(x, matrix.data.T, alpha=scale)
    return finish(F.linear(x, matrix.data, matrix.bias), matrix, residual, scale)


def finish(y: Tensor, matrix: Matrix, residual: Tensor | None, scale: float) -> Tensor:
    """Gates a matrix's product, scales it and adds the residual."""
    if matrix.gated:
        y = gate(y[:, matrix.outputs :], y[:, : matrix.outputs], matrix.activation)
    if residual is not None:
        return torch.add(residual, y, alpha=scale)
    return y if scale == 1 else y.mul_(scale)
