"""Checks of the cache's kernels. Every byte that one must not read holds NaN, and pages lie in shuffled blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.finding import Finding, relative_error, rounding_limit
from aquaserve.kernels.layout import (
    MAX_WIDTH,
    Code,
    ExactPages,
    Heads,
    LayerCode,
    Partial,
    Rebuild,
    Records,
    Seal,
    SealedSegment,
    Segment,
    Worklist,
)
from aquaserve.kernels.reference import dense, exact
from aquaserve.kernels.reference.backend import ReferenceBackend

DRIFT_LIMIT = 0.05  # how far two decodings of a record may differ, as a share of its quantization error


@dataclass(frozen=True)
class Case:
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


class Bench:
    """An arena of NaN with room for a case's pages, and random activations to put in them."""

    def __init__(self, backend: Backend, case: Case, least_block_bytes: int = 0) -> None:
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

    def compare(self, kernel: str, got: Partial, want: Partial, limit: float) -> list[Finding]:
        return [
            Finding(kernel, relative_error(got.out, want.out), limit),
            Finding(f"{kernel}: log-sum-exp", float((got.lse - want.lse).abs().max()), 4 * limit),
        ]


def check_exact(backend: Backend, case: Case) -> list[Finding]:
    """`rotate_and_store` and `attend_exact`."""
    bench, heads = Bench(backend, case), case.heads
    bench.fill(bench.reference)
    want_bytes = bench.used.clone()
    bench.used.fill_(255)
    bench.fill(backend)
    findings = [Finding("rotate_and_store: bytes", float((bench.used != want_bytes).sum()), 0)]

    whole = bench.segments(list(case.spans))
    own_page = [s._replace(first=s.position // PAGE, entry=s.entry + s.position // PAGE) for s in whole]
    q = bench.random(sum(new for _, new in case.spans), heads.queries * heads.size)
    for name, segments in (("attend_exact", whole), ("attend_exact, own page", own_page)):
        work = bench.work(Segment, segments)
        got, want = backend.partial(q, heads), bench.reference.partial(q, heads)
        backend.attend_exact(q, bench.pages, work, case.layers - 1, got)
        bench.reference.attend_exact(q, bench.pages, work, case.layers - 1, want)
        findings += bench.compare(name, got, want, rounding_limit(bench.dtype))
    return findings + _check_fused(bench, backend)


def _check_fused(bench: Bench, backend: Backend) -> list[Finding]:
    """On a filled bench, since the bytes beside a segment's must stay as they are."""
    heads, spans, layer = bench.case.heads, list(bench.case.spans), bench.case.layers - 1
    positions = torch.cat([torch.arange(past, past + new) for past, new in spans]).to(bench.device, torch.int32)
    q, k, v = (bench.random(len(positions), width) for width in (heads.queries * heads.size, heads.width, heads.width))
    work, before, turned = bench.work(Segment, bench.segments(spans)), bench.used.clone(), q.new_empty(q.shape)
    exact.store(dense.rotate(k, positions, bench.rope), v, bench.pages, work, layer)
    want = bench.used.clone()
    bench.used.copy_(before)
    backend.rotate_and_store((q, k, v), bench.rope, bench.pages, work, layer, turned)
    got, want, before = (x.view(heads.dtype).nan_to_num(-9.0) for x in (bench.used, want, before))
    stored = float((got.float() - want.float()).norm() / want[want != before].float().norm())
    errors = {"queries": relative_error(turned, dense.rotate(q, positions, bench.rope)), "pages": stored}
    return [Finding(f"rotate_and_store: {name}", error, rounding_limit(bench.dtype)) for name, error in errors.items()]


def check_records(backend: Backend, case: Case, codes: list[LayerCode] | None = None) -> list[Finding]:
    """`encode`, `rebuild` and `attend_records`, on the pages that each sequence has filled."""
    heads = case.heads
    codes = codes or random_codes(case.layers, heads.width, case.group, torch.Generator().manual_seed(0))
    last = codes[-1].values
    bench = Bench(backend, case, max(last.offset + last.nbytes, case.layers * heads.sink_bytes))
    reference = bench.reference
    bench.fill()

    def seals() -> list[Seal]:
        found = []
        for entry, (past, new) in zip(bench.entries, case.spans, strict=True):
            sinks = bench.spare.pop()
            found += [Seal(entry + p, p, bench.spare.pop(), entry + p, sinks) for p in range((past + new) // PAGE)]
        return found

    def run(by: Backend, sealed: list[Seal], *, encode: bool) -> tuple[Records, LayerCode, Tensor]:
        scratch = by.scratch(sum(bench.page_counts), heads, bench.device)
        scratch.view(torch.uint8).fill_(255)
        records = Records(heads, bench.arena, scratch, bench.rope)
        work = bench.work(Seal, sealed) if encode else bench.work(Rebuild, [(s.block, s.slot) for s in sealed[::-1]])
        for code in map(by.load, codes):
            if encode:
                by.encode(records, work, code, bench.pages, code.layer)
            else:
                by.rebuild(records, work, code)
        return records, code, torch.stack([by.state(records, s.slot, code.layer)[SINKS:] for s in sealed])

    def truth(seal: Seal) -> Tensor:
        k, v = exact.read(bench.pages, seal.entry, case.layers - 1)
        k = dense.rotate(k, seal.page * PAGE + torch.arange(PAGE, device=k.device), bench.rope, inverse=True)
        return (torch.cat([k, v], 1) - torch.cat([codes[-1].keys.mean, last.mean]).to(k.device))[SINKS:]

    ours, theirs = seals(), seals()
    _, _, best = run(reference, theirs, encode=True)
    _, _, encoded = run(backend, ours, encode=True)
    records, code, rebuilt = run(backend, ours, encode=False)
    want_records, want_code, want = run(reference, ours, encode=False)
    x = torch.stack([truth(seal) for seal in ours])
    loss = float((best - x).norm())
    sinks = [(a.sinks, b.sinks) for a, b in zip(ours, theirs, strict=True) if a.page == 0]
    findings = [
        Finding("encode: loss over the reference's", float((want - x).norm()) / loss - 1, 0.01),
        Finding("encode: drift", float((encoded - want).norm()) / loss, DRIFT_LIMIT),
        Finding("encode: sinks", sum(float((bench.arena[a] != bench.arena[b]).sum()) for a, b in sinks), 0),
        Finding("rebuild: drift", float((rebuilt - want).norm()) / loss, DRIFT_LIMIT),
    ]

    sink_blocks = {seal.entry: seal.sinks for seal in ours if seal.page == 0}
    segments = [
        SealedSegment(s.row, s.size, s.position // PAGE, s.entry, sink_blocks[s.entry])
        for s in bench.segments(list(case.spans))
        if s.position >= PAGE
    ]
    q = bench.random(sum(new for _, new in case.spans), heads.queries * heads.size)
    before = Partial(q.float() / 8, 5 + bench.random(len(q), heads.queries).float())
    got, merged = (Partial(before.out.clone(), before.lse.clone()) for _ in range(2))
    backend.attend_records(q, records, bench.work(SealedSegment, segments), code, got)
    reference.attend_records(q, want_records, bench.work(SealedSegment, segments), want_code, merged)
    limit = max(rounding_limit(bench.dtype), rounding_limit(records.scratch.dtype))
    return findings + bench.compare("attend_records", got, merged, limit)
