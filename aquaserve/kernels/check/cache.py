"""Checks of the cache's kernels. Every byte that one must not read holds NaN, and pages lie in shuffled blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aquaserve.config.paging import HALF_PAGE, PAGE, SINKS, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import MAX_WIDTH, Code, ExactPages, Heads, LayerCode, PartialAttention, Records
from aquaserve.kernels.reference import dense, exact
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.kernels.worklist import (
    EncodeItem,
    ExpandItem,
    HotEncodeItem,
    RebuildItem,
    SealedSegment,
    Segment,
    Worklist,
)

DRIFT_LIMIT = 0.05  # how far two decodings of a record may differ, as a share of its quantization error
# (past, new) tokens of sequences that reach every way of attending: split, and as a long chunk with a distant past
LONG_SPANS = (0, 5), (PAGE - 3, 40), (12 * PAGE + 17, 1), (33 * PAGE, 2 * PAGE + 9)


@dataclass(frozen=True)
class CacheCase:
    """The shapes and sequences on which to check the cache's kernels."""

    heads: Heads
    spans: tuple[tuple[int, int], ...] = ((0, 5), (PAGE - 3, 40), (2 * PAGE + 17, 1))  # (past, new) tokens a sequence
    layers: int = 2
    group: int = 1  # G: 1 for Lloyd-Max grids, 2 for HIGGS
    skipped_bytes: int = 0  # unused arena before the first block, to reach offsets past 2³¹
    learned_sinks: bool = False


def random_rope(pages: int, size: int) -> Tensor:
    angles = 10_000 ** -torch.linspace(0, 1, size // 2)[:, None] * torch.arange(pages * PAGE).view(pages, 1, PAGE)
    return torch.cat([angles.cos(), angles.sin()], 1)


def random_codes(layers: int, width: int, group: int, rng: torch.Generator) -> list[LayerCode]:
    """Codes that really quantize, though nothing fitted them, with every width and a count that is no round number."""
    grids = torch.randn(2 ** (MAX_WIDTH + 1), group, generator=rng)
    if group == 1:
        for w in range(1, MAX_WIDTH + 1):
            grids[2**w : 2 ** (w + 1), 0] = 1.4 * torch.special.ndtri((torch.arange(2**w) + 0.5) / 2**w)
    choices = torch.arange(1, MAX_WIDTH + 1) if group == 1 else torch.tensor([4, 6, 8])
    offset, parts = 0, []
    for i in range(2 * layers):
        inputs = (i % 2 + (i > 1) if i == 6 else min(i, 2)) * width  # layer 3's keys read keys alone
        groups = (width - 2 * (i % 5)) // group
        widths = choices[torch.randint(len(choices), (groups,), generator=rng)].sort(descending=True).values.int()
        basis = torch.linalg.qr(torch.randn(width, width, generator=rng)).Q[:, : groups * group]
        predict = torch.randn(inputs, width, generator=rng) * 0.5 / width**0.5
        mean = torch.randn(width, generator=rng)
        matrices = (m.half().contiguous() for m in (predict, basis, basis.T))
        parts.append(Code(mean, *matrices, widths, grids.half(), offset))  # type: ignore[call-arg]
        offset += parts[-1].nbytes
    return [LayerCode(i, parts[2 * i], parts[2 * i + 1]) for i in range(layers)]


class CacheFixture:
    """An arena that holds a case's exact pages, full of random keys and values, and NaN everywhere else."""

    def __init__(self, backend: Backend, case: CacheCase, least_block_bytes: int = 0) -> None:
        self.case, self.device = case, backend.device
        self.reference = ReferenceBackend(self.device)
        self.rng = torch.Generator().manual_seed(0)
        heads = case.heads
        block_bytes = -(-max(2 * heads.slab_bytes + 256, least_block_bytes) // 256) * 256
        parts = -(-case.layers * heads.kv // (block_bytes // heads.slab_bytes))
        self.page_counts = [pages_for(past + new) for past, new in case.spans]
        self.entries = [sum(self.page_counts[:i]) for i in range(len(case.spans))]
        entries = sum(self.page_counts)
        skipped, blocks = -(-case.skipped_bytes // block_bytes), entries * (parts + 6) + 3
        self.arena = torch.empty(skipped + blocks, block_bytes, dtype=torch.uint8, device=self.device)
        self.used = self.arena[skipped:].fill_(255)
        order = (skipped + torch.randperm(blocks, generator=self.rng)).int()
        self.pages = ExactPages(heads, self.arena, order[: entries * parts].view(entries, parts).to(self.device))
        self.spare = order[entries * parts :].tolist()
        self.rope = random_rope(max(self.page_counts), heads.size).to(self.device)
        self.dtype = backend.activation_dtype(heads.dtype)
        self.fill()

    def random(self, rows: int, width: int) -> Tensor:
        """A column slice, as the decoder's activations are."""
        return torch.randn(rows, width + 64, generator=self.rng).to(self.device, self.dtype)[:, 32:-32]

    def queries(self) -> Tensor:
        return self.random(sum(new for _, new in self.case.spans), self.case.heads.queries * self.case.heads.size)

    def work(self, rows: list) -> Worklist:
        return Worklist(type(rows[0]), len(rows) + 1, self.device).fill(rows)

    def segments(self, spans: Sequence[tuple[int, int]]) -> list[Segment]:
        found, row = [], 0
        for entry, (start, count) in zip(self.entries, spans, strict=True):
            for page in range(start // PAGE, pages_for(start + count)):
                begin, end = max(start, page * PAGE), min(start + count, (page + 1) * PAGE)
                first = self.case.heads.first_seen(begin) // PAGE
                found.append(Segment(row, end - begin, begin, first * PAGE, entry + first))
                row += end - begin
        return found

    def fill(self, backend: Backend | None = None) -> None:
        """Stores every token of every layer. A `backend` gets a RoPE that turns nothing, so that no bit may differ."""
        self.rng.manual_seed(1)
        spans = [(0, past + new) for past, new in self.case.spans]
        work, rows = self.work(self.segments(spans)), sum(count for _, count in spans)
        heads, still = self.case.heads, self.rope[:1, :, :1].expand_as(self.rope).contiguous()  # as at position 0
        for layer in range(self.case.layers):
            k, v = (self.random(rows, heads.width) for _ in "kv")
            if backend:
                q = k.new_zeros(rows, heads.queries * heads.size)
                backend.rotate_and_store((q, k, v), still, self.pages, work, layer, torch.empty_like(q))
            else:
                exact.store(k, v, self.pages, work, layer)

    def full_pages(self) -> list[tuple[int, int, int]]:
        """The entry and index of each full page, and a block for its sequence's sinks that is new at each call."""
        found = []
        for entry, (past, new) in zip(self.entries, self.case.spans, strict=True):
            sinks = self.spare.pop()
            found += [(entry + page, page, sinks) for page in range((past + new) // PAGE)]
        return found

    def sealed_segments(self, items: Sequence[EncodeItem | HotEncodeItem]) -> Worklist:
        """The new tokens' attention to the full pages before their own. Every other leaves half a page out."""
        sinks = {item.entry: item.sinks for item in items}
        later = [s for s in self.segments(self.case.spans) if s.position >= PAGE]
        keys = [s.position // PAGE * PAGE - (len(later) - i) % 2 * HALF_PAGE for i, s in enumerate(later)]
        rows, unwritten = [], self.spare.pop()
        for s, n in zip(later, keys, strict=True):
            start, first = s.entry - s.first // PAGE, self.case.heads.first_seen(s.position)
            if first < n:
                rows.append(
                    SealedSegment(s.row, s.size, n, start, sinks[start] if first < PAGE else unwritten, s.position)
                )
        return Worklist(SealedSegment, len(rows) + 1, self.device).fill(rows)

    def compare_sinks(self, kernel: str, ours: list, theirs: list) -> CheckResult:
        blocks = {(a.sinks, b.sinks) for a, b in zip(ours, theirs, strict=True)}
        return CheckResult(f"{kernel}: sinks", sum(float((self.arena[a] != self.arena[b]).sum()) for a, b in blocks), 0)


def compare_attention(kernel: str, got: PartialAttention, want: PartialAttention, limit: float) -> list[CheckResult]:
    return [
        CheckResult(kernel, relative_error(got.out, want.out), limit),
        CheckResult(f"{kernel}: log-sum-exp", float((got.lse - want.lse).abs().max()), 4 * limit),
    ]


def check_exact(backend: Backend, case: CacheCase) -> list[CheckResult]:
    """Checks `rotate_and_store` and `attend_exact`."""
    cache, heads, layer = CacheFixture(backend, case), case.heads, case.layers - 1
    filled, limit = cache.used.clone(), rounding_limit(cache.dtype)
    cache.used.fill_(255)
    cache.fill(backend)
    results = [CheckResult("rotate_and_store: bytes", float((cache.used != filled).sum()), 0)]

    q, whole = cache.queries(), cache.segments(case.spans)
    cases = {"attend_exact": whole}
    for name, back in (("own half page", 0), ("two half pages", 1)):
        firsts = ((s, max(s.position // HALF_PAGE - back, 0) * HALF_PAGE) for s in whole)
        moved = [s._replace(first=first, entry=s.entry + first // PAGE - s.first // PAGE) for s, first in firsts]
        cases[f"attend_exact, {name}"] = moved
    for name, segments in cases.items():
        got, want = (by.empty_attention(q, heads) for by in (backend, cache.reference))
        backend.attend_exact(q, cache.pages, cache.work(segments), layer, got)
        cache.reference.attend_exact(q, cache.pages, cache.work(segments), layer, want)
        results += compare_attention(name, got, want, limit)

    qkv = cache.queries(), cache.random(len(q), heads.width), cache.random(len(q), heads.width)

    def overwrite(by: Backend) -> tuple[Tensor, Tensor]:
        """Stores into full pages, since the bytes beside a segment's must stay as they are."""
        cache.used.copy_(filled)
        by.rotate_and_store(qkv, cache.rope, cache.pages, cache.work(whole), layer, turned := q.new_empty(q.shape))
        return turned, cache.used.view(heads.dtype).nan_to_num(-9.0).float()

    (turned, stored), (want_turned, want_stored) = overwrite(backend), overwrite(cache.reference)
    written = want_stored[want_stored != filled.view(heads.dtype).nan_to_num(-9.0)]
    results.append(CheckResult("rotate_and_store: queries", relative_error(turned, want_turned), limit))
    results.append(CheckResult("rotate_and_store: pages", float((stored - want_stored).norm() / written.norm()), limit))
    return results


def check_records(backend: Backend, case: CacheCase, codes: list[LayerCode] | None = None) -> list[CheckResult]:
    """Checks `encode`, `rebuild`, `attend_records` and `expand`, on the pages that each sequence has filled."""
    heads = case.heads
    codes = codes or random_codes(case.layers, heads.width, case.group, torch.Generator().manual_seed(0))
    last = codes[-1].values
    cache = CacheFixture(backend, case, max(last.offset + last.nbytes, case.layers * heads.sink_bytes))
    reference, slots = cache.reference, sum(cache.page_counts)

    def run(by: Backend, items: list[EncodeItem], *, encode: bool) -> tuple[Records, LayerCode, Tensor]:
        records = Records(heads, cache.arena, by.scratch(slots, heads, cache.device), cache.rope)
        records.scratch.view(torch.uint8).fill_(255)
        work = cache.work(items if encode else [RebuildItem(item.block, item.slot) for item in items[::-1]])
        for code in map(by.pack_code, codes):
            if encode:
                by.encode(records, work, code, cache.pages, code.layer)
            else:
                by.rebuild(records, work, code)
        return records, code, torch.stack([by.read_state(records, item.slot, code.layer)[SINKS:] for item in items])

    def truth(item: EncodeItem) -> Tensor:
        k, v = exact.read(cache.pages, item.entry, case.layers - 1)
        k = dense.rotate(k, item.page * PAGE + torch.arange(PAGE, device=k.device), cache.rope, inverse=True)
        return (torch.cat([k, v], 1) - torch.cat([codes[-1].keys.mean, last.mean]).to(k.device))[SINKS:]

    ours, theirs = ([EncodeItem(e, p, cache.spare.pop(), e, s) for e, p, s in cache.full_pages()] for _ in range(2))
    _, _, best = run(reference, theirs, encode=True)
    _, _, encoded = run(backend, ours, encode=True)
    records, code, rebuilt = run(backend, ours, encode=False)
    want_records, want_code, want = run(reference, ours, encode=False)
    x = torch.stack([truth(item) for item in ours])
    loss = float((best - x).norm())
    results = [
        CheckResult("encode: loss over the reference's", float((want - x).norm()) / loss - 1, 0.01),
        CheckResult("encode: drift", float((encoded - want).norm()) / loss, DRIFT_LIMIT),
        cache.compare_sinks("encode", ours, theirs),
        CheckResult("rebuild: drift", float((rebuilt - want).norm()) / loss, DRIFT_LIMIT),
    ]

    # From here both read the back end's own state, so that its drift is not counted again.
    want_records.scratch.copy_(torch.stack([backend.read_state(records, slot, code.layer) for slot in range(slots)]))
    q, segments, scratch_limit = cache.queries(), cache.sealed_segments(ours), rounding_limit(records.scratch.dtype)
    lse = 5 + cache.random(len(q), heads.queries).float()
    got, merged = (PartialAttention(q.float() / 8, lse.clone()) for _ in range(2))
    backend.attend_records(q, records, segments, code, got)
    reference.attend_records(q, want_records, segments, want_code, merged)
    results += compare_attention("attend_records", got, merged, max(rounding_limit(cache.dtype), scratch_limit))

    work = cache.work([ExpandItem(item.slot, item.page, i) for i, item in enumerate(ours)])
    table = torch.arange(len(ours), dtype=torch.int32, device=cache.device).flip(0)[:, None]
    arenas = [cache.arena.new_full((len(ours), heads.kv * heads.slab_bytes), 255) for _ in range(2)]
    backend.expand(records, work, code, ExactPages(heads, arenas[0], table))
    reference.expand(want_records, work, want_code, ExactPages(heads, arenas[1], table))
    error = relative_error(*(arena.view(heads.dtype) for arena in arenas))
    return [*results, CheckResult("expand", error, max(rounding_limit(heads.dtype), scratch_limit))]
