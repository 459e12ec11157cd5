"""Checks of the hot copy's kernels."""

from collections.abc import Sequence

import torch

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import CacheCase, CacheFixture, compare_attention
from aquaserve.kernels.check.result import CheckResult, rounding_limit
from aquaserve.kernels.layout import BAND, HOT_REACH, HOT_STEPS, Heads, HotBasis, HotCode, HotPages, PartialAttention
from aquaserve.kernels.reference import exact, hot
from aquaserve.kernels.worklist import HotEncodeItem

OUTLIER = 300.0  # added to one channel of the keys, as Qwen's biases do
ROUNDED_OUTLIER = 10.0  # a long chunk may round its keys to fp16, which an exact cache does at the best
INTEGER_LIMIT = 1e-3  # a kernel may round queries and weights to 16-bit integers, or to fp16
LOPSIDED = 10.0  # steps, added to one component of a token
PARTS = 2
MIXED = (8, 4, 4, 2, 2, 8, 2)  # of an odd count, so that heads differ


def random_hot_code(heads: Heads, layer: int, widths: Sequence[int], rng: torch.Generator) -> HotCode:
    """An unfitted code, whose bands take these widths in turn, and whose heads alternate between two blocks."""
    turns = torch.arange(2 * heads.width // BAND).view(2, heads.kv, -1) % len(widths)
    bases = []
    for own in torch.tensor(widths, dtype=torch.int32)[turns]:
        turn = torch.linalg.qr(torch.randn(heads.kv, heads.size, heads.size, generator=rng)).Q
        balance = 0.7 + torch.rand(heads.kv, heads.size, 1, generator=rng)  # so that the bases are not orthogonal
        # A wider band spans more steps. It would span all of its own only if it also mattered more to the queries.
        steps = (HotBasis(own, turn, turn).steps()[:, None] / HOT_STEPS[4]).sqrt()
        maps = balance * turn / steps, (turn * steps / balance).mT
        bases.append(HotBasis(own, *(m.half().contiguous() for m in maps)))
    places = torch.zeros(heads.kv, 2, dtype=torch.int32)
    code = HotCode(layer, bases[0], bases[1], torch.randn(heads.width, generator=rng) / 4, places)
    head = torch.arange(heads.kv)
    places[:, 0], places[:, 1] = (head + 1) % PARTS, 128 + head // PARTS * max(code.slab_bytes())
    return code


def check_hot(backend: Backend, case: CacheCase, widths: Sequence[int] = MIXED) -> list[CheckResult]:
    """Checks `encode_hot` and `attend_hot`, with bands of these widths in turn, on each sequence's full pages."""
    heads, layer = case.heads, case.layers - 1
    code = random_hot_code(heads, layer, widths, torch.Generator().manual_seed(0))
    hot_bytes = int(code.places[:, 1].max()) + max(code.slab_bytes())
    cache = CacheFixture(backend, case, max(hot_bytes, case.layers * heads.sink_bytes))
    reference, entries = cache.reference, sum(cache.page_counts)
    packed, plain = backend.pack_hot_code(code), reference.pack_hot_code(code)
    outlier = OUTLIER if max(new for _, new in case.spans) < 2 * PAGE else ROUNDED_OUTLIER
    for entry in range(entries):
        exact.slab(cache.pages, entry, layer, 0)[0][:, 3] += outlier

    def encode(by: Backend, code: HotCode) -> tuple[HotPages, list[HotEncodeItem]]:
        table = torch.tensor([cache.spare.pop() for _ in range(PARTS * entries)], dtype=torch.int32)
        pages = HotPages(heads, cache.arena, table.view(-1, PARTS).to(cache.device))
        items = [HotEncodeItem(entry, page, entry, sinks) for entry, page, sinks in cache.full_pages()]
        by.encode_hot(pages, cache.work(items), code, cache.pages, layer)
        return pages, items

    (ours, items), (theirs, their_items) = encode(backend, packed), encode(reference, plain)
    results = []
    for half, name in enumerate(("keys", "values")):
        x = torch.stack([exact.read(cache.pages, item.entry, layer)[half][SINKS:] for item in items])
        got, best = (torch.stack([hot.read(p, plain, i.target)[half][SINKS:] for i in items]) for p in (ours, theirs))
        results.append(CheckResult(f"encode_hot: {name}", float((got - x).norm() / (best - x).norm()) - 1, 0.02))
    results.append(cache.compare_sinks("encode_hot", items, their_items))
    before = cache.used.clone()
    backend.encode_hot(ours, cache.work([item._replace(sinks=-1) for item in items]), packed, cache.pages, layer)
    results.append(CheckResult("encode_hot: without sinks", float((cache.used != before).sum()), 0))

    q, segments, group = cache.queries(), cache.sealed_segments(items), heads.queries // heads.kv
    lse = 5 + cache.random(len(q), heads.queries).float()
    if not heads.softcap:  # as on the own page
        lse[:, :group] += q[:, 3 : group * heads.size : heads.size].float() * outlier * heads.scale
    merged, want = (PartialAttention(q.float() / 8, lse.clone()) for _ in range(2))
    backend.attend_hot(q, ours, segments, packed, merged)
    reference.attend_hot(q, ours, segments, plain, want)
    results += compare_attention("attend_hot", merged, want, max(rounding_limit(cache.dtype), INTEGER_LIMIT))
    return [*results, _check_lopsided_token(backend, cache, ours, items[0], plain, packed)]


def _check_lopsided_token(
    backend: Backend, cache: CacheFixture, pages: HotPages, item: HotEncodeItem, plain: HotCode, packed: HotCode
) -> CheckResult:
    """A token whose size is all in one component of its widest band must not be clipped."""
    halves = list(zip(exact.slab(cache.pages, item.entry, plain.layer, 0), (plain.keys, plain.values), strict=True))
    widest = [int(basis.widths[0].argmax()) * BAND for _, basis in halves]
    for (x, basis), component in zip(halves, widest, strict=True):
        x[SINKS] += (LOPSIDED / basis.steps()[0, component] * basis.synthesize[0, component].float()).to(x.dtype)
    backend.encode_hot(pages, cache.work([item]), packed, cache.pages, plain.layer)
    errors = []
    for (x, basis), component, got in zip(halves, widest, hot.read(pages, plain, item.target), strict=True):
        error = (got[SINKS, : x.shape[1]] - x[SINKS]) @ basis.analyse[0, :, component].float()
        reach = min(HOT_STEPS[width := int(basis.widths[0].max())] * (2**width - 1) / 2 / HOT_REACH, 1)
        errors.append(float(error.abs() * basis.steps()[0, component] / LOPSIDED) - (1 - reach))
    return CheckResult("encode_hot: a lopsided token", max(errors), 0.1)
