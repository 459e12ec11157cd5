"""Makes hot copies. `layout.HotCode` has the maths and the layout."""

from collections.abc import Sequence

import triton
import triton.language as tl

from aquaserve.kernels.layout import ExactPages, HotCode, HotPages
from aquaserve.kernels.triton.arithmetic import change_basis, saturate
from aquaserve.kernels.triton.bands import banded, find_band
from aquaserve.kernels.triton.constants import BAND, HOT_ENCODE, PAGE, SINKS
from aquaserve.kernels.triton.slabs import find_slab
from aquaserve.kernels.worklist import Worklist


@triton.jit
def find_hot_slab(
    arena: tl.tensor, block: tl.tensor, start: tl.tensor, D: tl.constexpr, block_stride: int
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a hot slab's fp16 numbers and to its words. `block_stride` and `start` count bytes."""
    slab = arena + block.to(tl.int64) * block_stride + start // 128 * 128  # tells the compiler that it is aligned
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


@triton.jit
def _encode_half(
    pages: tl.tensor, table: tl.tensor, arena: tl.tensor, hot_table: tl.tensor, item: tl.tensor,
    places: tl.tensor, mean: tl.tensor, analyse: tl.tensor, bands: tl.tensor, steps: tl.tensor,
    layer: int, source_layer: int,
    J: tl.constexpr, D: tl.constexpr, page_stride: int, parts: int, block_stride: int,
    hot_parts: int, reach: float, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Codes one head's keys, or its values."""
    head = tl.program_id(1)
    page, sinks = tl.load(item + HOT_ENCODE.page), tl.load(item + HOT_ENCODE.sinks)
    blocks = hot_table + tl.load(item + HOT_ENCODE.target).to(tl.int64) * hot_parts
    block = tl.load(blocks + tl.load(places + 2 * head))
    halves, words = find_hot_slab(arena, block, tl.load(places + 2 * head + 1), D, block_stride)
    slab = pages + find_slab(table, tl.load(item + HOT_ENCODE.entry), source_layer * J + head, D, page_stride, parts)
    token, d = tl.arange(0, PAGE)[:, None], tl.arange(0, D)[None, :]
    exact = tl.load(slab + (token + PAGE) * D + d) if VALUES else tl.load(slab + d * PAGE + token)
    first = tl.where(page == 0, SINKS, 0)
    if (page == 0) & (sinks >= 0):
        kept = (arena + sinks.to(tl.int64) * block_stride).to(pages.dtype) + (layer * 2 + VALUES) * (SINKS * J * D)
        tl.store(kept + (token * J + head) * D + d, exact, token < SINKS)

    x = exact.to(tl.float32)
    if VALUES:
        centre = tl.load(mean + head * D + d)
    else:
        centre = saturate(tl.sum(tl.where(token >= first, x, 0.0), 0)[None, :] / (-first + PAGE), tl.float16)
        tl.store(halves + d, centre)
    x = saturate(tl.where(token >= first, x - centre.to(tl.float32), 0.0), tl.float16)
    z = change_basis(x, analyse + (head * D + tl.arange(0, D)[:, None]) * D, d)
    bands += (2 * head + VALUES) * (D // 4)
    scaled = z * tl.load(steps + (2 * head + VALUES) * D + d)
    step = tl.maximum(tl.sqrt(tl.sum(scaled * scaled, 1) / D), tl.max(tl.abs(scaled), 1) / reach)
    step = saturate(step[:, None], tl.float16)
    tl.store(halves + D + VALUES * PAGE + token, step)

    _, width = find_band(bands, d)
    half = (1 << (width - 1)).to(tl.float32)
    codes = tl.floor(z * (1 / tl.maximum(step.to(tl.float32), 1e-30))) + half
    codes = tl.minimum(tl.maximum(codes, 0.0), 2 * half - 1).to(tl.int32)
    if not VALUES:
        codes = tl.trans(codes)
    for power in tl.static_range(1, 4):
        _store_bands(words, bands, codes, 1 << power, VALUES)


@triton.jit(do_not_specialize=["layer", "source_layer", "parts", "hot_parts"])
def _encode_hot(
    pages: tl.tensor, table: tl.tensor, arena: tl.tensor, hot_table: tl.tensor, work: tl.tensor,
    places: tl.tensor, mean: tl.tensor, for_keys: tl.tensor, for_values: tl.tensor, bands: tl.tensor, steps: tl.tensor,
    layer: int, source_layer: int,
    J: tl.constexpr, D: tl.constexpr, page_stride: int, parts: int, block_stride: int,
    hot_parts: int, reach: float,
) -> None:  # fmt: skip
    """The grid's last axis runs over keys and values, and then over layers, whose codes are stacked."""
    item, later = work + tl.program_id(0) * HOT_ENCODE.stride, tl.program_id(2) // 2
    if tl.load(item + HOT_ENCODE.page) < 0:
        return
    places += later * (4 * ((J + 1) // 2))
    mean += later * (J * D)
    bands += later * (J * D // 2)
    steps += later * (2 * J * D)
    for values in tl.static_range(2):
        if tl.program_id(2) % 2 == values:
            analyse = (for_values if values else for_keys) + later * (J * D * D)
            _encode_half(
                pages, table, arena, hot_table, item, places, mean, analyse, bands, steps,
                layer + later, source_layer + later, J, D, page_stride, parts, block_stride, hot_parts, reach, values,
            )  # fmt: skip


def encode(
    hot: HotPages, work: Worklist, code: HotCode, source: ExactPages, source_layer: int, layers: int = 1
) -> None:
    if not len(work):
        return
    heads, pages, code = hot.heads, source.arena.view(hot.heads.dtype), banded(code)
    _encode_hot[(len(work), heads.kv, 2 * layers)](
        pages, source.table, hot.arena, hot.table, work.data, code.places, code.mean, code.keys.analyse,
        code.values.analyse, code.bands, code.steps, code.layer, source_layer, heads.kv, heads.size,
        pages.stride(0), source.table.stride(0), hot.arena.stride(0), hot.table.stride(0), code.reach,
        num_warps=max(heads.size // 16, 8),
    )  # fmt: skip


def encode_layers(hot: HotPages, work: Worklist, codes: Sequence[HotCode], source: ExactPages) -> None:
    """`codes` are as `pack_codes` returned them."""
    encode(hot, work, codes[0], source, 0, len(codes))
