"""The product of a few rows and some weights, which go from memory to the tensor cores without leaving registers.

Each warp takes a slice of the inputs and all of a program's outputs, so even a narrow layer has many warps. A tensor
core takes a *line* (a row of x, or an output's weights) from 4 threads, and 8 lines from a warp. It doesn't care in
which order a line's inputs come, if both operands agree. So each thread loads *vectors* of 16 bytes, and the reshapes
here only name what it already holds.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aquaserve.kernels.triton.arithmetic import dot
from aquaserve.kernels.triton.card import await_previous
from aquaserve.kernels.triton.pairs import unpack_words


class Slices(NamedTuple):
    """The block sizes of a launch."""

    rows: int
    columns: int  # rows of the weight that a program reads
    steps: int  # vectors that a thread loads of each, in one turn of the loop
    warps: int


@triton.jit
def weight_row(first: tl.tensor, column: tl.tensor, OUTPUTS: tl.constexpr, MATRICES: tl.constexpr) -> tl.tensor:
    """The weight's row for a column of a tile whose outputs begin at `first`. Columns alternate among MATRICES."""
    return column % MATRICES * OUTPUTS + tl.minimum(first + column // MATRICES, OUTPUTS - 1)


@triton.jit
def thread_order(
    LINES: tl.constexpr, BITS: tl.constexpr, STEPS: tl.constexpr, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each vector's line and place in it, [n, 1], for 16-bit inputs that meet weights of so many BITS.

    The weights' own order is that for a BITS of 16.
    """
    RUN: tl.constexpr = 16 // BITS
    i = tl.arange(0, RUN * LINES * STEPS * WARPS * 4)[:, None]
    warp, own = i // 32 % WARPS, i // (32 * WARPS)
    line = own // STEPS % (LINES // 8) * 8 + i // 4 % 8
    return line, ((warp * STEPS + own % STEPS) * 4 + i % 4) * RUN + own // (STEPS * LINES // 8)


@triton.jit
def _operand(x: tl.tensor, BITS: tl.constexpr, STEPS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """From [n, numbers] in the weights' `thread_order` to [warps, lines, inputs]."""
    OCTETS: tl.constexpr = x.shape[0] // (STEPS * WARPS * 32)
    ADJACENT: tl.constexpr = 2 if BITS == 16 else 4  # inputs in a thread, as Triton lays the operands out
    x = tl.reshape(x, [OCTETS, STEPS, WARPS, 8, 4, 128 // BITS // ADJACENT, ADJACENT])
    return tl.reshape(tl.permute(x, 2, 0, 3, 1, 5, 4, 6), [WARPS, OCTETS * 8, STEPS * 4 * 128 // BITS])


@triton.jit
def _as_unpacked(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Joins the vectors of inputs that meet one of weights, in the order that `unpack_words` gives those."""
    RUN: tl.constexpr = 16 // BITS
    N: tl.constexpr = x.shape[0] // RUN
    x = tl.reshape(tl.permute(tl.reshape(x, [RUN, N, 8]), 1, 0, 2), [N, 4, 2, RUN])
    return tl.reshape(tl.permute(x, 0, 1, 3, 2), [N, 8 * RUN])


@triton.jit
def load_along(lines: tl.tensor, i: tl.tensor, live: tl.tensor, LENGTH: tl.constexpr, TURN: tl.constexpr) -> tl.tensor:
    """Gives zeros past a line's end, and anything where it is not `live`."""
    return tl.load(lines + i, live) if LENGTH % TURN == 0 else tl.load(lines + i, live & (i < LENGTH), 0)


@triton.jit
def _load_groups(
    numbers: tl.tensor, rows: tl.tensor, vector: tl.tensor, PITCH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The scale or the zero of each group in these vectors, [n, groups]."""
    group = rows * (PITCH * 8 // BITS // GROUP) + tl.minimum(vector, PITCH // 16 - 1) * (128 // BITS) // GROUP
    group = tl.max_contiguous(group, [1, 1])  # or one thread would load its neighbours' too
    found = tl.load(numbers + group)
    if GROUP * BITS < 128:
        found = tl.reshape(tl.join(found, tl.load(numbers + group + 1)), [rows.shape[0], 2])
    return found


@triton.jit
def _load_weights(
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, rows: tl.tensor, vector: tl.tensor, live: tl.tensor,
    PITCH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, VECTORS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    if BITS == 16:
        raw = load_along(weight + rows * PITCH, vector * 8 + tl.arange(0, 8)[None, :], live, PITCH, VECTORS * 8)
    else:
        words = weight.to(tl.pointer_type(tl.int32)) + rows * (PITCH // 4)
        raw = load_along(words, vector * 4 + tl.arange(0, 4)[None, :], live, PITCH // 4, VECTORS * 4)
    scale = 0 if scales is None else _load_groups(scales, rows, vector, PITCH, BITS, GROUP)
    return raw, scale, 0 if zeros is None else _load_groups(zeros, rows, vector, PITCH, BITS, GROUP)


@triton.jit
def multiply_rows(
    inputs: tl.tensor, live: tl.tensor, gain: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, PITCH: tl.constexpr, GRID: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, WARPS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The product, [ROWS, COLUMNS], of the inputs times any `gain`, and with one each row's sum of squares.

    `inputs` points to each vector's row of x, and `rows` has each one's row of the weight, both in `thread_order`.
    Weights are loaded a turn ahead, and the first before the last kernel has ended.
    """
    VECTORS: tl.constexpr = STEPS * WARPS * 4
    DEPTH: tl.constexpr = VECTORS * 128 // BITS
    _, vector = thread_order(COLUMNS, 16, STEPS, WARPS)
    _, place = thread_order(ROWS, BITS, STEPS, WARPS)
    ahead = _load_weights(weight, scales, zeros, rows, vector, True, PITCH, BITS, GROUP, VECTORS)
    await_previous(DEPENDENT)
    total, squares = tl.full([WARPS, COLUMNS, ROWS], 0.0, tl.float32), tl.full([place.shape[0]], 0.0, tl.float32)
    for turn in tl.range((INPUTS + DEPTH - 1) // DEPTH, num_stages=1):
        w, scale, zero = ahead
        later, more = (turn + 1) * VECTORS + vector, (turn + 1) * DEPTH < INPUTS
        ahead = _load_weights(weight, scales, zeros, rows, later, more, PITCH, BITS, GROUP, VECTORS)
        i = turn * DEPTH + place * 8 + tl.arange(0, 8)[None, :]
        a = load_along(inputs, i, live, INPUTS, DEPTH)
        if gain is not None:
            squares += tl.sum(a.to(tl.float32) * a.to(tl.float32), 1)
            a = (a.to(tl.float32) * load_along(gain, i, live, INPUTS, DEPTH).to(tl.float32)).to(a.dtype)
        if BITS < 16:
            w = unpack_words(w, None if scales is None else scale, None if zeros is None else zero, GRID, BITS, a.dtype)
            a = _as_unpacked(a, BITS)
        total = dot(_operand(w, BITS, STEPS, WARPS), tl.permute(_operand(a, BITS, STEPS, WARPS), 0, 2, 1), total)
    squares = tl.permute(tl.reshape(squares, [16 // BITS, ROWS // 8, STEPS * WARPS, 8, 4]), 1, 3, 0, 2, 4)
    return tl.trans(tl.sum(total, 0)), tl.sum(tl.reshape(squares, [ROWS, DEPTH // 8]), 1)
