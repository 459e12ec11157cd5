"""Checks of the hot copy's kernels."""

import torch

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import Bench, Case, random_codes
from aquaserve.kernels.check.finding import Finding, relative_error, rounding_limit
from aquaserve.kernels.layout import (
    ExactPages,
    Expand,
    Heads,
    Heat,
    HotBasis,
    HotCode,
    HotPages,
    Partial,
    Records,
    Seal,
    SealedSegment,
)
from aquaserve.kernels.reference import exact, hot

OUTLIER = 300.0  # added to one channel of the keys, as Qwen's biases do
INTEGER_LIMIT = 1e-3  # a kernel may round queries and weights to 16-bit integers, or to fp16
PARTS = 2


def random_hot_code(heads: Heads, layer: int, widths: tuple[int, int], rng: torch.Generator) -> HotCode:
    """With bases that are not orthogonal, and heads that alternate between two blocks."""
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


def check_hot(backend: Backend, case: Case, widths: tuple[int, int] = (8, 4)) -> list[Finding]:
    """`encode_hot` and `attend_hot`, with these widths for keys and values, on each sequence's full pages."""
    heads, layer = case.heads, case.layers - 1
    code = random_hot_code(heads, layer, widths, torch.Generator().manual_seed(0))
    bench = Bench(backend, case, max(int(code.places[:, 1].max()) + code.slab_bytes, case.layers * heads.sink_bytes))
    reference, entries = bench.reference, sum(bench.page_counts)
    bench.fill()
    for entry in range(entries):
        exact.slab(bench.pages, entry, layer, 0)[0][:, 3] += OUTLIER

    def encode(by: Backend) -> tuple[HotPages, list[Heat]]:
        table = torch.tensor([bench.spare.pop() for _ in range(PARTS * entries)], dtype=torch.int32)
        pages, heats = HotPages(heads, bench.arena, table.view(-1, PARTS).to(bench.device)), []
        for entry, (past, new) in zip(bench.entries, case.spans, strict=True):
            sinks = bench.spare.pop()
            heats += [Heat(entry + p, p, entry + p, sinks) for p in range((past + new) // PAGE)]
        by.encode_hot(pages, bench.work(Heat, heats), by.load_hot(code), bench.pages, layer)
        return pages, heats

    (ours, heats), (theirs, their_heats) = encode(backend), encode(reference)
    plain = reference.load_hot(code)
    findings = []
    for half, name in enumerate(("keys", "values")):
        x = torch.stack([exact.read(bench.pages, heat.entry, layer)[half][SINKS:] for heat in heats])
        got, best = (torch.stack([hot.read(p, plain, h.target)[half][SINKS:] for h in heats]) for p in (ours, theirs))
        findings.append(Finding(f"encode_hot: {name}", float((got - x).norm() / (best - x).norm()) - 1, 0.02))
    sinks = [(a.sinks, b.sinks) for a, b in zip(heats, their_heats, strict=True) if a.page == 0]
    findings.append(
        Finding("encode_hot: sinks", sum(float((bench.arena[a] != bench.arena[b]).sum()) for a, b in sinks), 0)
    )
    before = bench.used.clone()
    backend.encode_hot(
        ours, bench.work(Heat, [h._replace(sinks=-1) for h in heats]), backend.load_hot(code), bench.pages, layer
    )
    findings.append(Finding("encode_hot: without sinks", float((bench.used != before).sum()), 0))

    sink_blocks = {heat.entry: heat.sinks for heat in heats if heat.page == 0}
    earlier = [s for s in bench.segments(list(case.spans)) if s.position >= PAGE]
    work = bench.work(
        SealedSegment,
        [SealedSegment(s.row, s.size, s.position // PAGE, s.entry, sink_blocks[s.entry]) for s in earlier],
    )
    q = bench.random(sum(new for _, new in case.spans), heads.queries * heads.size)
    lse = 5 + bench.random(len(q), heads.queries).float()
    group = heads.queries // heads.kv
    lse[:, :group] += q[:, 3 : group * heads.size : heads.size].float() * OUTLIER * heads.scale  # as on the own page
    got_partial, merged = (Partial(q.float() / 8, lse.clone()) for _ in range(2))
    backend.attend_hot(q, ours, work, backend.load_hot(code), got_partial)
    reference.attend_hot(q, ours, work, plain, merged)
    return findings + bench.compare("attend_hot", got_partial, merged, max(rounding_limit(bench.dtype), INTEGER_LIMIT))


def check_expand(backend: Backend, case: Case) -> list[Finding]:
    heads = case.heads
    codes = random_codes(case.layers, heads.width, case.group, torch.Generator().manual_seed(0))
    last = codes[-1].values
    bench = Bench(backend, case, max(last.offset + last.nbytes, case.layers * heads.sink_bytes))
    bench.fill()
    full = [
        (e + p, p)
        for e, (past, new) in zip(bench.entries, case.spans, strict=True)
        for p in range((past + new) // PAGE)
    ]
    seals = [Seal(entry, page, bench.spare.pop(), slot, bench.spare.pop()) for slot, (entry, page) in enumerate(full)]
    records = Records(heads, bench.arena, backend.scratch(len(seals), heads, bench.device), bench.rope)
    for code in map(backend.load, codes):
        backend.encode(records, bench.work(Seal, seals), code, bench.pages, code.layer)
    states = torch.stack([backend.state(records, seal.slot, code.layer) for seal in seals])
    plain = Records(heads, bench.arena, states, bench.rope)

    found = []
    table = torch.arange(len(seals), dtype=torch.int32, device=bench.device).flip(0)[:, None]
    for by, source in ((backend, records), (bench.reference, plain)):
        arena = torch.full((len(seals), heads.kv * heads.slab_bytes), 255, dtype=torch.uint8, device=bench.device)
        work = bench.work(Expand, [Expand(seal.slot, seal.page, seal.slot) for seal in seals])
        by.expand(source, work, by.load(codes[-1]), ExactPages(heads, arena, table))
        found.append(arena.view(heads.dtype))
    return [Finding("expand", relative_error(*found), max(map(rounding_limit, (heads.dtype, records.scratch.dtype))))]
