"""Checks of the hot copy's kernels."""

import torch

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import CacheCase, CacheFixture, random_codes
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import ExactPages, Heads, HotBasis, HotCode, HotPages, PartialAttention, Records
from aquaserve.kernels.reference import exact, hot
from aquaserve.kernels.worklist import EncodeItem, ExpandItem, HotEncodeItem, SealedSegment

OUTLIER = 300.0  # added to one channel of the keys, as Qwen's biases do
INTEGER_LIMIT = 1e-3  # a kernel may round queries and weights to 16-bit integers, or to fp16
PARTS = 2


def random_hot_code(heads: Heads, layer: int, widths: tuple[int, int], rng: torch.Generator) -> HotCode:
    """An unfitted code, with bases that are not orthogonal, and heads that alternate between two blocks."""
    bases = []
    for width in widths:
        turn = torch.linalg.qr(torch.randn(heads.kv, heads.size, heads.size, generator=rng)).Q
        balance = 0.7 + torch.rand(heads.kv, heads.size, 1, generator=rng)
        bases.append(HotBasis(width, (balance * turn).half().contiguous(), (turn / balance).mT.half().contiguous()))
    places = torch.zeros(heads.kv, 2, dtype=torch.int32)
    code = HotCode(layer, bases[0], bases[1], torch.randn(heads.width, generator=rng) / 4, places)
    head = torch.arange(heads.kv)
    places[:, 0], places[:, 1] = (head + 1) % PARTS, 128 + head // PARTS * code.slab_bytes
    return code


def check_hot(backend: Backend, case: CacheCase, widths: tuple[int, int] = (8, 4)) -> list[CheckResult]:
    """Checks `encode_hot` and `attend_hot`, at these widths for keys and values, on each sequence's full pages."""
    heads, layer = case.heads, case.layers - 1
    code = random_hot_code(heads, layer, widths, torch.Generator().manual_seed(0))
    cache = CacheFixture(
        backend, case, max(int(code.places[:, 1].max()) + code.slab_bytes, case.layers * heads.sink_bytes)
    )
    reference, entries = cache.reference, sum(cache.page_counts)
    cache.fill()
    for entry in range(entries):
        exact.slab(cache.pages, entry, layer, 0)[0][:, 3] += OUTLIER

    def encode(by: Backend) -> tuple[HotPages, list[HotEncodeItem]]:
        table = torch.tensor([cache.spare.pop() for _ in range(PARTS * entries)], dtype=torch.int32)
        pages, items = HotPages(heads, cache.arena, table.view(-1, PARTS).to(cache.device)), []
        for entry, (past, new) in zip(cache.entries, case.spans, strict=True):
            sinks = cache.spare.pop()
            items += [HotEncodeItem(entry + p, p, entry + p, sinks) for p in range((past + new) // PAGE)]
        by.encode_hot(pages, cache.work(HotEncodeItem, items), by.pack_hot_code(code), cache.pages, layer)
        return pages, items

    (ours, items), (theirs, their_items) = encode(backend), encode(reference)
    plain = reference.pack_hot_code(code)
    results = []
    for half, name in enumerate(("keys", "values")):
        x = torch.stack([exact.read(cache.pages, item.entry, layer)[half][SINKS:] for item in items])
        got, best = (torch.stack([hot.read(p, plain, h.target)[half][SINKS:] for h in items]) for p in (ours, theirs))
        results.append(CheckResult(f"encode_hot: {name}", float((got - x).norm() / (best - x).norm()) - 1, 0.02))
    sinks = [(a.sinks, b.sinks) for a, b in zip(items, their_items, strict=True) if a.page == 0]
    results.append(
        CheckResult("encode_hot: sinks", sum(float((cache.arena[a] != cache.arena[b]).sum()) for a, b in sinks), 0)
    )
    before = cache.used.clone()
    backend.encode_hot(
        ours,
        cache.work(HotEncodeItem, [h._replace(sinks=-1) for h in items]),
        backend.pack_hot_code(code),
        cache.pages,
        layer,
    )
    results.append(CheckResult("encode_hot: without sinks", float((cache.used != before).sum()), 0))

    sink_blocks = {item.entry: item.sinks for item in items if item.page == 0}
    earlier = [s for s in cache.segments(list(case.spans)) if s.position >= PAGE]
    work = cache.work(
        SealedSegment,
        [SealedSegment(s.row, s.size, s.position // PAGE, s.entry, sink_blocks[s.entry]) for s in earlier],
    )
    q = cache.random(sum(new for _, new in case.spans), heads.queries * heads.size)
    lse = 5 + cache.random(len(q), heads.queries).float()
    group = heads.queries // heads.kv
    lse[:, :group] += q[:, 3 : group * heads.size : heads.size].float() * OUTLIER * heads.scale  # as on the own page
    got_partial, merged = (PartialAttention(q.float() / 8, lse.clone()) for _ in range(2))
    backend.attend_hot(q, ours, work, backend.pack_hot_code(code), got_partial)
    reference.attend_hot(q, ours, work, plain, merged)
    return results + cache.compare("attend_hot", got_partial, merged, max(rounding_limit(cache.dtype), INTEGER_LIMIT))


def check_expand(backend: Backend, case: CacheCase) -> list[CheckResult]:
    heads = case.heads
    codes = random_codes(case.layers, heads.width, case.group, torch.Generator().manual_seed(0))
    last = codes[-1].values
    cache = CacheFixture(backend, case, max(last.offset + last.nbytes, case.layers * heads.sink_bytes))
    cache.fill()
    full = [
        (e + p, p)
        for e, (past, new) in zip(cache.entries, case.spans, strict=True)
        for p in range((past + new) // PAGE)
    ]
    seals = [
        EncodeItem(entry, page, cache.spare.pop(), slot, cache.spare.pop()) for slot, (entry, page) in enumerate(full)
    ]
    records = Records(heads, cache.arena, backend.scratch(len(seals), heads, cache.device), cache.rope)
    for code in map(backend.pack_code, codes):
        backend.encode(records, cache.work(EncodeItem, seals), code, cache.pages, code.layer)
    states = torch.stack([backend.read_state(records, seal.slot, code.layer) for seal in seals])
    plain = Records(heads, cache.arena, states, cache.rope)

    found = []
    table = torch.arange(len(seals), dtype=torch.int32, device=cache.device).flip(0)[:, None]
    for by, source in ((backend, records), (cache.reference, plain)):
        arena = torch.full((len(seals), heads.kv * heads.slab_bytes), 255, dtype=torch.uint8, device=cache.device)
        work = cache.work(ExpandItem, [ExpandItem(seal.slot, seal.page, seal.slot) for seal in seals])
        by.expand(source, work, by.pack_code(codes[-1]), ExactPages(heads, arena, table))
        found.append(arena.view(heads.dtype))
    return [
        CheckResult("expand", relative_error(*found), max(map(rounding_limit, (heads.dtype, records.scratch.dtype))))
    ]
