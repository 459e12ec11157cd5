"""A prompt's attention to hot copies. `layout.HotCode` has the maths.

A short one unpacks the codes inside its attention loop. A long one would do so again for each tile of its queries, so
its pages are unpacked once, to fp16, and attended to as exact ones are.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import HotCode, HotPages, PartialAttention
from aquaserve.kernels.triton import attention
from aquaserve.kernels.triton.arithmetic import cap_and_hide, change_basis, dot, saturate
from aquaserve.kernels.triton.attention import (
    LOG2_E,
    Share,
    find_tile,
    launch_splits,
    score_limits,
    softmax_step,
    tile_for,
)
from aquaserve.kernels.triton.bands import banded, expose_quads, find_band, key_quads, value_quads
from aquaserve.kernels.triton.constants import BAND, HALF_PAGE, PAGE, SEALED_SEGMENT, SINKS
from aquaserve.kernels.triton.hot_encode import find_hot_slab
from aquaserve.kernels.triton.prefill import Slabs, attend_far, chunks
from aquaserve.kernels.worklist import Worklist

UNPACKED_FROM = 8  # pages


@triton.jit
def _centred_codes(words: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Unpacks quads to centred codes, fp16 [rows · 4, columns]. The warps share the work through shared memory."""
    codes = expose_quads(words, tl.arange(0, words.shape[0])[:, None] % 4, width)
    return tl.reshape(tl.permute(codes, 0, 3, 2, 1), [words.shape[0] * 4, words.shape[1]])


@triton.jit
def _scan(
    queries: tl.tensor, rest: tl.tensor, turned: tl.tensor, scale: tl.tensor,
    arena: tl.tensor, blocks: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor,
    bands: tl.tensor, keys: tl.tensor, block_stride: int, parts: int, place: tl.tensor,
    KEYS: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The softmax over pages `begin` to `end`, in the values' basis. `rest` is what rounding took from fp32 queries."""
    PAIRS: tl.constexpr = queries.shape[0]
    D: tl.constexpr = queries.shape[1]
    d, n = tl.arange(0, D), tl.arange(0, KEYS)
    peak, mass = tl.full([PAIRS], float("-inf"), tl.float32), tl.full([PAIRS], 0.0, tl.float32)
    total = tl.full([PAIRS, D], 0.0, tl.float32)
    k_quad, v_quad, value_bands = tl.arange(0, D // 4)[:, None], tl.arange(0, KEYS // 4)[:, None], bands + D // 4
    k_tile, v_tile = key_quads(bands, k_quad, n[None, :]), value_quads(value_bands, v_quad, d[None, :])
    _, k_width = find_band(bands, 4 * k_quad)
    _, v_width = find_band(value_bands, d[None, :])
    for key in range(begin * PAGE, tl.minimum(end * PAGE, keys // HALF_PAGE * HALF_PAGE), KEYS):
        page = key // PAGE
        within = key - page * PAGE
        halves, words = find_hot_slab(arena, tl.load(blocks + page * parts), start, D, block_stride)
        # The mean's score comes from a tensor core too, whose products are exact and whose sums are in fp32.
        means = tl.broadcast_to(tl.load(halves + d)[:, None], [D, 16])
        bias = dot(queries, means, tl.full([PAIRS, 16], 0.0, tl.float32))
        if rest is not None:
            bias = dot(rest, means, bias)

        k = _centred_codes(tl.load(words + within + k_tile), k_width)
        scores = dot(turned, k, tl.full([PAIRS, KEYS], 0.0, tl.float32))
        scores = scores * tl.load(halves + D + within + n).to(tl.float32)[None, :] + tl.max(bias, 1)[:, None]
        scores = cap_and_hide(scores, place[:, None] - (key + n[None, :]), WINDOW, CAP)
        scores = tl.where(key + n[None, :] >= SINKS, scores, float("-inf"))
        # The steps go on the codes: on the weights, which can be tiny, they would underflow fp16.
        v = tl.load(words + within // 32 * v_width * BAND + v_tile)
        v = _centred_codes(v, v_width)
        v *= tl.load(halves + D + PAGE + within + n)[:, None]
        peak, mass, total = softmax_step(scores, v, scale, peak, mass, total)
    return peak, mass, total


@triton.jit(do_not_specialize=["layer", "skipped", "count", "spare", "depth", "done", "parts"])
def _attend_hot(
    q: tl.tensor, arena: tl.tensor, table: tl.tensor, places: tl.tensor, bands: tl.tensor,
    key_basis: tl.tensor, value_basis: tl.tensor, value_mean: tl.tensor, stride: int, layer: int, scale: float,
    out: tl.tensor, lse: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor,
    segments: tl.tensor, skipped: int, count: int, spare: int, depth: int, done: int,
    H: tl.constexpr, D: tl.constexpr, SEALED: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    J: tl.constexpr, block_stride: int, parts: int, PAIRS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to hot copies, tiled as in attention.py. Split 0 adds the sinks and `into` after leaving the basis."""
    GROUP: tl.constexpr = H // J
    segment, size, split, begin, end, token, query_head, live = find_tile(
        segments + skipped * SEALED_SEGMENT.stride, count, spare, done, GROUP, PAIRS, SEALED, WINDOW
    )
    if tl.program_id(0) * PAIRS >= size * GROUP:
        return

    row, head = tl.load(segment + SEALED_SEGMENT.row).to(tl.int64), tl.program_id(1)
    d, few = tl.arange(0, D), tl.arange(0, 16)
    query = (row + token) * stride + query_head * D
    queries = tl.load(q + query[:, None] + d[None, :])
    rounded = saturate(queries.to(tl.float32), tl.float16)  # exact for a 16-bit query
    turned = saturate(change_basis(rounded, key_basis + head * D * D + d[:, None], d[None, :] * D), tl.float16)

    rest = (queries - rounded.to(tl.float32)).to(tl.float16) if queries.dtype == tl.float32 else None
    blocks = table + tl.load(segment + SEALED_SEGMENT.start).to(tl.int64) * parts + tl.load(places + 2 * head)
    start = tl.load(places + 2 * head + 1)
    bands += head * (D // 2)
    keys, position = tl.load(segment + SEALED_SEGMENT.keys), tl.load(segment + SEALED_SEGMENT.position)
    peak, mass, total = _scan(
        rounded, rest, turned, scale, arena, blocks, start, begin, end, bands, keys, block_stride, parts,
        position + token, KEYS, WINDOW, CAP,
    )  # fmt: skip

    total = saturate(total * (1 / mass)[:, None], tl.float16)
    total = change_basis(total, value_basis + (head * D + d[:, None]) * D, d[None, :])
    total = (total + tl.load(value_mean + head * D + d)[None, :]) * mass[:, None]
    if split > 0:
        out, lse = split_out, split_lse
        row = (tl.program_id(2) * depth).to(tl.int64)
    target = (row + token) * H + query_head
    if split == 0:
        sinks = (arena + tl.load(segment + SEALED_SEGMENT.sinks).to(tl.int64) * block_stride).to(q.dtype)
        sinks += (layer * 2 * SINKS * J + head) * D
        kept = few < SINKS
        if WINDOW > 0:
            kept &= position - few < WINDOW
        sink_keys = tl.load(sinks + few[None, :] * (J * D) + d[:, None], kept[None, :], 0.0)
        sink_values = tl.load(sinks + (few[:, None] + SINKS) * (J * D) + d[None, :], kept[:, None], 0.0)
        queries = tl.load(q + query[:, None] + d[None, :])  # again, to keep them out of registers during the loop
        sink_scores = dot(queries, sink_keys, tl.full([PAIRS, 16], 0.0, tl.float32))
        sink_scores = cap_and_hide(sink_scores, (position + token)[:, None] - few[None, :], WINDOW, CAP)
        sink_scores = tl.where(kept[None, :], sink_scores, float("-inf"))
        peak, mass, total = softmax_step(sink_scores, sink_values, scale, peak, mass, total)

        before = tl.load(lse + target, live, 0.0) * LOG2_E
        higher = tl.maximum(peak, before)
        decay, share = tl.exp2(peak - higher), tl.exp2(before - higher)
        earlier = tl.load(out + target[:, None] * D + d[None, :], live[:, None], 0.0)
        peak, mass, total = higher, mass * decay + share, total * decay[:, None] + earlier * share[:, None]
    tl.debug_barrier()  # as in the merge
    tl.store(out + target[:, None] * D + d[None, :], total * (1 / mass)[:, None], live[:, None])
    tl.store(lse + target, (peak + tl.log2(mass)) / LOG2_E, live)


def _attend_packed(q: Tensor, hot: HotPages, share: Share, code: HotCode, into: PartialAttention) -> None:
    # Queries are held twice, as they came and in the keys' basis, which leaves registers for fewer keys.
    heads, tile = hot.heads, tile_for(PAGE.value if hot.heads.size <= 128 else 1, q.itemsize, hot.heads.size)
    tile = tile._replace(keys=32)

    def launch(grid: tuple[int, int, int], shared: tuple) -> None:
        _attend_hot[grid](
            q, hot.arena, hot.table, code.places, banded(code).bands, code.keys.synthesize, code.values.synthesize,
            code.mean, q.stride(0), code.layer, heads.scale * LOG2_E.value, *shared,
            score_limits(heads)[1], heads.kv, hot.arena.stride(0), hot.table.stride(0), tile.pairs, tile.keys,
            num_warps=tile.warps, num_stages=5,
        )  # fmt: skip

    launch_splits(launch, tile, heads, share, into)


@triton.jit(do_not_specialize=["entry", "first", "sinks", "layer", "parts"])
def _unpack_pages(
    arena: tl.tensor, typed_arena: tl.tensor, table: tl.tensor, places: tl.tensor, bands: tl.tensor,
    key_basis: tl.tensor, value_basis: tl.tensor, value_mean: tl.tensor, keys: tl.tensor, values: tl.tensor,
    entry: int, first: int, sinks: tl.tensor, layer: int, block_stride: int, parts: int,
    J: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Writes out one head of a sequence's page, counted from `first`, with its sinks put back."""
    page, head = first + tl.program_id(0), tl.program_id(1)
    block = tl.load(table + (entry + page).to(tl.int64) * parts + tl.load(places + 2 * head))
    halves, words = find_hot_slab(arena, block, tl.load(places + 2 * head + 1), D, block_stride)
    d, n, slab = tl.arange(0, D), tl.arange(0, PAGE), (tl.program_id(0) * J + head) * (D * PAGE)
    kept = (arena + sinks.to(tl.int64) * block_stride).to(typed_arena.dtype) + (layer * 2 * SINKS * J + head) * D
    bands += head * (D // 2)

    quad = tl.arange(0, D // 4)[:, None]
    codes = _centred_codes(tl.load(words + key_quads(bands, quad, n[None, :])), find_band(bands, 4 * quad)[1])
    k = tl.trans(change_basis(tl.trans(codes), key_basis + (head * D + d[:, None]) * D, d[None, :]))
    k = k * tl.load(halves + D + n).to(tl.float32)[None, :] + tl.load(halves + d).to(tl.float32)[:, None]
    exact = (page == 0) & (n < SINKS)
    k = tl.where(
        exact[None, :], tl.load(kept + n[None, :] * (J * D) + d[:, None], exact[None, :], 0.0).to(tl.float32), k
    )
    tl.store(keys + slab + d[:, None] * PAGE + n[None, :], saturate(k, tl.float16))

    bands += D // 4
    quads = value_quads(bands, tl.arange(0, PAGE // 4)[:, None], d[None, :])
    codes = _centred_codes(tl.load(words + quads), find_band(bands, d[None, :])[1])
    v = change_basis(codes, value_basis + (head * D + d[:, None]) * D, d[None, :])
    v = v * tl.load(halves + D + PAGE + n).to(tl.float32)[:, None] + tl.load(value_mean + head * D + d)[None, :]
    kept += (SINKS + n[:, None]) * (J * D) + d[None, :]
    v = tl.where(exact[:, None], tl.load(kept, exact[:, None], 0.0).to(tl.float32), v)
    tl.store(values + slab + n[:, None] * D + d[None, :], saturate(v, tl.float16))


def _unpacked(hot: HotPages, code: HotCode, chunk: Share, first: int, count: int) -> Slabs:
    heads, entry, sinks = hot.heads, int(chunk.column("start")[0]), int(chunk.column("sinks")[0])
    keys, values = hot.arena.new_empty(2, count, heads.width * PAGE.value, dtype=torch.float16)
    _unpack_pages[(count, heads.kv)](
        hot.arena, hot.arena.view(heads.dtype), hot.table, code.places, banded(code).bands, code.keys.synthesize,
        code.values.synthesize, code.mean, keys, values, entry, first, sinks, code.layer,
        hot.arena.stride(0), hot.table.stride(0), heads.kv, heads.size, num_warps=max(heads.size // 16, 8),
    )  # fmt: skip
    return Slabs(keys, values, 0)


def attend(q: Tensor, hot: HotPages, segments: Worklist, code: HotCode, into: PartialAttention) -> None:
    for share, long in chunks(segments, hot.heads, q.itemsize, UNPACKED_FROM):
        if not long:
            _attend_packed(q, hot, share, code, into)
            continue
        unpacked = partial(_unpacked, hot, code, share)
        first = max(share.done, hot.heads.first_seen(int(share.column("position").min())) // PAGE.value)
        if near := int(share.pages().max()) + share.done - first:
            keys, values, *_ = unpacked(first, near)
            attention.attend(q, keys, values, hot.heads, share, into, origin=int(share.column("start")[0]) + first)
        attend_far(q, hot.heads, share, unpacked, into)
