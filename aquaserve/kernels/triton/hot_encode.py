"""Makes hot copies. `layout.HotCode` has the maths and the layout."""

import triton
import triton.language as tl

from aquaserve.kernels.layout import HOT_STEPS, ExactPages, HotCode, HotPages
from aquaserve.kernels.triton.arithmetic import dot, saturate
from aquaserve.kernels.triton.constants import HOT_ENCODE, PAGE, SINKS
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
def shifts(WIDTH: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, 32 // WIDTH)[None, :, None]
    return i % 2 * 16 + i // 2 * WIDTH


@triton.jit(do_not_specialize=["layer", "source_layer"])
def _encode_hot(
    pages: tl.tensor, table: tl.tensor, arena: tl.tensor, hot_table: tl.tensor, work: tl.tensor,
    places: tl.tensor, mean: tl.tensor, analyse: tl.tensor, layer: int, source_layer: int,
    J: tl.constexpr, D: tl.constexpr, PAGES_BLOCK: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    HOT_PARTS: tl.constexpr, KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, VALUES: tl.constexpr,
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
    step = saturate(tl.sqrt(tl.sum(z * z, 1) / D)[:, None] * STEP, tl.float16)
    tl.store(halves + D + VALUES * PAGE + token, step)

    LEVELS: tl.constexpr = 1 << WIDTH
    codes = tl.floor(z * (1 / tl.maximum(step.to(tl.float32), 1e-30))) + LEVELS // 2
    codes = tl.clamp(codes, 0.0, LEVELS - 1.0).to(tl.int32)
    if VALUES:
        words += D * PAGE * KEY_WIDTH // 32
    else:
        codes = tl.trans(codes)
    ROWS: tl.constexpr = codes.shape[0] * WIDTH // 32
    COLUMNS: tl.constexpr = codes.shape[1]
    packed = tl.sum(tl.reshape(codes, [ROWS, 32 // WIDTH, COLUMNS]) << shifts(WIDTH), 1)
    tl.store(words + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :], packed)


def encode(hot: HotPages, work: Worklist, code: HotCode, source: ExactPages, source_layer: int) -> None:
    if not len(work):
        return
    heads, pages = hot.heads, source.arena.view(hot.heads.dtype)
    for values, basis in enumerate((code.keys, code.values)):
        _encode_hot[(len(work), heads.kv)](
            pages, source.table, hot.arena, hot.table, work.data, code.places, code.mean, basis.analyse,
            code.layer, source_layer, heads.kv, heads.size, pages.stride(0), source.table.stride(0),
            hot.arena.stride(0), hot.table.stride(0), code.keys.width, basis.width, HOT_STEPS[basis.width], values,
            num_warps=8,
        )  # fmt: skip
