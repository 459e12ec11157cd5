"""A long chunk's attention to its distant past, on torch's own kernels: cuDNN's from sm_90, and flash attention before.

They take keys and values laid end to end, and no mask but the causal one, so they get the pages that all of a chunk's
queries see whole. Those are laid out once for the chunk, a window at a time, and each window's result is merged in by
its log-sum-exp. cuDNN builds a plan for every new shape, so there are only a few shapes, and start-up runs them all.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.config import paging
from aquaserve.kernels.layout import ExactPages, Heads, PartialAttention
from aquaserve.kernels.triton.attention import Share, attend
from aquaserve.kernels.triton.card import card
from aquaserve.kernels.triton.constants import PAGE
from aquaserve.kernels.triton.slabs import find_slab
from aquaserve.kernels.worklist import SealedSegment, Worklist

LONG_CHUNK = 256  # tokens, from which laying pages out pays
WINDOWS = (128, 64, 32)  # pages. Merging the result of a smaller one would cost more than it gains.
TILES = (8192, 4096, 2048, 1024, 512)  # tokens
_PAIRS = 32


class Slabs(NamedTuple):
    """Consecutive pages, as `attention.attend` takes them."""

    keys: Tensor
    values: Tensor
    first: int  # the first one's slot, or its row in the table
    table: Tensor | None = None
    layer: int = 0


def _cut(total: int, sizes: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Yields the start and size of the largest pieces that fit, in turn."""
    start = 0
    for size in sizes:
        while start + size <= total:
            yield start, size
            start += size


def chunks(segments: Worklist, heads: Heads, itemsize: int, least_pages: int) -> Iterator[tuple[Share, bool]]:
    """Divides a list into long chunks that reach so many pages, and the shares between. Says which each one is.

    A chunk's `done` pages are those that `attend_far` takes. It can't cap scores, or follow a window.
    """
    whole, sealed, rest = Share(segments, range(len(segments))), segments.kind is SealedSegment, 0
    row, size = whole.column("row"), whole.column("size")
    if itemsize == 2 and size.sum() >= LONG_CHUNK and (pages := whole.pages()).max() >= least_pages:
        start, late = whole.column("start" if sealed else "entry"), 0 * row if sealed else whole.column("first")
        (breaks,) = np.nonzero((start[1:] != start[:-1]) | (row[1:] != (row + size)[:-1]) | (late[1:] + late[:-1] > 0))
        for begin, end in zip([0, *(breaks + 1).tolist()], [*(breaks + 1).tolist(), len(row)], strict=True):
            if size[begin:end].sum() >= LONG_CHUNK and pages[begin:end].max() >= least_pages:
                seen = (whole.column("keys")[begin:end] // paging.PAGE if sealed else pages[begin:end]).min()
                seen = 0 if heads.window or heads.softcap else seen
                if rest < begin:
                    yield Share(segments, range(rest, begin)), False
                yield Share(segments, range(begin, end), int(seen) // WINDOWS[-1] * WINDOWS[-1]), True
                rest = end
    if rest < len(segments):
        yield Share(segments, range(rest, len(segments))), False


@triton.jit(do_not_specialize=["first", "layer", "parts"])
def _lay_out(
    keys: tl.tensor, values: tl.tensor, table: tl.tensor, out: tl.tensor, first: int, layer: int,
    block_stride: int, parts: int, J: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Copies a slab into `out`, [2, J, tokens, D]."""
    page, head, pages = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    if table is None:
        slab = (first + page).to(tl.int64) * block_stride + head * (D * PAGE)
    else:
        slab = find_slab(table, first + page, layer * J + head, D, block_stride, parts)
    token, d = tl.arange(0, PAGE)[:, None], tl.arange(0, D)[None, :]
    target = out + ((head * pages + page) * PAGE + token) * D + d
    tl.store(target, tl.load(keys + slab + d * PAGE + token))
    tl.store(target + J * pages * (PAGE * D), tl.load(values + slab + token * D + d))


@triton.jit(do_not_specialize=["row", "tokens"])
def _absorb(
    out: tl.tensor, lse: tl.tensor, new_out: tl.tensor, new_lse: tl.tensor,
    head_stride: int, pair_stride: int, lse_stride: int, row: int, tokens: int,
    H: tl.constexpr, J: tl.constexpr, D: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the attention of some (token, query head) pairs, laid out by KV head, into `out`."""
    GROUP: tl.constexpr = H // J
    pair, head, d = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)[:, None], tl.program_id(1), tl.arange(0, D)[None, :]
    live, target = pair < tokens * GROUP, (row + pair // GROUP).to(tl.int64) * H + head * GROUP + pair % GROUP
    old, new = tl.load(lse + target, live, 0.0), tl.load(new_lse + head * lse_stride + pair, live, 0.0)
    higher = tl.maximum(old, new)
    kept, added = tl.exp(old - higher), tl.exp(new - higher)
    total = tl.load(new_out + head * head_stride + pair * pair_stride + d, live, 0.0).to(tl.float32) * added
    total += tl.load(out + target * D + d, live, 0.0) * kept
    tl.debug_barrier()  # several warps hold each log-sum-exp, and all must have read it before one overwrites it
    tl.store(out + target * D + d, total * (1 / (kept + added)), live)
    tl.store(lse + target, higher + tl.log(kept + added), live)


def _torch_attention(q: Tensor, window: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, [J, pairs, D], and its log-sum-exp, [J, pairs], which only these operators return."""
    aten, qkv = torch.ops.aten, (q[None], *window[:, None])
    if q.is_cpu:
        found = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, scale=scale)
    elif card().capability >= 90 and q.shape[2] <= 128:  # wider heads need a cuDNN that not every torch has
        found = aten._scaled_dot_product_cudnn_attention(*qkv, None, True, scale=scale)
    else:
        found = aten._scaled_dot_product_flash_attention(*qkv, scale=scale)
    return found[0][0], found[1].reshape(q.shape[:2]).contiguous()


def attend_far(
    q: Tensor, heads: Heads, chunk: Share, read: Callable[[int, int], Slabs], into: PartialAttention
) -> None:
    """Merges in a chunk's attention to its `done` pages. read(first, count) gives some of those."""
    row, tokens, group = int(chunk.column("row")[0]), int(chunk.column("size").sum()), heads.queries // heads.kv
    tiles: list[tuple[int, int, Tensor]] = []
    for first, pages in _cut(chunk.done, WINDOWS):
        slabs = read(first, pages)
        window = slabs.keys.new_empty(2, heads.kv, pages * paging.PAGE, heads.size)
        _lay_out[(pages, heads.kv)](
            slabs.keys, slabs.values, slabs.table, window, slabs.first, slabs.layer, slabs.keys.stride(0),
            0 if slabs.table is None else slabs.table.stride(0), heads.kv, heads.size, num_warps=8,
        )  # fmt: skip
        for start, size in () if tiles else _cut(tokens + TILES[-1] - 1, TILES):
            tile, real = window.new_empty(heads.kv, size, group, heads.size), min(size, tokens - start)
            tile[:, :real] = q[row + start :][:real].unflatten(1, (heads.kv, group, -1)).transpose(0, 1)
            tiles.append((row + start, real, tile.flatten(1, 2)))
        for start, real, tile in tiles:
            out, lse = _torch_attention(tile, window, heads.scale)
            _absorb[(triton.cdiv(real * group, _PAIRS), heads.kv)](
                *into, out, lse, *out.stride()[:2], lse.stride(0), start, real, heads.queries, heads.kv, heads.size,
                _PAIRS,
            )  # fmt: skip


def build_plans(heads: Heads, dtype: torch.dtype, tokens: int, context: int, device: torch.device) -> None:
    """Runs each shape that chunks of so many tokens, in so long a context, could need."""
    used = dtype.itemsize == 2 and tokens >= LONG_CHUNK and not (heads.window or heads.softcap)
    for size, pages in product(TILES, WINDOWS) if used else ():
        if size < tokens + TILES[-1] and pages * paging.PAGE < context:
            q = torch.zeros(heads.kv, size * heads.queries // heads.kv, heads.size, dtype=dtype, device=device)
            _torch_attention(q, q.new_zeros(2, heads.kv, pages * paging.PAGE, heads.size), heads.scale)


def _later(slabs: Slabs, start: int, first: int, count: int) -> Slabs:
    return slabs._replace(first=start + first)


def attend_slabs(q: Tensor, heads: Heads, segments: Worklist, slabs: Slabs, into: PartialAttention) -> None:
    """As `attention.attend`, with long chunks' distant pages left to torch."""
    for share, _ in chunks(segments, heads, slabs.keys.itemsize, WINDOWS[-1]):
        attend(q, slabs.keys, slabs.values, heads, share, into, slabs.table, slabs.layer)
        if share.done:
            start = int(share.column("start" if slabs.table is None else "entry")[0])
            attend_far(q, heads, share, partial(_later, slabs, start), into)


def attend_exact(q: Tensor, pages: ExactPages, segments: Worklist, layer: int, into: PartialAttention) -> None:
    if len(segments):
        heads, arena = pages.heads, pages.arena.view(pages.heads.dtype)
        slabs = Slabs(arena, arena[:, heads.size * paging.PAGE :], 0, pages.table, layer)
        attend_slabs(q, heads, segments, slabs, into)
