"""A decode's whole attention in two kernels: RoPE, storing the new key and value, and attending.

The first scans earlier pages, a Split and a KV head to a program. The second takes the exact page and the sinks, and
then merges in the first's results. Only that merge has to wait, so the two run side by side where the GPU allows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import QKV, ExactPages, HotCode, HotPages
from aquaserve.kernels.triton.arithmetic import cap_and_hide, change_basis, dot, saturate, sigmoid
from aquaserve.kernels.triton.attention import LOG2_E, score_limits, softmax_step
from aquaserve.kernels.triton.bands import banded
from aquaserve.kernels.triton.card import await_previous, dependent, let_next_begin
from aquaserve.kernels.triton.constants import DECODE, HALF_PAGE, PAGE, SINKS, SPLIT
from aquaserve.kernels.triton.hot_decode import scan_for_decode, unpacked_order
from aquaserve.kernels.triton.slabs import find_slab
from aquaserve.kernels.worklist import Worklist

PROGRAMS_AT_ONCE = 2  # of a scan, on one multiprocessor


@triton.jit
def _rotated(heads: tl.tensor, rope: tl.tensor, position: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Loads the heads that begin at these pointers, [n, 1], and applies RoPE."""
    d = tl.arange(0, D)[None, :]
    angle = rope + (position // PAGE * D + d % (D // 2)) * PAGE + position % PAGE
    x = tl.load(heads + d, cache_modifier=".cg")
    partner = tl.load(heads + (d + D // 2) % D, cache_modifier=".cg").to(tl.float32)
    turned = x.to(tl.float32) * tl.load(angle) + tl.where(d < D // 2, -partner, partner) * tl.load(
        angle + D // 2 * PAGE
    )
    return turned.to(x.dtype)


@triton.jit
def _store_split(
    outs: tl.tensor, sums: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor,
    H: tl.constexpr, J: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a split's normalized output, and its log-sum-exp in base 2."""
    D: tl.constexpr = total.shape[1]
    pair = tl.arange(0, total.shape[0])
    target, live = tl.program_id(1) * H + tl.program_id(0) * (H // J) + pair, pair < H // J
    tl.store(outs + target[:, None] * D + tl.arange(0, D)[None, :], total * (1 / mass)[:, None], live[:, None])
    tl.store(sums + target, peak + tl.log2(mass), live)


@triton.jit
def _split_queries(
    q: tl.tensor, rope: tl.tensor, split: tl.tensor, stride: int,
    GROUP: tl.constexpr, D: tl.constexpr, PAIRS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    head = tl.program_id(0) * GROUP + tl.minimum(tl.arange(0, PAIRS), GROUP - 1)[:, None]
    return _rotated(q + tl.load(split + SPLIT.row) * stride + head * D, rope, tl.load(split + SPLIT.position), D)


@triton.jit(do_not_specialize=["parts"])
def _scan_hot(
    q: tl.tensor, rope: tl.tensor, arena: tl.tensor, table: tl.tensor, places: tl.tensor, bands: tl.tensor,
    basis: tl.tensor, outs: tl.tensor, sums: tl.tensor, splits: tl.tensor, stride: int, scale: float,
    H: tl.constexpr, J: tl.constexpr, D: tl.constexpr, block_stride: int, parts: int,
    WINDOW: tl.constexpr, CAP: tl.constexpr, PAIRS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to a split's hot copies. The output stays in the values' basis."""
    head, split, d = tl.program_id(0), splits + tl.program_id(1) * SPLIT.stride, tl.arange(0, D)
    await_previous(DEPENDENT)
    let_next_begin(DEPENDENT)  # only now, so that the next kernel finds the queries ready without waiting
    begin, end = tl.load(split + SPLIT.begin), tl.load(split + SPLIT.end)
    if begin == end:
        return
    queries = _split_queries(q, rope, split, stride, H // J, D, PAIRS)
    rounded = saturate(queries.to(tl.float32), tl.float16)  # exact for a 16-bit query
    rest = (queries - rounded.to(tl.float32)).to(tl.float16) if queries.dtype == tl.float32 else None
    turned = change_basis(rounded, basis + head * D * D + d[:, None], unpacked_order(d[None, :]) * D)
    turned = saturate(turned, tl.float16)
    blocks = table + tl.load(split + SPLIT.start).to(tl.int64) * parts + tl.load(places + 2 * head)
    peak, mass, total = scan_for_decode(
        rounded, rest, turned, scale, arena, blocks, tl.load(places + 2 * head + 1), begin, end,
        bands + head * (D // 2), tl.load(split + SPLIT.keys), block_stride, parts,
        tl.load(split + SPLIT.position), WINDOW, CAP,
    )  # fmt: skip
    _store_split(outs, sums, peak, mass, total, H, J)


@triton.jit(do_not_specialize=["layer", "parts"])
def _scan_exact(
    q: tl.tensor, rope: tl.tensor, arena: tl.tensor, table: tl.tensor,
    outs: tl.tensor, sums: tl.tensor, splits: tl.tensor, stride: int, scale: float, layer: int,
    H: tl.constexpr, J: tl.constexpr, D: tl.constexpr, block_stride: int, parts: int,
    WINDOW: tl.constexpr, CAP: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to a split's exact pages."""
    head, split = tl.program_id(0), splits + tl.program_id(1) * SPLIT.stride
    await_previous(DEPENDENT)
    let_next_begin(DEPENDENT)
    begin, end = tl.load(split + SPLIT.begin), tl.load(split + SPLIT.end)
    if begin == end:
        return
    queries, start = _split_queries(q, rope, split, stride, H // J, D, PAIRS), tl.load(split + SPLIT.start)
    d, n, position = tl.arange(0, D), tl.arange(0, KEYS), tl.load(split + SPLIT.position)
    peak, mass = tl.full([PAIRS], float("-inf"), tl.float32), tl.full([PAIRS], 0.0, tl.float32)
    total = tl.full([PAIRS, D], 0.0, tl.float32)
    for key in range(begin * PAGE, end * PAGE, KEYS):
        page = key // PAGE
        slab, within = (
            arena + find_slab(table, start + page, layer * J + head, D, block_stride, parts),
            key - page * PAGE,
        )
        k = tl.load(slab + within + d[:, None] * PAGE + n[None, :])
        v = tl.load(slab + (PAGE + within + n[:, None]) * D + d[None, :])
        scores = dot(queries, k, tl.full([PAIRS, KEYS], 0.0, tl.float32))
        scores = cap_and_hide(scores, position - (key + n[None, :]), WINDOW, CAP)
        peak, mass, total = softmax_step(scores, v, scale, peak, mass, total)
    _store_split(outs, sums, peak, mass, total, H, J)


@triton.jit
def _merge_splits(
    outs: tl.tensor, sums: tl.tensor, first: tl.tensor, count: tl.tensor, query_head: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    PAIRS: tl.constexpr = query_head.shape[0]
    peak, mass = tl.full([PAIRS], float("-inf"), tl.float32), tl.full([PAIRS], 0.0, tl.float32)
    total = tl.full([PAIRS, D], 0.0, tl.float32)
    for start in range(0, count, SPLITS):
        split = start + tl.arange(0, SPLITS)[:, None]
        source, written = (first + split) * H + query_head[None, :], split < count
        levels = tl.load(sums + source, written, float("-inf"))
        shares = tl.load(outs + source[:, :, None] * D + tl.arange(0, D)[None, None, :], written[:, :, None], 0.0)
        higher = tl.maximum(peak, tl.max(levels, 0))
        weights, decay = tl.exp2(levels - higher[None, :]), tl.exp2(peak - higher)
        total = total * decay[:, None] + tl.sum(shares * weights[:, :, None], 0)
        peak, mass = higher, mass * decay + tl.sum(weights, 0)
    return peak, mass, total


@triton.jit(do_not_specialize=["layer", "parts"])
def _finish_decode(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, rope: tl.tensor, arena: tl.tensor, table: tl.tensor,
    basis: tl.tensor, mean: tl.tensor, sink_bias: tl.tensor, outs: tl.tensor, sums: tl.tensor, decodes: tl.tensor,
    out: tl.tensor, q_stride: int, k_stride: int, v_stride: int, scale: float, layer: int,
    H: tl.constexpr, J: tl.constexpr, D: tl.constexpr, block_stride: int, parts: int,
    WINDOW: tl.constexpr, CAP: tl.constexpr, PAIRS: tl.constexpr, SPLITS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the token, attends to its exact page, and merges in the splits. With a `basis` those read hot copies."""
    GROUP: tl.constexpr = H // J
    head, decode = tl.program_id(0), decodes + tl.program_id(1) * DECODE.stride
    let_next_begin(DEPENDENT)
    if tl.load(decode + DECODE.size) == 0:
        await_previous(DEPENDENT)
        return
    row, position = tl.load(decode + DECODE.row), tl.load(decode + DECODE.position)
    first, own = tl.load(decode + DECODE.first), position % PAGE
    slab = arena + find_slab(table, tl.load(decode + DECODE.entry), layer * J + head, D, block_stride, parts)
    pair, d, n, one = tl.arange(0, PAIRS), tl.arange(0, D), tl.arange(0, HALF_PAGE), tl.arange(0, 1)[:, None]
    query_head = head * GROUP + tl.minimum(pair, GROUP - 1)
    queries = _rotated(q + row * q_stride + query_head[:, None] * D, rope, position, D)
    key = _rotated(k + row * k_stride + head * D + one, rope, position, D)
    value = tl.load(v + row * v_stride + head * D + d[None, :], cache_modifier=".cg")

    peak = cap_and_hide(tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1), 0, 0, CAP) * scale
    mass, total = tl.full([PAIRS], 1.0, tl.float32), tl.broadcast_to(value.to(tl.float32), [PAIRS, D])
    for half in tl.static_range(2):
        start = (own // HALF_PAGE + half) % 2 * HALF_PAGE
        seen = own % HALF_PAGE if half == 0 else tl.where(position - first >= HALF_PAGE, HALF_PAGE, 0)
        # Keys are loaded 16 at a time, and an unwritten one spoils only its own score, which is replaced.
        keys = tl.load(slab + start + d[:, None] * PAGE + n[None, :], n[None, :] < tl.cdiv(seen, 16) * 16, 0.0)
        values = tl.load(slab + (PAGE + start + n[:, None]) * D + d[None, :], n[:, None] < seen, 0.0)
        scores = cap_and_hide(dot(queries, keys, tl.full([PAIRS, HALF_PAGE], 0.0, tl.float32)), 0, 0, CAP)
        scores = tl.where(n[None, :] < seen, scores, float("-inf"))
        peak, mass, total = softmax_step(scores, values, scale, peak, mass, total)
    tl.store(slab + d[None, :] * PAGE + own, key)
    tl.store(slab + (PAGE + own) * D + d[None, :], value)

    if basis is not None:
        few = tl.arange(0, 16)
        sinks = arena + tl.load(decode + DECODE.sinks).to(tl.int64) * block_stride + (layer * 2 * SINKS * J + head) * D
        kept = few < tl.where(first > 0, SINKS, 0)
        if WINDOW > 0:
            kept &= position - few < WINDOW
        sink_keys = tl.load(sinks + few[None, :] * (J * D) + d[:, None], kept[None, :], 0.0)
        sink_values = tl.load(sinks + (few[:, None] + SINKS) * (J * D) + d[None, :], kept[:, None], 0.0)
        sink_scores = cap_and_hide(dot(queries, sink_keys, tl.full([PAIRS, 16], 0.0, tl.float32)), 0, 0, CAP)
        sink_scores = tl.where(kept[None, :], sink_scores, float("-inf"))
        peak, mass, total = softmax_step(sink_scores, sink_values, scale, peak, mass, total)
        centre, rows = tl.load(mean + head * D + d), basis + (head * D + d[:, None]) * D
        turn = tl.load(rows + d[None, :]) if D <= 128 else None  # before the wait, if there is room for it
    split, splits = tl.load(decode + DECODE.split), tl.load(decode + DECODE.splits)
    await_previous(DEPENDENT)
    far_peak, far_mass, far = _merge_splits(outs, sums, split, splits, query_head, H, D, SPLITS)
    if basis is not None:
        far = saturate(far * (1 / tl.maximum(far_mass, 1.0))[:, None], tl.float16)
        far = dot(far, turn, tl.full([PAIRS, D], 0.0, tl.float32)) if D <= 128 else change_basis(far, rows, d[None, :])
        far = (far + centre[None, :]) * far_mass[:, None]
    higher = tl.maximum(peak, far_peak)
    near_share, far_share = tl.exp2(peak - higher), tl.exp2(far_peak - higher)
    total = total * near_share[:, None] + far * far_share[:, None]
    mass = mass * near_share + far_mass * far_share
    total *= (1 / mass)[:, None]
    if sink_bias is not None:
        total *= sigmoid((higher + tl.log2(mass)) / LOG2_E + tl.load(sink_bias + query_head))[:, None]
    tl.store(out + (row * H + query_head[:, None]) * D + d[None, :], total, pair[:, None] < GROUP)


def attend_decodes(
    qkv: QKV, rope: Tensor, pages: ExactPages, decodes: Worklist, splits: Worklist, layer: int,
    hot: tuple[HotPages, HotCode] | None, out: Tensor, sink_bias: Tensor | None = None,
) -> None:  # fmt: skip
    if not len(decodes):
        return
    heads, q, arena = pages.heads, qkv[0], pages.arena.view(pages.heads.dtype)
    count = max(len(splits), 1)  # the second kernel counts on the first to wait for the queries
    outs = q.new_empty(count, heads.queries, heads.size, dtype=torch.float32)
    work, scale = (outs, outs.new_empty(count, heads.queries)), heads.scale * LOG2_E.value
    shape, pairs = (heads.queries, heads.kv, heads.size), triton.next_power_of_2(heads.queries // heads.kv)
    limits, basis, mean = score_limits(heads), None, None
    if hot:
        copies, code = hot[0], banded(hot[1])
        basis, mean = code.values.synthesize, code.mean
        _scan_hot[(heads.kv, count)](
            q, rope, copies.arena, copies.table, code.places, code.bands, code.keys.synthesize, *work, splits.data,
            q.stride(0), scale, *shape, copies.arena.stride(0), copies.table.stride(0), *limits, max(pairs, 8),
            num_warps=max(heads.size // 32, 4), **dependent(),
        )  # fmt: skip
    else:
        _scan_exact[(heads.kv, count)](
            q, rope, arena, pages.table, *work, splits.data, q.stride(0), scale, layer,
            *shape, arena.stride(0), pages.table.stride(0), *limits, max(pairs, 16),
            128 // q.itemsize // (1 + (heads.size > 128)),
            num_stages=5, **dependent(),  # the table's load takes two stages of its own
        )  # fmt: skip
    _finish_decode[(heads.kv, len(decodes))](
        *qkv, rope, arena, pages.table, basis, mean, sink_bias, *work, decodes.data, out,
        *(x.stride(0) for x in qkv), scale, layer, *shape, arena.stride(0), pages.table.stride(0), *limits,
        pairs, max(64 // pairs, 2), num_warps=8, **dependent(),
    )  # fmt: skip
