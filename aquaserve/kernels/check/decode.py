"""Checks of a decode's fused attention, and of what else only an asynchronous back end is asked for."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from aquaserve.config.paging import HALF_PAGE, PAGE, first_exact, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import CacheCase, CacheFixture
from aquaserve.kernels.check.hot import INTEGER_LIMIT, MIXED, PARTS, random_hot_code
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import HotPages
from aquaserve.kernels.reference import exact
from aquaserve.kernels.worklist import BlockCopy, Decode, HotEncodeItem, Split


def check_decodes(backend: Backend, case: CacheCase, widths: Sequence[int] = MIXED) -> list[CheckResult]:
    """Checks `attend_decodes` at each sequence's last position, and `encode_hot_layers` and `copy_blocks`."""
    heads, layer, rng = case.heads, case.layers - 1, torch.Generator().manual_seed(0)
    codes = [random_hot_code(heads, layer, widths, rng) for layer in range(case.layers)]
    size = int(codes[0].places[:, 1].max()) + max(codes[0].slab_bytes())
    codes = [replace(code, places=code.places + torch.tensor([0, size]).int() * code.layer) for code in codes]
    cache = CacheFixture(backend, case, case.layers * max(size, heads.sink_bytes))
    reference, filled = cache.reference, cache.used.clone()
    table = torch.tensor([cache.spare.pop() for _ in range(PARTS * sum(cache.page_counts))], dtype=torch.int32)
    hot, packed = HotPages(heads, cache.arena, table.view(-1, PARTS).to(cache.device)), backend.pack_hot_codes(codes)
    items = [HotEncodeItem(entry, page, entry, sinks) for entry, page, sinks in cache.full_pages()]
    for code in packed:
        backend.encode_hot(hot, cache.work(items), code, cache.pages, code.layer)
    by_layer = cache.used.clone()
    cache.used.copy_(filled)
    backend.encode_hot_layers(hot, cache.work(items), packed, cache.pages)
    results = [CheckResult("encode_hot_layers", float((cache.used != by_layer).sum()), 0)]

    positions, sinks = [past + new - 1 for past, new in case.spans], {item.entry: item.sinks for item in items}
    for entry, position in zip(cache.entries, positions, strict=True):  # makes each last page a ring
        for head in range(heads.kv if position >= PAGE and position % PAGE < HALF_PAGE else 0):
            own, before = (exact.slab(cache.pages, entry + position // PAGE - i, layer, head) for i in range(2))
            for target, source in zip(own, before, strict=True):
                target[HALF_PAGE:] = source[HALF_PAGE:]
    q, k, v = (cache.random(len(positions), n * heads.size) for n in (heads.queries, heads.kv, heads.kv))
    sink_bias = torch.linspace(-7, 0, heads.queries, device=cache.device) if case.learned_sinks else None
    filled, limit = cache.used.clone(), max(rounding_limit(cache.dtype), INTEGER_LIMIT)

    for name, recent in (("exact pages", 0), ("hot copies", HALF_PAGE)):
        decodes, splits = [], list[Split]()
        for row, (entry, position) in enumerate(zip(cache.entries, positions, strict=True)):
            pages = pages_for(first := first_exact(position, recent))
            begins = range(seen // PAGE, pages, 5) if (seen := heads.first_seen(position)) < first else ()
            shares = [Split(row, position, first, entry, page, min(page + 5, pages)) for page in begins]
            where = entry + position // PAGE, sinks.get(entry, 0), len(splits), len(shares)
            decodes.append(Decode(row, 1, position, first, *where))
            splits += shares
        found = []
        for by, code in ((backend, packed[layer]), (reference, reference.pack_hot_code(codes[layer]))):
            cache.used.copy_(filled)
            work, out = (cache.work(decodes), cache.work(splits)), q.new_empty(q.shape)
            earlier = (hot, code) if recent else None
            by.attend_decodes((q, k, v), cache.rope, cache.pages, *work, layer, earlier, out, sink_bias)
            changed = (cache.used != filled).view(-1, heads.dtype.itemsize).any(1)
            found.append((out, cache.used.view(heads.dtype).flatten().clone(), changed))
        (got, stored, changed), (want, want_stored, want_changed) = found
        worst = float(torch.tensor(list(map(relative_error, got, want))).max())
        results.append(CheckResult(f"attend_decodes: {name}", worst, limit))
        error = relative_error(stored[changed | want_changed], want_stored[changed | want_changed])
        results.append(CheckResult(f"attend_decodes: {name}, stored", error, limit))

    copies = [BlockCopy(int(block), cache.spare.pop()) for block in cache.pages.table[:2, 0]]
    backend.copy_blocks(cache.arena, cache.work(copies))
    differing = sum(float((cache.arena[source] != cache.arena[target]).sum()) for source, target in copies)
    return [*results, CheckResult("copy_blocks", differing, 0)]
