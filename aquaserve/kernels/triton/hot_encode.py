"""Makes hot copies. `layout.HotCode` has the maths and the layout."""

import triton
import triton.language as tl

from aquaserve.kernels.layout import ExactPages, HotCode, HotPages
from aquaserve.kernels.triton.arithmetic import dot, saturate
from aquaserve.kernels.triton.bands import banded, find_band
from aquaserve.kernels.triton.constants import BAND, HOT_ENCODE, PAGE, SINKS
from aquaserve.kernels.triton.slabs import find_slab
from aquaserve.kernels.worklist import Worklist


@triton.jit
def find_hot_slab(
    arena: tl.tensor, block: tl.tensor, start: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a hot slab's fp16 numbers and to its words. BLOCK and `start` count bytes."""
    slab = arena + block.to(tl.int64) * BLOCK + start // 128 * 128  # tells the compiler that it is aligned
    return slab.to(tl.pointer_type(tl.float16)), (slab + (2 * D + 4 * PAGE)).to(tl.pointer_type(tl.int32))


@triton.jit
def _store_bands(
    words: tl.tensor, bands: tl.tensor, codes: tl.tensor, WIDTH: tl.constexpr, VALUES: tl.constexpr
) -> None:
    """Packs the bands that have this width, of codes [D, PAGE] for keys or [PAGE, D] for values."""
    EACH: tl.constexpr = 32 // WIDTH
    ROWS: tl.constexpr = codes.shape[0] // EACH
    i, row, column = (
        tl.arange(0, EACH)[None, :, None],
        tl.arange(0, ROWS)[:, None],
        tl.arange(0, codes.shape[1])[None, :],
    )
    packed = tl.sum(tl.reshape(codes, [ROWS, EACH, codes.shape[1]]) << (i % 2 * 16 + i // 2 * WIDTH), 1)
    first, width = find_band(bands, column if VALUES else row * EACH)
    within = row * BAND + column % BAND if VALUES else row % (BAND // EACH) * PAGE + column
    tl.store(words + first + within, packed, width == WIDTH)


@triton.jit(do_not_specialize=["layer", "source_layer"])
def _encode_hot(
    pages: tl.tensor, table: tl.tensor, arena: tl.tensor, hot_table: tl.tensor, work: tl.tensor,
    places: tl.tensor, mean: tl.tensor, analyse: tl.tensor, bands: tl.tensor, steps: tl.tensor,
    layer: int, source_layer: int,
    J: tl.constexpr, D: tl.constexpr, PAGES_BLOCK: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    HOT_PARTS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Codes one head's keys, or its values."""
    item, head = work + tl.program_id(0) * HOT_ENCODE.stride, tl.program_id(1)
    page, sinks = tl.load(item + HOT_ENCODE.page), tl.load(item + HOT_ENCODE.sinks)
    blocks = hot_table + tl.load(item + HOT_ENCODE.target).to(tl.int64) * HOT_PARTS
    block = tl.load(blocks + tl.load(places + 2 * head))
    halves, words = find_hot_slab(arena, block, tl.load(places + 2 * head + 1), D, BLOCK)
    slab = pages + find_slab(table, tl.load(item + HOT_ENCODE.entry), source_layer * J + head, D, PAGES_BLOCK, PARTS)
    token, d = tl.arange(0, PAGE)[:, None], tl.arange(0, D)[None, :]
    exact = tl.load(slab + (token + PAGE) * D + d) if VALUES else tl.load(slab + d * PAGE + token)
    first = tl.where(page == 0, SINKS, 0)
    if (page == 0) & (sinks >= 0):
        kept = (arena + sinks.to(tl.int64) * BLOCK).to(pages.dtype) + (layer * 2 + VALUES) * (SINKS * J * D)
        tl.store(kept + (token * J + head) * D + d, exact, token < SINKS)

    x = exact.to(tl.float32)
    if VALUES:
        centre = tl.load(mean + head * D + d)
    else:
        centre = saturate(tl.sum(tl.where(token >= first, x, 0.0), 0)[None, :] / (-first + PAGE), tl.float16)
        tl.store(halves + d, centre)
    x = saturate(tl.where(token >= first, x - centre.to(tl.float32), 0.0), tl.float16)
    z = dot(x, tl.load(analyse + (head * D + tl.arange(0, D)[:, None]) * D + d), tl.full([PAGE, D], 0.0, tl.float32))
    bands += (2 * head + VALUES) * (D // 4)
    scaled = z * tl.load(steps + (2 * head + VALUES) * D + d)
    step = saturate(tl.sqrt(tl.sum(scaled * scaled, 1) / D)[:, None], tl.float16)
    tl.store(halves + D + VALUES * PAGE + token, step)

    _, width = find_band(bands, d)
    half = (1 << (width - 1)).to(tl.float32)
    codes = tl.floor(z * (1 / tl.maximum(step.to(tl.float32), 1e-30))) + half
    codes = tl.minimum(tl.maximum(codes, 0.0), 2 * half - 1).to(tl.int32)
    if not VALUES:
        codes = tl.trans(codes)
    for power in tl.static_range(1, 4):
        _store_bands(words, bands, codes, 1 << power, VALUES)


def encode(hot: HotPages, work: Worklist, code: HotCode, source: ExactPages, source_layer: int) -> None:
    if not len(work):
        return
    heads, pages, code = hot.heads, source.arena.view(hot.heads.dtype), banded(code)
    for values, basis in enumerate((code.keys, code.values)):
        _encode_hot[(len(work), heads.kv)](
            pages, source.table, hot.arena, hot.table, work.data, code.places, code.mean, basis.analyse,
            code.bands, code.steps, code.layer, source_layer, heads.kv, heads.size,
            pages.stride(0), source.table.stride(0), hot.arena.stride(0), hot.table.stride(0), values, num_warps=8,
        )  # fmt: skip
