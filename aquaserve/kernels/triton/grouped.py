"""The grouped matrix product: every pair through its own expert's matrix, in one launch.

The host does not know how many pairs an expert has. It launches the most tiles that any routing could need, and each
program finds its expert from `Dispatch.starts`. Rows are gathered as they are loaded and scattered as they are stored,
so activations are never copied into expert order.
"""

from typing import NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import Dispatch, ExpertInput, Matrix
from aquaserve.kernels.quantized import QuantizedMatrix
from aquaserve.kernels.triton.arithmetic import activate, dot, silu
from aquaserve.kernels.triton.dequantize import arguments, load_quantized
from aquaserve.kernels.triton.fragments import Slices, multiply_rows, thread_order, weight_row


@triton.jit
def _inputs_of(
    x: tl.tensor, pair: tl.tensor, x_stride: int, K: tl.constexpr, PAIR_STEP: tl.constexpr
) -> tl.tensor:  # fmt: skip
    return x + (pair // K).to(tl.int64) * x_stride + pair % K * PAIR_STEP


@triton.jit
def _grouped_linear(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, gate: tl.tensor, out: tl.tensor,
    pairs: tl.tensor, starts: tl.tensor, x_stride: int, gate_stride: int, GATE_STEP: tl.constexpr,
    ACTIVATION: tl.constexpr, E: tl.constexpr, K: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    EXPERT_PITCH: tl.constexpr, PITCH: tl.constexpr, PAIR_STEP: tl.constexpr, EXPERT_STEP: tl.constexpr,
    MATRICES: tl.constexpr, EXPERTS: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SLICES: tl.constexpr, order: tl.tensor, units: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    GRID: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one tile of one expert's product.

    Pair (t, k) with expert e reads row t of x from column k · PAIR_STEP + e · EXPERT_STEP.
    MATRICES is 2 if gated. Then a tile's columns alternate between the two, which puts both in the same thread.
    SLICES is the warps of a launch by Slices, whose steps are DEPTH, and otherwise 0.
    """
    RESULTS: tl.constexpr = COLUMNS // MATRICES
    ACROSS: tl.constexpr = (OUTPUTS + RESULTS - 1) // RESULTS
    every = tl.arange(0, EXPERTS)
    counts = tl.load(starts + every + 1, every < E, 0) - tl.load(starts + every, every < E, 0)
    programs = (counts + PAIRS - 1) // PAIRS * ACROSS
    passed = tl.cumsum(programs, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32))
    if expert >= E:
        return

    # Consecutive programs take the same columns of an expert's weights, which so come from memory only once.
    begin, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    index, down = tl.program_id(0) - tl.sum(tl.where(passed, programs, 0)), tl.cdiv(end - begin, PAIRS)
    begin, first = begin + index % down * PAIRS, index // down * RESULTS
    place = begin + tl.arange(0, PAIRS)[:, None]
    live = place < end
    pair = tl.load(pairs + place, live, 0)
    token, k = (pair // K).to(tl.int64), pair % K

    row = weight_row(first, tl.arange(0, COLUMNS)[None, :], OUTPUTS, MATRICES)
    before = expert.to(tl.int64) * (MATRICES * OUTPUTS)  # rows of weights
    x, among_all, own = x + expert * EXPERT_STEP, before + row, weights + expert.to(tl.int64) * EXPERT_PITCH
    if SLICES:
        places = begin + thread_order(PAIRS, BITS, DEPTH, SLICES)[0]
        inputs = _inputs_of(x, tl.load(pairs + places, places < end, 0), x_stride, K, PAIR_STEP)
        rows = weight_row(first, thread_order(COLUMNS, 16, DEPTH, SLICES)[0], OUTPUTS, MATRICES)
        total, _ = multiply_rows(
            inputs, places < end, None, own if units is None else weights, scales, zeros,
            rows if units is None else before + rows,
            INPUTS, PITCH, GRID, BITS, GROUP, PAIRS, COLUMNS, DEPTH, SLICES, False,
        )  # fmt: skip
    else:
        i, total = tl.arange(0, DEPTH), tl.full([PAIRS, COLUMNS], 0.0, tl.float32)
        left, right = _inputs_of(x, pair, x_stride, K, PAIR_STEP) + i[None, :], own + (row * PITCH + i[:, None])
        for start in range(0, INPUTS, DEPTH):
            if units is not None:
                real, offset = start + i[None, :] < INPUTS, start
                if order is not None:
                    offset = tl.load(order + expert * INPUTS + start + i[None, :], real, 0) - i[None, :]
                a = tl.load(left + offset, live & real, 0.0)
                b = load_quantized(weights, scales, zeros, tl.trans(among_all), start, PITCH, GRID, BITS, GROUP, DEPTH)
                b = tl.trans(b.to(a.dtype))
            elif INPUTS % DEPTH == 0:
                a, b = tl.load(left + start, live, 0.0), tl.load(right + start)
            else:
                a = tl.load(left + start, live & (start + i[None, :] < INPUTS), 0.0)
                b = tl.load(right + start, start + i[:, None] < PITCH, 0.0)
            total = dot(a, b, total)

    if units is not None:
        total *= tl.load(units + among_all)
    if bias is not None:
        total += tl.load(bias + among_all).to(tl.float32)
    if MATRICES == 2:
        gates, others = tl.split(tl.reshape(total, [PAIRS, RESULTS, 2]))
        total = activate(others, gates, ACTIVATION)
    output = first + tl.arange(0, RESULTS)[None, :]
    written = live & (output < OUTPUTS)
    if gate is not None:
        run = expert * GATE_STEP if GATE_STEP else k * OUTPUTS
        total *= silu(tl.load(gate + token * gate_stride + run + output, written, 0.0).to(tl.float32))
    tl.store(out + pair.to(tl.int64) * OUTPUTS + output, total, written)


class Tile(NamedTuple):
    """The block sizes and options of a launch."""

    rows: int  # pairs
    columns: int
    depth: int
    warps: int
    stages: int


# Pairs an expert, at which tiles are tuned. Each stands for up to twice as many, and the last for all.
LOADS = 4, 32, 256


def load_of(pairs: int, matrix: Matrix) -> int:
    return next((load for load in LOADS if pairs <= 2 * load * len(matrix.data)), LOADS[-1])


def candidates(load: int, matrix: Matrix) -> list[Tile | Slices]:
    """The tiles worth trying. The first serves where nothing has been tuned."""
    if matrix.dtype.itemsize == 4:  # fp32 is multiplied in registers, not by tensor cores
        return [Tile(16 if load == LOADS[0] else 64, 64, 32, 4, 3)]
    if isinstance(matrix, QuantizedMatrix) and matrix.order is None and load < LOADS[2]:  # Slices unpack the fastest
        few = load == LOADS[0]
        return [Slices(8, 32, 1, 2), Slices(8, 16, 1, 4)] if few else [Slices(32, 32, 1, 2), Tile(64, 64, 64, 4, 3)]
    if load == LOADS[0]:  # reading the weights is all the work: many programs, each with many loads in flight
        return [Tile(16, 64, 128, 4, 4), Tile(16, 32, 256, 4, 3), Tile(16, 128, 64, 4, 5), Slices(8, 16, 2, 4)]
    if isinstance(matrix, QuantizedMatrix):  # unpacking takes the registers that a larger tile would
        return [Tile(64, 64, 64, 4, 3), Tile(128, 64, 64, 8, 3)]
    if matrix.inputs % 16 or matrix.outputs % 16:  # activations move one number at a time, each with its own address
        return [Tile(64, 128, 64, 8, 3)]
    if load == LOADS[1]:
        return [Tile(64, 128, 64, 4, 3), Tile(32, 128, 128, 4, 3), Tile(64, 64, 128, 4, 4)]
    return [Tile(128, 128, 64, 8, 3), Tile(128, 256, 64, 8, 4), Tile(64, 256, 64, 4, 4)]


def align(weights: Tensor) -> Tensor:
    """Pads [E, outputs, inputs] with zeros, so that rows of any length are loaded 16 bytes at a time."""
    padding = -weights.shape[2] % 16
    return (F.pad(weights, (0, padding)) if padding else weights).contiguous()


def grouped_linear(
    tile: Tile | Slices, x: Tensor, matrix: Matrix, dispatch: Dispatch, source: ExpertInput, gate: Tensor | None = None
) -> Tensor:
    experts, pairs, active = len(matrix.data), dispatch.pairs.numel(), dispatch.pairs.shape[1]
    out, matrices = x.new_empty(len(x), active * matrix.outputs), 1 + matrix.gated
    down = (pairs + min(experts, pairs) * (tile.rows - 1)) // tile.rows  # each expert in use may end in a tile of one
    order, columns = (matrix.order, matrix.columns) if isinstance(matrix, QuantizedMatrix) else (None, matrix.inputs)
    _grouped_linear[(down * triton.cdiv(matrices * matrix.outputs, tile.columns),)](
        x, matrix.data, matrix.bias, gate, out, *dispatch, x.stride(0), 0 if gate is None else gate.stride(0),
        gate.stride(1) if gate is not None and gate.dim() == 3 else 0,
        int(matrix.activation), experts, active, columns, matrix.outputs, *matrix.data.stride()[:2],
        matrix.inputs * (source == ExpertInput.PAIR), matrix.inputs * (source == ExpertInput.EXPERT), matrices,
        triton.next_power_of_2(experts), *tile[:3], tile.warps * isinstance(tile, Slices), order,
        num_warps=tile.warps, num_stages=tile.stages if isinstance(tile, Tile) else 1, **arguments(matrix),
    )  # fmt: skip
    return out
