"""Checks of the cache's kernels. Every byte that one must not read holds NaN, and pages lie in shuffled blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import MAX_WIDTH, Code, ExactPages, Heads, LayerCode, PartialAttention, Records
from aquaserve.kernels.reference import dense, exact
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.kernels.worklist import EncodeItem, RebuildItem, SealedSegment, Segment, Worklist

DRIFT_LIMIT = 0.05  # how far two decodings of a record may differ, as a share of its quantization error


@dataclass(frozen=True)
class CacheCase:
    """The shapes and sequences on which to check the cache's kernels."""

    heads: Heads
    spans: tuple[tuple[int, int], ...] = ((0, 5), (PAGE - 3, 40), (2 * PAGE + 17, 1))  # (past, new) tokens a sequence
    layers: int = 2
    group: int = 1  # G: 1 for Lloyd-Max grids, 2 for HIGGS
    skipped_bytes: int = 0  # unused arena before the first block, to reach offsets past 2³¹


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
        inputs = (i % 2 + (i > 1)) * width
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
    """An arena of NaN with room for a case's pages, and random activations to put in them."""

    def __init__(self, backend: Backend, case: CacheCase, least_block_bytes: int = 0) -> None:
        self.backend, self.case, self.device = backend, case, backend.device
        self.reference = ReferenceBackend(self.device)
        self.rng = torch.Generator().manual_seed(0)
        heads = case.heads
        block_bytes = -(-max(2 * heads.slab_bytes + 256, least_block_bytes) // 256) * 256
        parts = -(-case.layers * heads.kv // (block_bytes // heads.slab_bytes))
        self.page_counts = [pages_for(past + new) for past, new in case.spans]
        self.entries = [sum(self.page_counts[:i]) for i in range(len(case.spans))]
        entries = sum(self.page_counts)
        skipped, blocks = -(-case.skipped_bytes // block_bytes), entries * (parts + 6)
        self.arena = torch.empty(skipped + blocks, block_bytes, dtype=torch.uint8, device=self.device)
        self.used = self.arena[skipped:].fill_(255)
        order = (skipped + torch.randperm(blocks, generator=self.rng)).int()
        self.pages = ExactPages(heads, self.arena, order[: entries * parts].view(entries, parts).to(self.device))
        self.spare = order[entries * parts :].tolist()
        self.rope = random_rope(max(self.page_counts), heads.size).to(self.device)
        self.dtype = backend.activation_dtype(heads.dtype)

    def random(self, rows: int, width: int) -> Tensor:
        """A column slice, as the decoder's activations are."""
        return torch.randn(rows, width + 64, generator=self.rng).to(self.device, self.dtype)[:, 32:-32]

    def work(self, kind: type[tuple[int, ...]], rows: list) -> Worklist:
        return Worklist(kind, len(rows) + 1, self.device).fill(rows)

    def segments(self, spans: list[tuple[int, int]]) -> list[Segment]:
        found, row = [], 0
        for entry, (start, count) in zip(self.entries, spans, strict=True):
            for page in range(start // PAGE, pages_for(start + count)):
                begin, end = max(start, page * PAGE), min(start + count, (page + 1) * PAGE)
                found.append(Segment(row, end - begin, begin, 0, entry))
                row += end - begin
        return found

    def fill(self, backend: Backend | None = None) -> None:
        """Stores every token of every layer. A `backend` gets a RoPE that turns nothing, so that no bit may differ."""
        self.rng.manual_seed(1)
        spans = [(0, past + new) for past, new in self.case.spans]
        work, rows = self.work(Segment, self.segments(spans)), sum(count for _, count in spans)
        heads, still = self.case.heads, self.rope[:1, :, :1].expand_as(self.rope).contiguous()  # as at position 0
        for layer in range(self.case.layers):
            k, v = (self.random(rows, heads.width) for _ in "kv")
            if backend:
                q = k.new_zeros(rows, heads.queries * heads.size)
                backend.rotate_and_store((q, k, v), still, self.pages, work, layer, torch.empty_like(q))
            else:
                exact.store(k, v, self.pages, work, layer)

    def compare(self, kernel: str, got: PartialAttention, want: PartialAttention, limit: float) -> list[CheckResult]:
        return [
            CheckResult(kernel, relative_error(got.out, want.out), limit),
            CheckResult(f"{kernel}: log-sum-exp", float((got.lse - want.lse).abs().max()), 4 * limit),
        ]


def check_exact(backend: Backend, case: CacheCase) -> list[CheckResult]:
    """Checks `rotate_and_store` and `attend_exact`."""
    cache, heads = CacheFixture(backend, case), case.heads
    cache.fill(cache.reference)
    want_bytes = cache.used.clone()
    cache.used.fill_(255)
    cache.fill(backend)
    results = [CheckResult("rotate_and_store: bytes", float((cache.used != want_bytes).sum()), 0)]

    whole = cache.segments(list(case.spans))
    own_page = [s._replace(first=s.position // PAGE, entry=s.entry + s.position // PAGE) for s in whole]
    q = cache.random(sum(new for _, new in case.spans), heads.queries * heads.size)
    for name, segments in (("attend_exact", whole), ("attend_exact, own page", own_page)):
        work = cache.work(Segment, segments)
        got, want = backend.empty_attention(q, heads), cache.reference.empty_attention(q, heads)
        backend.attend_exact(q, cache.pages, work, case.layers - 1, got)
        cache.reference.attend_exact(q, cache.pages, work, case.layers - 1, want)
        results += cache.compare(name, got, want, rounding_limit(cache.dtype))
    return results + _check_fused(cache, backend)


def _check_fused(cache: CacheFixture, backend: Backend) -> list[CheckResult]:
    """On a filled cache, since the bytes beside a segment's must stay as they are."""
    heads, spans, layer = cache.case.heads, list(cache.case.spans), cache.case.layers - 1
    positions = torch.cat([torch.arange(past, past + new) for past, new in spans]).to(cache.device, torch.int32)
    q, k, v = (cache.random(len(positions), width) for width in (heads.queries * heads.size, heads.width, heads.width))
    work, before, turned = cache.work(Segment, cache.segments(spans)), cache.used.clone(), q.new_empty(q.shape)
    exact.store(dense.rotate(k, positions, cache.rope), v, cache.pages, work, layer)
    want = cache.used.clone()
    cache.used.copy_(before)
    backend.rotate_and_store((q, k, v), cache.rope, cache.pages, work, layer, turned)
    got, want, before = (x.view(heads.dtype).nan_to_num(-9.0) for x in (cache.used, want, before))
    stored = float((got.float() - want.float()).norm() / want[want != before].float().norm())
    errors = {"queries": relative_error(turned, dense.rotate(q, positions, cache.rope)), "pages": stored}
    return [
        CheckResult(f"rotate_and_store: {name}", error, rounding_limit(cache.dtype)) for name, error in errors.items()
    ]


def check_records(backend: Backend, case: CacheCase, codes: list[LayerCode] | None = None) -> list[CheckResult]:
    """Checks `encode`, `rebuild` and `attend_records`, on the pages that each sequence has filled."""
    heads = case.heads
    codes = codes or random_codes(case.layers, heads.width, case.group, torch.Generator().manual_seed(0))
    last = codes[-1].values
    cache = CacheFixture(backend, case, max(last.offset + last.nbytes, case.layers * heads.sink_bytes))
    reference = cache.reference
    cache.fill()

    def seals() -> list[EncodeItem]:
        found = []
        for entry, (past, new) in zip(cache.entries, case.spans, strict=True):
            sinks = cache.spare.pop()
            found += [
                EncodeItem(entry + p, p, cache.spare.pop(), entry + p, sinks) for p in range((past + new) // PAGE)
            ]
        return found

    def run(by: Backend, sealed: list[EncodeItem], *, encode: bool) -> tuple[Records, LayerCode, Tensor]:
        scratch = by.scratch(sum(cache.page_counts), heads, cache.device)
        scratch.view(torch.uint8).fill_(255)
        records = Records(heads, cache.arena, scratch, cache.rope)
        work = (
            cache.work(EncodeItem, sealed)
            if encode
            else cache.work(RebuildItem, [(s.block, s.slot) for s in sealed[::-1]])
        )
        for code in map(by.pack_code, codes):
            if encode:
                by.encode(records, work, code, cache.pages, code.layer)
            else:
                by.rebuild(records, work, code)
        return records, code, torch.stack([by.read_state(records, s.slot, code.layer)[SINKS:] for s in sealed])

    def truth(seal: EncodeItem) -> Tensor:
        k, v = exact.read(cache.pages, seal.entry, case.layers - 1)
        k = dense.rotate(k, seal.page * PAGE + torch.arange(PAGE, device=k.device), cache.rope, inverse=True)
        return (torch.cat([k, v], 1) - torch.cat([codes[-1].keys.mean, last.mean]).to(k.device))[SINKS:]

    ours, theirs = seals(), seals()
    _, _, best = run(reference, theirs, encode=True)
    _, _, encoded = run(backend, ours, encode=True)
    records, code, rebuilt = run(backend, ours, encode=False)
    want_records, want_code, want = run(reference, ours, encode=False)
    x = torch.stack([truth(seal) for seal in ours])
    loss = float((best - x).norm())
    sinks = [(a.sinks, b.sinks) for a, b in zip(ours, theirs, strict=True) if a.page == 0]
    results = [
        CheckResult("encode: loss over the reference's", float((want - x).norm()) / loss - 1, 0.01),
        CheckResult("encode: drift", float((encoded - want).norm()) / loss, DRIFT_LIMIT),
        CheckResult("encode: sinks", sum(float((cache.arena[a] != cache.arena[b]).sum()) for a, b in sinks), 0),
        CheckResult("rebuild: drift", float((rebuilt - want).norm()) / loss, DRIFT_LIMIT),
    ]

    sink_blocks = {seal.entry: seal.sinks for seal in ours if seal.page == 0}
    segments = [
        SealedSegment(s.row, s.size, s.position // PAGE, s.entry, sink_blocks[s.entry])
        for s in cache.segments(list(case.spans))
        if s.position >= PAGE
    ]
    q = cache.random(sum(new for _, new in case.spans), heads.queries * heads.size)
    before = PartialAttention(q.float() / 8, 5 + cache.random(len(q), heads.queries).float())
    got, merged = (PartialAttention(before.out.clone(), before.lse.clone()) for _ in range(2))
    backend.attend_records(q, records, cache.work(SealedSegment, segments), code, got)
    reference.attend_records(q, want_records, cache.work(SealedSegment, segments), want_code, merged)
    limit = max(rounding_limit(cache.dtype), rounding_limit(records.scratch.dtype))
    return results + cache.compare("attend_records", got, merged, limit)
