"""Hot copies: making them, and attending to them without writing them out. `layout.HotCode` has the maths."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import HOT_STEPS, ExactPages, HotBasis, HotCode, HotPages, Partial, Worklist
from aquaserve.kernels.triton.arithmetic import dot, narrow
from aquaserve.kernels.triton.attention import LOG2_E, Tile, absorb, divide, find_tile, tiles_for
from aquaserve.kernels.triton.constants import PAGE, SINKS
from aquaserve.kernels.triton.slabs import find_slab


def load(code: HotCode, device: torch.device) -> HotCode:
    code = code.to(device)
    keys, values = (
        HotBasis(b.width, b.analyse.contiguous(), b.synthesize.contiguous()) for b in (code.keys, code.values)
    )
    return replace(code, keys=keys, values=values, places=code.places.contiguous())


@triton.jit
def _find_hot_slab(
    arena: tl.tensor, block: tl.tensor, start: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a hot slab's fp16 numbers and to its words. BLOCK and `start` count bytes."""
    slab = arena + block.to(tl.int64) * BLOCK + start // 128 * 128  # tells the compiler that it is aligned
    return slab.to(tl.pointer_type(tl.float16)), (slab + (2 * D + 4 * PAGE)).to(tl.pointer_type(tl.int32))


@triton.jit
def _shifts(WIDTH: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, 32 // WIDTH)[None, :, None]
    return i % 2 * 16 + i // 2 * WIDTH


@triton.jit
def _centred_codes(words: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """fp16 [rows · 32 / WIDTH, columns]. 0x6000 | 2c is 512 + c in fp16, which spares a slow integer conversion."""
    bits = (((words[:, None, :] >> _shifts(WIDTH)) << 1) & ((2 << WIDTH) - 2)) | 0x6000
    codes = bits.to(tl.int16).to(tl.float16, bitcast=True) - (512 + ((1 << WIDTH) - 1) / 2)
    return tl.reshape(codes, [words.shape[0] * 32 // WIDTH, words.shape[1]])


@triton.jit(do_not_specialize=["layer", "source_layer"])
def _encode_hot(
    pages: tl.tensor, table: tl.tensor, arena: tl.tensor, hot_table: tl.tensor, work: tl.tensor,
    places: tl.tensor, mean: tl.tensor, analyse: tl.tensor, layer: int, source_layer: int,
    J: tl.constexpr, D: tl.constexpr, PAGES_BLOCK: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    HOT_PARTS: tl.constexpr, KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Codes one head's keys, or its values."""
    heat, head = work + tl.program_id(0) * 4, tl.program_id(1)
    page, sinks = tl.load(heat + 1), tl.load(heat + 3)
    block = tl.load(hot_table + tl.load(heat + 2).to(tl.int64) * HOT_PARTS + tl.load(places + 2 * head))
    halves, words = _find_hot_slab(arena, block, tl.load(places + 2 * head + 1), D, BLOCK)
    slab = pages + find_slab(table, tl.load(heat), source_layer * J + head, D, PAGES_BLOCK, PARTS)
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
        centre = narrow(tl.sum(tl.where(token >= first, x, 0.0), 0)[None, :] / (-first + PAGE), tl.float16)
        tl.store(halves + d, centre)
    x = narrow(tl.where(token >= first, x - centre.to(tl.float32), 0.0), tl.float16)
    z = dot(x, tl.load(analyse + (head * D + tl.arange(0, D)[:, None]) * D + d), tl.full([PAGE, D], 0.0, tl.float32))
    step = narrow(tl.sqrt(tl.sum(z * z, 1) / D)[:, None] * STEP, tl.float16)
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
    packed = tl.sum(tl.reshape(codes, [ROWS, 32 // WIDTH, COLUMNS]) << _shifts(WIDTH), 1)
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


@triton.jit(do_not_specialize=["layer", "skipped", "count", "spare", "depth"])
def _attend_hot(
    q: tl.tensor, arena: tl.tensor, table: tl.tensor, places: tl.tensor,
    key_basis: tl.tensor, value_basis: tl.tensor, value_mean: tl.tensor, stride: int, layer: int, scale: float,
    out: tl.tensor, lse: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor,
    segments: tl.tensor, skipped: int, count: int, spare: int, depth: int,
    H: tl.constexpr, D: tl.constexpr, SHORTEST: tl.constexpr, LONGEST: tl.constexpr, SEALED: tl.constexpr,
    J: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles and splits are those of `attention`. Split 0 takes in the sinks and `into` once it has left the basis."""
    GROUP: tl.constexpr = H // J
    segment, size, split, begin, end, token, query_head, live = find_tile(
        segments + skipped * 5, count, spare, GROUP, PAIRS, SHORTEST, LONGEST, SEALED
    )
    if tl.program_id(0) * PAIRS >= size * GROUP:
        return

    row, head = tl.load(segment).to(tl.int64), tl.program_id(1)
    d, n, few = tl.arange(0, D), tl.arange(0, KEYS), tl.arange(0, 16)
    query = (row + token) * stride + query_head * D
    queries = tl.load(q + query[:, None] + d[None, :])
    rounded = narrow(queries.to(tl.float32), tl.float16)  # exact for a 16-bit query
    total = tl.full([PAIRS, D], 0.0, tl.float32)
    turned = narrow(dot(rounded, tl.load(key_basis + (head * D + d[None, :]) * D + d[:, None]), total), tl.float16)

    peak, mass = tl.full([PAIRS], float("-inf"), tl.float32), tl.full([PAIRS], 0.0, tl.float32)
    blocks = table + tl.load(segment + 3).to(tl.int64) * PARTS + tl.load(places + 2 * head)
    start = tl.load(places + 2 * head + 1)
    k_tile = tl.arange(0, D * KEY_WIDTH // 32)[:, None] * PAGE + n[None, :]
    v_tile = tl.arange(0, KEYS * VALUE_WIDTH // 32)[:, None] * D + d[None, :] + D * PAGE * KEY_WIDTH // 32
    for key in range(begin * PAGE, end * PAGE, KEYS):
        page = key // PAGE
        within = key - page * PAGE
        halves, words = _find_hot_slab(arena, tl.load(blocks + page * PARTS), start, D, BLOCK)
        # The mean's score comes from a tensor core too, whose products are exact and whose sums are in fp32.
        means = tl.broadcast_to(tl.load(halves + d)[:, None], [D, 16])
        bias = dot(rounded, means, tl.full([PAIRS, 16], 0.0, tl.float32))
        if queries.dtype == tl.float32:
            bias = dot((queries - rounded.to(tl.float32)).to(tl.float16), means, bias)

        k = _centred_codes(tl.load(words + within + k_tile), KEY_WIDTH)
        scores = dot(turned, k, tl.full([PAIRS, KEYS], 0.0, tl.float32))
        scores = scores * tl.load(halves + D + within + n).to(tl.float32)[None, :] + tl.max(bias, 1)[:, None]
        scores = tl.where(key + n[None, :] >= SINKS, scores, float("-inf"))
        # The steps go on the codes: on the weights, which can be tiny, they would underflow fp16.
        v = _centred_codes(tl.load(words + within * (D * VALUE_WIDTH // 32) + v_tile), VALUE_WIDTH)
        v *= tl.load(halves + D + PAGE + within + n)[:, None]
        peak, mass, total = absorb(scores, v, scale, peak, mass, total)

    basis = tl.load(value_basis + (head * D + d[:, None]) * D + d[None, :])
    total = dot(narrow(total * (1 / mass)[:, None], tl.float16), basis, tl.full([PAIRS, D], 0.0, tl.float32))
    total = (total + tl.load(value_mean + head * D + d)[None, :]) * mass[:, None]
    if split > 0:
        out, lse = split_out, split_lse
        row = (tl.program_id(2) * depth).to(tl.int64)
    target = (row + token) * H + query_head
    if split == 0:
        sinks = (arena + tl.load(segment + 4).to(tl.int64) * BLOCK).to(q.dtype) + (layer * 2 * SINKS * J + head) * D
        sink_keys = tl.load(sinks + few[None, :] * (J * D) + d[:, None], few[None, :] < SINKS, 0.0)
        sink_values = tl.load(sinks + (few[:, None] + SINKS) * (J * D) + d[None, :], few[:, None] < SINKS, 0.0)
        queries = tl.load(q + query[:, None] + d[None, :])  # again, to keep them out of registers during the loop
        sink_scores = dot(queries, sink_keys, tl.full([PAIRS, 16], 0.0, tl.float32))
        sink_scores = tl.where(few[None, :] < SINKS, sink_scores, float("-inf"))
        peak, mass, total = absorb(sink_scores, sink_values, scale, peak, mass, total)

        before = tl.load(lse + target, live, 0.0) * LOG2_E
        higher = tl.maximum(peak, before)
        decay, share = tl.exp2(peak - higher), tl.exp2(before - higher)
        earlier = tl.load(out + target[:, None] * D + d[None, :], live[:, None], 0.0)
        peak, mass, total = higher, mass * decay + share, total * decay[:, None] + earlier * share[:, None]
    tl.debug_barrier()  # as in the merge
    tl.store(out + target[:, None] * D + d[None, :], total * (1 / mass)[:, None], live[:, None])
    tl.store(lse + target, (peak + tl.log2(mass)) / LOG2_E, live)


def attend(q: Tensor, hot: HotPages, segments: Worklist, code: HotCode, into: Partial) -> None:
    if not len(segments):
        return
    heads = hot.heads

    def launch(grid: tuple[int, int, int], tile: Tile, shared: tuple) -> None:
        _attend_hot[grid](
            q, hot.arena, hot.table, code.places, code.keys.synthesize, code.values.synthesize, code.mean,
            q.stride(0), code.layer, heads.scale * LOG2_E.value, *shared,
            heads.kv, hot.arena.stride(0), hot.table.stride(0), tile.pairs, tile.keys,
            code.keys.width, code.values.width, num_warps=tile.warps, num_stages=5,
        )  # fmt: skip

    short, long = tiles_for(heads.queries // heads.kv, q.itemsize)
    # Queries are held twice, as they came and in the keys' basis, which leaves registers for fewer keys.
    divide(launch, (short, long._replace(keys=32)), heads, segments, into, sealed=True)
