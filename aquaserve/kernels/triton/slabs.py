"""Exact pages: finding a slab, and writing to it."""

import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import ExactPages, Worklist
from aquaserve.kernels.triton.constants import PAGE


@triton.jit
def find_slab(
    table: tl.tensor, entry: tl.tensor, slab: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """A slab's offset in the arena. It and BLOCK count numbers, not bytes. A page has PARTS blocks."""
    SLAB: tl.constexpr = 2 * D * PAGE
    block = tl.load(table + entry.to(tl.int64) * PARTS + slab // (BLOCK // SLAB))
    return block.to(tl.int64) * BLOCK + slab % (BLOCK // SLAB) * SLAB


@triton.jit(do_not_specialize=["layer"])
def _store(
    k: tl.tensor, v: tl.tensor, arena: tl.tensor, table: tl.tensor, segments: tl.tensor,
    k_stride: int, v_stride: int, layer: int,
    J: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    segment, head = segments + tl.program_id(0) * 5, tl.program_id(1)
    row, size, position = tl.load(segment).to(tl.int64), tl.load(segment + 1), tl.load(segment + 2)
    entry = tl.load(segment + 4) + position // PAGE - tl.load(segment + 3)
    slab = arena + find_slab(table, entry, layer * J + head, D, BLOCK, PARTS)
    d = tl.arange(0, D)[None, :]
    for start in range(0, size, TOKENS):
        token = start + tl.arange(0, TOKENS)[:, None]
        live, place = token < size, position % PAGE + token
        tl.store(slab + d * PAGE + place, tl.load(k + (row + token) * k_stride + head * D + d, live), live)
        tl.store(slab + (place + PAGE) * D + d, tl.load(v + (row + token) * v_stride + head * D + d, live), live)


def store(k: Tensor, v: Tensor, pages: ExactPages, segments: Worklist, layer: int) -> None:
    if not len(segments):
        return
    heads, arena = pages.heads, pages.arena.view(pages.heads.dtype)
    _store[(len(segments), heads.kv)](
        k, v, arena, pages.table, segments.data, k.stride(0), v.stride(0), layer,
        heads.kv, heads.size, arena.stride(0), pages.table.stride(0), TOKENS=32,
    )  # fmt: skip
