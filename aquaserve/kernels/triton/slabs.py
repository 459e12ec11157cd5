"""Exact pages: finding a slab, writing to it, and copying blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import QKV, ExactPages
from aquaserve.kernels.triton.constants import BLOCK_COPY, PAGE, SEGMENT
from aquaserve.kernels.worklist import Worklist

_COPIED = 4096  # words, by a program


@triton.jit
def find_slab(
    table: tl.tensor, entry: tl.tensor, slab: tl.tensor, D: tl.constexpr, block_stride: int, parts: int
) -> tl.tensor:
    """A slab's offset in the arena. It and `block_stride` count numbers, not bytes. A page has `parts` blocks."""
    SLAB: tl.constexpr = 2 * D * PAGE
    block = tl.load(table + entry.to(tl.int64) * parts + slab // (block_stride // SLAB))
    return block.to(tl.int64) * block_stride + slab % (block_stride // SLAB) * SLAB


@triton.jit
def _rope_halves(source: tl.tensor, angle: tl.tensor, live: tl.tensor, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """RoPE, given pointers to the first half of each head and to its cosines."""
    a, b = tl.load(source, live, 0.0).to(tl.float32), tl.load(source + D // 2, live, 0.0).to(tl.float32)
    cos, sin = tl.load(angle, live, 0.0), tl.load(angle + D // 2 * PAGE, live, 0.0)
    return a * cos - b * sin, b * cos + a * sin


@triton.jit(do_not_specialize=["layer", "parts"])
def _rotate_and_store(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, rope: tl.tensor, out: tl.tensor,
    arena: tl.tensor, table: tl.tensor, segments: tl.tensor, q_stride: int, k_stride: int, v_stride: int, layer: int,
    H: tl.constexpr, J: tl.constexpr, D: tl.constexpr, block_stride: int, parts: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates and stores one KV head of a segment, and rotates its group of query heads."""
    GROUP: tl.constexpr = H // J
    segment, head = segments + tl.program_id(0) * SEGMENT.stride, tl.program_id(1)
    row, size = tl.load(segment + SEGMENT.row).to(tl.int64), tl.load(segment + SEGMENT.size)
    position = tl.load(segment + SEGMENT.position)
    entry = tl.load(segment + SEGMENT.entry) + position // PAGE - tl.load(segment + SEGMENT.first) // PAGE
    slab = arena + find_slab(table, entry, layer * J + head, D, block_stride, parts)
    d, half = tl.arange(0, D)[None, :], tl.arange(0, D // 2)[None, :]
    angles = rope + (position // PAGE * D + half) * PAGE + position % PAGE
    for start in range(0, size, ROWS):
        token = start + tl.arange(0, ROWS)[:, None]
        live, place = token < size, position % PAGE + token
        values = tl.load(v + (row + token) * v_stride + head * D + d, live)
        low, high = _rope_halves(k + (row + token) * k_stride + head * D + half, angles + token, live, D)
        tl.store(slab + half * PAGE + place, low, live)
        tl.store(slab + (half + D // 2) * PAGE + place, high, live)
        tl.store(slab + (place + PAGE) * D + d, values, live)
    for start in range(0, size * GROUP, ROWS):
        pair = start + tl.arange(0, ROWS)[:, None]
        token, column, live = pair // GROUP, (head * GROUP + pair % GROUP) * D + half, pair < size * GROUP
        low, high = _rope_halves(q + (row + token) * q_stride + column, angles + token, live, D)
        tl.store(out + (row + token) * (H * D) + column, low, live)
        tl.store(out + (row + token) * (H * D) + column + D // 2, high, live)


def rotate_and_store(qkv: QKV, rope: Tensor, pages: ExactPages, segments: Worklist, layer: int, out: Tensor) -> None:
    if not len(segments):
        return
    heads, arena = pages.heads, pages.arena.view(pages.heads.dtype)
    _rotate_and_store[(len(segments), heads.kv)](
        *qkv, rope, out, arena, pages.table, segments.data, *(x.stride(0) for x in qkv), layer,
        heads.queries, heads.kv, heads.size, arena.stride(0), pages.table.stride(0), ROWS=16,
    )  # fmt: skip


@triton.jit
def _copy_blocks(arena: tl.tensor, work: tl.tensor, block_stride: int, WORDS: tl.constexpr) -> None:
    item, word = work + tl.program_id(0) * BLOCK_COPY.stride, tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    source, target = tl.load(item + BLOCK_COPY.source).to(tl.int64), tl.load(item + BLOCK_COPY.target).to(tl.int64)
    tl.store(
        arena + target * block_stride + word,
        tl.load(arena + source * block_stride + word, word < block_stride),
        word < block_stride,
    )


def copy_blocks(arena: Tensor, work: Worklist) -> None:
    if len(work):
        words = arena.view(torch.int32)
        _copy_blocks[(len(work), triton.cdiv(words.shape[1], _COPIED))](words, work.data, words.shape[1], _COPIED)
