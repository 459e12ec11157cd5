"""Recurrent layers. `layout.Recurrence` has the maths, and `layout.States` the tiles.

A program owns one tile of one sequence's state, and takes it through all of that sequence's tokens. So one launch
serves a step's decodes and prompts together, and a state crosses the memory bus once in each direction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import RecurrentWeights, States
from aquaserve.kernels.triton.arithmetic import sigmoid, silu
from aquaserve.kernels.triton.constants import STATE_COLUMNS, STATE_SEGMENT, TAPS
from aquaserve.kernels.worklist import Worklist

_CHANNELS = 128  # that a program convolves, at the most
_TOKENS = 16  # at a time


@triton.jit
def _find_tile(
    arena: tl.tensor, table: tl.tensor, entry: tl.tensor, tile: tl.tensor,
    K: tl.constexpr, block_stride: int, parts: int,
) -> tl.tensor:  # fmt: skip
    """A pointer to a tile, which is valid only if `entry` is not −1. `block_stride` counts numbers, not bytes."""
    TILE: tl.constexpr = K * STATE_COLUMNS
    block = tl.load(table + entry.to(tl.int64) * parts + tile // (block_stride // TILE), entry >= 0, 0)
    return arena + block.to(tl.int64) * block_stride + tile % (block_stride // TILE) * TILE


@triton.jit
def _inputs(x: tl.tensor, stride: int, before: tl.tensor, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The inputs of these tokens, [n, 1]. The TAPS − 1 before the first are the rows of `before`."""
    found = tl.load(x + token.to(tl.int64) * stride, live & (token >= 0), 0.0).to(tl.float32)
    for i in tl.static_range(TAPS - 1):
        found = tl.where(token == i + 1 - TAPS, before[i], found)
    return found


@triton.jit(do_not_specialize=["first_tile", "parts"])
def _convolve(
    x: tl.tensor, taps: tl.tensor, bias: tl.tensor, out: tl.tensor, arena: tl.tensor, table: tl.tensor,
    segments: tl.tensor, stride: int, first_tile: int, block_stride: int, parts: int,
    WIDTH: tl.constexpr, K: tl.constexpr, CHANNELS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    IN_TILE: tl.constexpr = K * STATE_COLUMNS // TAPS
    segment = segments + tl.program_id(1) * STATE_SEGMENT.stride
    size, row = tl.load(segment + STATE_SEGMENT.size), tl.load(segment + STATE_SEGMENT.row).to(tl.int64)
    if size == 0:
        return
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tile, within, live = first_tile + tl.program_id(0) // (IN_TILE // CHANNELS), channel % IN_TILE, channel < WIDTH
    source = tl.load(segment + STATE_SEGMENT.source)
    kept = _find_tile(arena, table, source, tile, K, block_stride, parts) + within
    before = [tl.load(kept + i * IN_TILE, live & (source >= 0), 0.0) for i in (0, 1, 2)]
    x += row * stride + channel
    for start in range(0, size, TOKENS):
        token = start + tl.arange(0, TOKENS)[:, None]
        total = tl.broadcast_to(tl.load(bias + channel, live, 0.0), [TOKENS, CHANNELS])
        for tap in tl.static_range(TAPS):
            inputs = _inputs(x, stride, before, token + (tap + 1 - TAPS), live & (token < size))
            total += inputs * tl.load(taps + tap * WIDTH + channel, live, 0.0)
        tl.store(out + (row + token) * WIDTH + channel, silu(total), live & (token < size))

    tl.debug_barrier()  # the target may be the source, which all warps must have read
    place = tl.arange(0, TAPS)[:, None]
    for final in tl.static_range(2):
        entry = tl.load(segment + (STATE_SEGMENT.target if final else STATE_SEGMENT.snapshot))
        after = size if final else tl.load(segment + STATE_SEGMENT.snapshot_after)
        written = live & (place < TAPS - 1) & (entry >= 0)
        target = _find_tile(arena, table, entry, tile, K, block_stride, parts) + place * IN_TILE + within
        tl.store(target, _inputs(x, stride, before, after + place + (1 - TAPS), written), written)


def convolve(x: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int) -> Tensor:
    shape, out, arena = states.shape, x.new_empty(x.shape), states.arena.view(torch.float32)
    if len(segments):
        channels = min(_CHANNELS, shape.tile_channels)
        _convolve[(triton.cdiv(shape.channels, channels), len(segments))](
            x, weights.taps, weights.bias, out, arena, states.table, segments.data, x.stride(0),
            layer * shape.tiles + shape.state_tiles, arena.stride(0), states.table.stride(0),
            shape.channels, shape.key_size, channels, _TOKENS,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["first_tile", "parts"])
def _scan_states(
    x: tl.tensor, gates: tl.tensor, rates: tl.tensor, step_biases: tl.tensor, skips: tl.tensor, out: tl.tensor,
    arena: tl.tensor, table: tl.tensor, segments: tl.tensor,
    x_stride: int, gate_stride: int, first_tile: int, block_stride: int, parts: int,
    DELTA_RULE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    segment, tile = segments + tl.program_id(1) * STATE_SEGMENT.stride, first_tile + tl.program_id(0)
    size, row = tl.load(segment + STATE_SEGMENT.size), tl.load(segment + STATE_SEGMENT.row).to(tl.int64)
    if size == 0:
        return
    head, i, c = (
        tl.program_id(0) // (V // STATE_COLUMNS),
        tl.arange(0, K)[:, None],
        tl.arange(0, STATE_COLUMNS)[None, :],
    )
    key, column = head // (HEADS // KEY_HEADS) * K + i, tl.program_id(0) * STATE_COLUMNS + c
    rate, step_bias, skip = tl.load(rates + head), tl.load(step_biases + head), tl.load(skips + head)
    source, within = tl.load(segment + STATE_SEGMENT.source), i * STATE_COLUMNS + c
    state = tl.load(_find_tile(arena, table, source, tile, K, block_stride, parts) + within, source >= 0, 0.0)
    start = 0
    for final in tl.static_range(2):
        entry = tl.load(segment + (STATE_SEGMENT.target if final else STATE_SEGMENT.snapshot))
        end = size if final else tl.where(entry >= 0, tl.load(segment + STATE_SEGMENT.snapshot_after), 0)
        for t in tl.range(start, end, num_stages=3):  # later tokens are loaded while this one is computed
            token, own_gates = x + (row + t) * x_stride, gates + (row + t) * gate_stride + head
            q, k = tl.load(token + key).to(tl.float32), tl.load(token + KEY_HEADS * K + key).to(tl.float32)
            v = tl.load(token + 2 * KEY_HEADS * K + column).to(tl.float32)
            step = _softplus(tl.load(own_gates).to(tl.float32) + step_bias)
            state *= tl.exp(-rate * step)
            if DELTA_RULE:
                q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * K)
                k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
                u = sigmoid(tl.load(own_gates + HEADS).to(tl.float32)) * (v - tl.sum(state * k, 0)[None, :])
            else:
                u = step * v
            state += k * u
            tl.store(out + (row + t) * (HEADS * V) + column, tl.sum(state * q, 0)[None, :] + skip * v)
        tl.store(_find_tile(arena, table, entry, tile, K, block_stride, parts) + within, state, entry >= 0)
        start = end


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # adding 1 to it would round most of it away
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


def scan(x: Tensor, gates: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int) -> Tensor:
    shape, arena = states.shape, states.arena.view(torch.float32)
    out = x.new_empty(len(x), shape.widths[2])
    if len(segments):
        _scan_states[(shape.state_tiles, len(segments))](
            x, gates, weights.rate, weights.step_bias, weights.skip, out, arena, states.table, segments.data,
            x.stride(0), gates.stride(0), layer * shape.tiles, arena.stride(0), states.table.stride(0),
            shape.delta_rule, shape.key_heads, shape.heads, shape.key_size, shape.value_size,
        )  # fmt: skip
    return out
