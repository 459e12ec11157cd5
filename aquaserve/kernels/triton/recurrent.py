"""Recurrent layers. `layout.Recurrence` has the maths, and `layout.States` the tiles.

A program owns one tile of one sequence's state, and takes it through all of that sequence's tokens. So a state
crosses the memory bus once in each direction. Prompts in bf16 have a launch of their own, which takes a chunk at a
time on tensor cores, by the method of `reference.recurrent`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import RecurrentWeights, States
from aquaserve.kernels.triton.arithmetic import dot, sigmoid, silu
from aquaserve.kernels.triton.card import card
from aquaserve.kernels.triton.constants import STATE_COLUMNS, STATE_SEGMENT, TAPS
from aquaserve.kernels.worklist import Worklist

_CHANNELS = 128  # that a program convolves, at the most
_TOKENS = 16  # at a time
_CHUNKED_FROM = 8  # tokens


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


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return dot(a.to(tl.bfloat16), b.to(tl.bfloat16), tl.full([a.shape[0], b.shape[1]], 0.0, tl.float32))


@triton.jit
def _inverse(lower: tl.tensor, apart: tl.tensor) -> tl.tensor:
    """The inverse of the identity plus a strictly lower triangle, from those of ever larger blocks on its diagonal."""
    inverse, size = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)), 2
    while size < lower.shape[0]:
        joining = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision="tf32"), inverse, input_precision="tf32")
        size *= 2
    return inverse


@triton.jit
def _scan_chunk(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, fading: tl.tensor, amount: tl.tensor,
    DELTA_RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The state after some tokens, and their Sᵀq. One that is not there has a `fading` and an `amount` of 0."""
    i, j = tl.arange(0, q.shape[0])[:, None], tl.arange(0, q.shape[0])[None, :]
    faded = tl.cumsum(tl.reshape(fading, [q.shape[0]]), 0)
    kept, decay = tl.exp(faded)[:, None], tl.exp(tl.where(i >= j, faded[:, None] - faded[None, :], float("-inf")))
    if DELTA_RULE:
        overlap = _times(k, tl.trans(k))
        k_scale = tl.rsqrt(tl.sum(tl.where(i == j, overlap, 0.0), 1) + 1e-6)
        overlap *= tl.where(i > j, amount * k_scale[:, None] * k_scale[None, :] * decay, 0.0)
        u = amount * (v - kept * k_scale[:, None] * _times(k, state))
        u = k_scale[:, None] * tl.dot(_inverse(overlap, i ^ j), u, input_precision="tf32")
    else:
        u = amount * v
    y = kept * _times(q, state) + _times(decay * _times(q, tl.trans(k)), u)
    if DELTA_RULE:
        y *= tl.rsqrt((tl.sum(tl.where(i == j, _times(q, tl.trans(q)), 0.0), 1) + 1e-6) * q.shape[1])[:, None]
    last = tl.min(faded)
    return dot(tl.trans(k), (u * tl.exp(last - faded)[:, None]).to(k.dtype), tl.exp(last) * state), y


@triton.jit
def _scan_token(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, fading: tl.tensor, amount: tl.tensor,
    DELTA_RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """As `_scan_chunk` for one token, in fp32. Its q and k are repeated in each of the state's columns."""
    q, k = q.to(tl.float32), k.to(tl.float32)
    state *= tl.exp(fading)
    if DELTA_RULE:
        q *= tl.rsqrt((tl.sum(q * q, 0) + 1e-6) * q.shape[0])[None, :]
        k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)[None, :]
        v -= tl.sum(state * k, 0)[None, :]
    state += k * (amount * v)
    return state, tl.sum(state * q, 0)[None, :]


@triton.jit(do_not_specialize=["first_tile", "parts", "chunked_from"])
def _scan_states(
    x: tl.tensor, gates: tl.tensor, rates: tl.tensor, step_biases: tl.tensor, skips: tl.tensor, out: tl.tensor,
    arena: tl.tensor, table: tl.tensor, segments: tl.tensor,
    x_stride: int, gate_stride: int, first_tile: int, block_stride: int, parts: int, chunked_from: int,
    DELTA_RULE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the segments of `chunked_from` tokens or more, or with a CHUNK of 1 the others."""
    segment, tile = segments + tl.program_id(1) * STATE_SEGMENT.stride, first_tile + tl.program_id(0)
    size, row = tl.load(segment + STATE_SEGMENT.size), tl.load(segment + STATE_SEGMENT.row).to(tl.int64)
    if (size == 0) | ((size >= chunked_from) != (CHUNK > 1)):
        return
    head, i, c = tl.program_id(0) // (V // STATE_COLUMNS), tl.arange(0, K), tl.arange(0, STATE_COLUMNS)[None, :]
    key = head // (HEADS // KEY_HEADS) * K + i[None, :]
    if CHUNK == 1:  # a thread then keeps to one column, so that sums down it need few exchanges
        key = tl.max_contiguous(tl.trans(key) + 0 * c, [1, 1])
    column, within = tl.program_id(0) * STATE_COLUMNS + c, i[:, None] * STATE_COLUMNS + c
    rate, step_bias, skip = tl.load(rates + head), tl.load(step_biases + head), tl.load(skips + head)
    source, start = tl.load(segment + STATE_SEGMENT.source), 0
    state = tl.load(_find_tile(arena, table, source, tile, K, block_stride, parts) + within, source >= 0, 0.0)
    for final in range(2):
        entry = tl.load(segment + tl.where(final == 1, STATE_SEGMENT.target, STATE_SEGMENT.snapshot))
        end = tl.where(final == 1, size, tl.where(entry >= 0, tl.load(segment + STATE_SEGMENT.snapshot_after), 0))
        for first in tl.range(start, end, CHUNK, num_stages=1):
            t = first + tl.arange(0, CHUNK)[:, None] if CHUNK > 1 else first
            live, at = t < end, row + tl.minimum(t, end - 1)
            token, own_gates = x + at * x_stride, gates + at * gate_stride + head
            q, k = tl.load(token + key), tl.load(token + KEY_HEADS * K + key)
            v = tl.load(token + 2 * KEY_HEADS * K + column).to(tl.float32)
            step = tl.where(live, _softplus(tl.load(own_gates).to(tl.float32) + step_bias), 0.0)
            amount = tl.where(live, sigmoid(tl.load(own_gates + HEADS).to(tl.float32)), 0.0) if DELTA_RULE else step
            if CHUNK > 1:
                state, y = _scan_chunk(state, q, k, v, -rate * step, amount, DELTA_RULE)
            else:
                state, y = _scan_token(state, q, k, v, -rate * step, amount, DELTA_RULE)
            tl.store(out + at * (HEADS * V) + column, y + skip * v, live)
        tl.store(_find_tile(arena, table, entry, tile, K, block_stride, parts) + within, state, entry >= 0)
        start = end


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # adding 1 to it would round most of it away
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


def scan(x: Tensor, gates: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int) -> Tensor:
    shape, arena = states.shape, states.arena.view(torch.float32)
    out = x.new_empty(len(x), shape.widths[2])
    if not len(segments):
        return out
    chunked = x.dtype == torch.bfloat16 and segments.column("size").max() >= _CHUNKED_FROM
    most = 64 if card().capability >= 90 else 32  # earlier tensor cores take both operands from registers
    for chunk in (1, most) if chunked else (1,):
        _scan_states[(shape.state_tiles, len(segments))](
            x, gates, weights.rate, weights.step_bias, weights.skip, out, arena, states.table, segments.data,
            x.stride(0), gates.stride(0), layer * shape.tiles, arena.stride(0), states.table.stride(0),
            _CHUNKED_FROM if chunked else 1 << 30,
            shape.delta_rule, shape.key_heads, shape.heads, shape.key_size, shape.value_size, chunk,
        )  # fmt: skip
    return out
