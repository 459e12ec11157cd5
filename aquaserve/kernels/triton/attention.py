"""Flash attention over pages. One kernel serves prefill and decode, exact pages and rebuilt records.

A program takes one KV head and a tile of a segment's (token, query head) pairs, so the heads of a group share each
load of keys and values, whatever the group's size. If every segment's pairs fit the least tile that a tensor core
takes, the launch has that tile.

When there are too few tiles to fill the GPU, the pages that a segment sees whole are divided among *splits*. Split 0
also takes the segment's own page, under the causal mask, or for records the attention already in `into`, and it writes
to `into`. The others write to a workspace, which a second kernel merges in.

A launch has one *item* for each segment's split 0, and a number of spare ones, which the kernels themselves share out
among the segments by length. So a launch can be replayed on any contexts, and stays balanced as they grow or change.

Softmaxes run in base 2, as (peak, mass, total): the highest score, Σ 2^(score − peak), and that sum weighting values.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.config import paging
from aquaserve.kernels.layout import Heads, PartialAttention
from aquaserve.kernels.triton.arithmetic import cap_and_hide, dot
from aquaserve.kernels.triton.constants import HALF_PAGE, PAGE, SEALED_SEGMENT, SEGMENT
from aquaserve.kernels.triton.slabs import find_slab
from aquaserve.kernels.worklist import SealedSegment, Worklist

LOG2_E = tl.constexpr(math.log2(math.e))
_LEAST_SPAN = tl.constexpr(4)  # pages in a split: fewer would not repay the merge
_SEGMENTS = tl.constexpr(256)  # the most in a launch, since each program reads them all
_MOST_SPARE = 255


def score_limits(heads: Heads) -> tuple[int, float]:
    """A kernel's WINDOW and CAP, for scores that are not yet scaled."""
    return heads.window, heads.softcap / heads.scale


@triton.jit
def first_page(
    segment: tl.tensor, listed: tl.tensor, done: tl.tensor, SEALED: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    """The first page that a segment attends to here. An exact one's pages begin where its window does."""
    if SEALED and WINDOW > 0:
        done = tl.maximum((tl.load(segment + SEALED_SEGMENT.position, listed, 0) - (WINDOW - 1)) // PAGE, done)
    return done


@triton.jit
def _pages(
    segment: tl.tensor, listed: tl.tensor, done: tl.tensor, SEALED: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    """The pages that a segment attends to, other than its own and those before its `first_page`."""
    if SEALED:
        pages = (tl.load(segment + SEALED_SEGMENT.keys, listed, 0) + (PAGE - 1)) // PAGE
    else:
        first = tl.load(segment + SEGMENT.first, listed, 0)
        pages = tl.load(segment + SEGMENT.position, listed, 0) // PAGE - first // PAGE
    return tl.maximum(pages - first_page(segment, listed, done, SEALED, WINDOW), 0)


@triton.jit
def _find_item(
    item: tl.tensor, segments: tl.tensor, count: tl.tensor, spare: tl.tensor, done: tl.tensor,
    SEALED: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Finds an item's segment, that segment's size (0 if idle), whole pages and splits, and which split it is."""
    AT: tl.constexpr = SEALED_SEGMENT if SEALED else SEGMENT
    every = tl.arange(0, _SEGMENTS)
    fields, listed = segments + every * AT.stride, every < count
    lengths = _pages(fields, listed, done, SEALED, WINDOW)
    # A segment needs fewer than length / span spare items, so that together they need fewer than spare + 1.
    span = tl.maximum((tl.sum(lengths) + spare) // (spare + 1), _LEAST_SPAN)
    needs = tl.maximum(lengths - 1, 0) // span
    passed = tl.cumsum(needs, 0) <= item
    # Splits 0 go backwards, so that a prefill's longest work starts first.
    index = tl.where(item < spare, tl.sum(passed.to(tl.int32)), count - 1 - (item - spare))
    split = tl.where(item < spare, 1 + item - tl.sum(tl.where(passed, needs, 0)), 0)

    segment = segments + tl.minimum(index, count - 1) * AT.stride
    size, pages = tl.load(segment + AT.size, index < count, 0), _pages(segment, index < count, done, SEALED, WINDOW)
    return segment, size, pages, 1 + tl.maximum(pages - 1, 0) // span, split


@triton.jit
def find_tile(
    segments: tl.tensor, count: tl.tensor, spare: tl.tensor, done: tl.tensor,
    GROUP: tl.constexpr, PAIRS: tl.constexpr, SEALED: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's segment, its size, the split, the pages it begins and ends at, and each pair's token and head."""
    item = tl.program_id(2)
    segment, size, pages, splits, split = _find_item(item, segments, count, spare, done, SEALED, WINDOW)
    done = first_page(segment, size > 0, done, SEALED, WINDOW)
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    token, query_head = tl.minimum(pair // GROUP, size - 1), tl.program_id(1) * GROUP + pair % GROUP
    begin, end = done + split * pages // splits, done + (split + 1) * pages // splits
    return segment, size, split, begin, end, token, query_head, pair < size * GROUP


@triton.jit
def softmax_step(
    scores: tl.tensor, v: tl.tensor, scale: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of scores and their values to an online softmax."""
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
    return higher, mass * decay + tl.sum(weights, 1), dot(weights.to(v.dtype), v, total * decay[:, None])


@triton.jit(do_not_specialize=["layer", "origin", "skipped", "count", "spare", "depth", "done", "parts"])
def _attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, stride: int, layer: int, origin: int,
    scale: float, out: tl.tensor, lse: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor,
    segments: tl.tensor, skipped: int, count: int, spare: int, depth: int, done: int,
    H: tl.constexpr, D: tl.constexpr, SEALED: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    J: tl.constexpr, block_stride: int, parts: int, PAIRS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = H // J
    AT: tl.constexpr = SEALED_SEGMENT if SEALED else SEGMENT
    segment, size, split, begin, end, token, query_head, live = find_tile(
        segments + skipped * AT.stride, count, spare, done, GROUP, PAIRS, SEALED, WINDOW
    )
    if tl.program_id(0) * PAIRS >= size * GROUP:
        return

    row, head = tl.load(segment + AT.row).to(tl.int64), tl.program_id(1)
    d, n = tl.arange(0, D), tl.arange(0, KEYS)
    queries = tl.load(q + ((row + token) * stride + query_head * D)[:, None] + d[None, :]).to(keys.dtype.element_ty)
    k_tile, v_tile = d[:, None] * PAGE + n[None, :], n[:, None] * D + d[None, :]
    zeros = tl.full([PAIRS, KEYS], 0.0, tl.float32)

    if SEALED:
        first = tl.load(segment + AT.start).to(tl.int64) - origin
        place = tl.load(segment + AT.position) + token  # each query's, counted as the keys are
        before = (row + token) * H + query_head
        resumed = live & (split == 0)
        peak = tl.load(lse + before, resumed, float("-inf")) * LOG2_E
        mass = resumed.to(tl.float32)
        total = tl.load(out + before[:, None] * D + d[None, :], resumed[:, None], 0.0)
        low, high = begin * PAGE, tl.minimum(end * PAGE, tl.load(segment + AT.keys) // HALF_PAGE * HALF_PAGE)
    else:
        first = tl.load(segment + AT.entry)
        place = tl.load(segment + AT.position) - tl.load(segment + AT.first) // PAGE * PAGE + token
        peak = tl.full([PAIRS], float("-inf"), tl.float32)
        mass = tl.full([PAIRS], 0.0, tl.float32)
        total = tl.full([PAIRS, D], 0.0, tl.float32)
        unseen = tl.load(segment + AT.first) % PAGE // HALF_PAGE * HALF_PAGE  # which tells the compiler it is aligned
        low, high = tl.maximum(begin * PAGE, unseen), end * PAGE

    for key in range(low, high, KEYS):
        page = key // PAGE
        within = key - page * PAGE
        if SEALED:
            slab = (first + page) * block_stride + head * (D * PAGE)
        else:
            slab = find_slab(table, first + page, layer * J + head, D, block_stride, parts)
        scores = dot(queries, tl.load(keys + slab + within + k_tile), zeros)
        scores = cap_and_hide(scores, place[:, None] - (key + n[None, :]), WINDOW, CAP)
        v = tl.load(values + slab + within * D + v_tile)
        peak, mass, total = softmax_step(scores, v, scale, peak, mass, total)

    if not SEALED:  # last, or ptxas would serialize the products of the loop above on sm_90
        position = tl.load(segment + AT.position)
        past = position % PAGE
        earlier = position // PAGE - tl.load(segment + AT.first) // PAGE
        own = find_slab(table, first + earlier, layer * J + head, D, block_stride, parts)
        seen = tl.where(split == 0, past + tl.minimum(tl.cdiv((tl.program_id(0) + 1) * PAIRS, GROUP), size), 0)
        for start in tl.range(unseen * (earlier == 0), seen, KEYS, num_stages=1):
            # An unwritten key spoils only its own score, which is replaced. An unwritten value would spoil the sum.
            scores = cap_and_hide(dot(queries, tl.load(keys + own + start + k_tile), zeros), 0, 0, CAP)
            scores = tl.where(start + n[None, :] <= past + token[:, None], scores, float("-inf"))
            v = tl.load(values + own + start * D + v_tile, start + n[:, None] < seen, 0.0)
            peak, mass, total = softmax_step(scores, v, scale, peak, mass, total)

    if split > 0:
        out, lse = split_out, split_lse
        row = (tl.program_id(2) * depth).to(tl.int64)
    target = (row + token) * H + query_head
    tl.store(out + target[:, None] * D + d[None, :], total * (1 / mass)[:, None], live[:, None])
    tl.store(lse + target, (peak + tl.log2(mass)) / LOG2_E, live)


@triton.jit(do_not_specialize=["skipped", "count", "spare", "depth", "done"])
def _merge(
    out: tl.tensor, lse: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor,
    segments: tl.tensor, skipped: int, count: int, spare: int, depth: int, done: int,
    H: tl.constexpr, D: tl.constexpr, SEALED: tl.constexpr, WINDOW: tl.constexpr,
    SPLITS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges each segment's splits into `out`. Its spare items are consecutive, and the first of them does it all."""
    AT: tl.constexpr = SEALED_SEGMENT if SEALED else SEGMENT
    segments += skipped * AT.stride
    segment, size, _, splits, own = _find_item(tl.program_id(1), segments, count, spare, done, SEALED, WINDOW)
    if (tl.program_id(0) * PAIRS >= size * H) | (own != 1):
        return

    row, others = tl.load(segment + AT.row).to(tl.int64), splits - 1
    pair, d = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS), tl.arange(0, D)
    live, target = pair < size * H, row * H + pair
    peak, mass = tl.load(lse + target, live, 0.0), tl.full([PAIRS], 1.0, tl.float32)
    total = tl.load(out + target[:, None] * D + d[None, :], live[:, None], 0.0)
    for start in range(0, others, SPLITS):
        split = start + tl.arange(0, SPLITS)[:, None]
        source = (tl.program_id(1) + split) * depth * H + pair[None, :]
        written = (split < others) & live[None, :]
        sums = tl.load(split_lse + source, written, float("-inf"))
        outs = tl.load(split_out + source[:, :, None] * D + d[None, None, :], written[:, :, None], 0.0)
        higher = tl.maximum(peak, tl.max(sums, 0))
        weights, decay = tl.exp(sums - higher[None, :]), tl.exp(peak - higher)
        total = total * decay[:, None] + tl.sum(outs * weights[:, :, None], 0)
        peak, mass = higher, mass * decay + tl.sum(weights, 0)
    tl.debug_barrier()  # several warps hold each log-sum-exp, and all must have read it before one overwrites it
    tl.store(out + target[:, None] * D + d[None, :], total / mass[:, None], live[:, None])
    tl.store(lse + target, peak + tl.log(mass), live)


class Tile(NamedTuple):
    """The block sizes of an attention launch."""

    pairs: int
    keys: int
    warps: int
    programs: int  # enough to keep every multiprocessor of a large GPU busy


def tile_for(pairs: int, itemsize: int, head_size: int) -> Tile:
    """The tile for segments of up to so many (token, query head) pairs for each KV head."""
    if head_size > 128:
        return Tile(16, 64 // itemsize, 8, 1024) if pairs <= 16 or itemsize == 4 else Tile(32, 32, 8, 256)
    if itemsize == 4:  # fp32 is multiplied in registers, not by tensor cores
        return Tile(16, 32, 8, 1024) if pairs <= 16 else Tile(32, 32, 8, 256)
    return Tile(16, 64, 4, 1024) if pairs <= 16 else Tile(128, 64, 8, 256)


class Share(NamedTuple):
    """Some of a work list's segments, and how many of their first pages to leave out."""

    segments: Worklist
    rows: range
    done: int = 0

    def column(self, field: str) -> np.ndarray:
        return self.segments.column(field)[self.rows.start : self.rows.stop]

    def pages(self) -> np.ndarray:
        """As `_pages`, but counting those before a window."""
        if self.segments.kind is SealedSegment:
            return -(-self.column("keys") // paging.PAGE) - self.done
        return self.column("position") // paging.PAGE - self.column("first") // paging.PAGE - self.done


def launch_splits(
    launch: Callable[[tuple[int, int, int], tuple], None],
    tile: Tile,
    heads: Heads,
    share: Share,
    into: PartialAttention,
) -> None:
    """Divides the segments among splits, calls launch(grid, `_merge`'s arguments), and merges."""
    depth, splits = int(share.column("size").max()), -(-int(share.pages().max()) // _LEAST_SPAN.value)
    across = triton.cdiv(depth * heads.queries // heads.kv, tile.pairs)
    wanted = min(max(tile.programs // (across * heads.kv) - 1, 0), _MOST_SPARE) if splits > 1 else 0
    for first in share.rows[:: _SEGMENTS.value]:
        count = min(share.rows.stop - first, _SEGMENTS.value)
        spare = min(wanted, count * splits)  # a graph is captured with a long context, so it has enough
        workspace = PartialAttention(*(x.new_empty(spare * depth, x.shape[1]) for x in into)) if spare else into
        shared = (
            *into, *workspace, share.segments.data, first, count, spare, depth, share.done,
            heads.queries, heads.size, share.segments.kind is SealedSegment, heads.window,
        )  # fmt: skip
        launch((across, heads.kv, spare + count), shared)
        if spare:
            pairs = 4 if tile.pairs == 16 else 32  # a decode has few pairs and many splits, a prefill the reverse
            grid = triton.cdiv(depth * heads.queries, pairs), spare
            _merge[grid](*shared, SPLITS=64 // pairs, PAIRS=pairs, num_warps=8)


def attend(
    q: Tensor, keys: Tensor, values: Tensor, heads: Heads, share: Share, into: PartialAttention,
    table: Tensor | None = None, layer: int = 0, origin: int = 0,
) -> None:  # fmt: skip
    """Attends to heads whose keys, [D, PAGE], and values, [PAGE, D], lie at one offset from `keys` and from `values`.

    `table` is as in ExactPages. With none, the segments are SealedSegments, a slot's heads are adjacent, and the
    first slot is number `origin`.
    """
    tile = tile_for(int(share.column("size").max()) * heads.queries // heads.kv, keys.itemsize, heads.size)
    _, cap = score_limits(heads)

    def launch(grid: tuple[int, int, int], shared: tuple) -> None:
        _attend[grid](
            q, keys, values, table, q.stride(0), layer, origin, heads.scale * LOG2_E.value, *shared, cap,
            heads.kv, keys.stride(0), 0 if table is None else table.stride(0), tile.pairs, tile.keys,
            num_warps=tile.warps, num_stages=3 if table is None else 5,  # the table's load takes two stages of its own
        )  # fmt: skip

    launch_splits(launch, tile, heads, share, into)
