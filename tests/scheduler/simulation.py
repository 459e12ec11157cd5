"""The scheduler, driving a pretend worker whose blocks remember what was last written to them.

That worker knows only what the plans tell it, and gets each of them as a pickle.
"""

import pickle
from array import array

import pytest

from aquaserve.config.paging import HALF_PAGE, PAGE, first_exact
from aquaserve.kv_cache.layout import CacheLayout, PageBlocks
from aquaserve.scheduler.kv_cache_manager import KVCacheManager
from aquaserve.scheduler.scheduler import Scheduler
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker.plan import StepResults
from aquaserve.worker.request import Request, SamplingParams

BLOCKS = {
    "exact": PageBlocks(exact=1),
    "aqua": PageBlocks(record=1, tail=3, sinks=1),
    "direct": PageBlocks(hot=1, tail=2, sinks=1),
    "adaptive": PageBlocks(record=2, hot=5, tail=6, sinks=1),
}


def make_layout(mode, spare, longest=16, budget=512, groups=1):
    """With `spare` blocks more than the longest sequence needs. The nth group's pages are n times the first's."""
    sizes = tuple(
        PageBlocks(*(n * count for count in BLOCKS[mode][:4]), BLOCKS[mode].sinks) for n in range(1, groups + 1)
    )
    page = CacheLayout(mode, 1, 0, 0, sizes).page
    blocks = page.fixed + longest * page.kept + spare
    hot_pages = min(longest, (blocks - page.fixed) // page.running) if page.hot else 0
    scratch, staging = longest * bool(page.record), max(1, budget // PAGE) * bool(page.tail)
    return CacheLayout(
        mode, 1, blocks, longest * PAGE, sizes, hot_pages * PAGE, scratch, staging, recent=HALF_PAGE * bool(page.tail)
    )


class Simulation:
    def __init__(self, layout, budget=512, seqs=8, caching=True, rng=None, overlap=False, tier=None, host=False):
        """With `rng` there is a lower tier, which is slow and loses pages at random. A `tier` is "stuck" or "empty"."""
        self.overlap, self.pending, self.tier_kind = overlap, None, tier
        self.layout, self.budget, self.rng = layout, budget, rng
        self.cache = KVCacheManager(layout, caching, tiers := bool(caching and (rng or tier)), tiers and host)
        self.scheduler = Scheduler(self.cache, budget, min(seqs, budget))
        self.memory, self.tier, self.fetches, self.requests, self.sequences = {}, {}, {}, {}, []
        self.seconds = self.computed = 0
        self.postpones, self.late = lambda: False, {}  # whether a draw waits for its mask; those that did, by step

    def add(self, prompt, output, text=None, salt="", group=None, **params):
        tokens = (len(self.sequences) + 100 if text is None else text,) * prompt
        request = Request(len(self.sequences), tokens, SamplingParams(output, cache_salt=salt, **params), group)
        self.sequences.append(Sequence(request, frozenset()))
        self.scheduler.add(self.sequences[-1])
        return self.sequences[-1]

    def fetch(self, keys):
        found = []
        while self.rng and len(found) < len(keys) and keys[len(found)] in self.tier and self.rng.random() < 0.9:
            found.append(self.tier[keys[len(found)]])
        while self.layout.state and found:
            if state := self.tier.get((keys[len(found) - 1], "state")):
                return [*found, state]
            found.pop()
        return found

    def write(self, blocks, content):
        self.memory.update(dict.fromkeys(blocks, content))

    def read(self, blocks):
        (content,) = {self.memory[block] for block in blocks}
        return content

    def compute(self, request, span, group):
        """A request's output repeats its prompt's one token."""
        sizes, table = self.layout.groups[group], span.tables[group]

        def content(form, end):
            return form, group, request.params.cache_salt, request.prompt[0], end

        def blocks(table, page, width):
            return array("i", table)[page * width : (page + 1) * width]

        forms = [("kept", table.kept, sizes.kept)]
        forms += [("hot", table.hot, sizes.copy)] if table.hot and sizes.copy else []
        window = self.layout.windows and self.layout.windows[group]
        seen = max(span.start - window + 1, 0) // PAGE if window else 0
        for form, listed, width in forms:
            for page in range(seen, span.filled.start if form == "hot" or len(forms) == 1 else 0):
                assert self.read(blocks(listed, page, width)) == content(form, (page + 1) * PAGE)
            for page in span.filled:
                self.write(blocks(listed, page, width), content(form, (page + 1) * PAGE))
        if self.layout.seals:
            if span.filled.start and not seen:
                assert self.read([table.sinks]) == content("kept", PAGE)
            elif 0 in span.filled:
                self.write([table.sinks], content("kept", PAGE))
            if span.start > span.exact_from:
                assert self.read(array("i", table.tail)) == content("tail", span.start)
            if span.start % PAGE:
                assert span.end <= (span.filled.start + 1) * PAGE
            self.write(array("i", table.tail), content("tail", span.end))

    def recur(self, request, span):
        own, source, snapshot = (array("i", blocks) for blocks in span.state[:3])
        text = "state", request.params.cache_salt, request.prompt[0]
        assert not span.start or self.read(source or own) == (*text, span.start)
        assert not snapshot or span.start < span.state.snapshot_at <= span.end
        self.write(snapshot, (*text, span.state.snapshot_at))
        self.write(own, (*text, span.end))

    def move_pages(self, operations, fetched):
        for key, pages in operations.saves:
            name = (key, "state") if pages[0].group == len(self.layout.groups) else key
            self.tier[name] = [self.read(page.blocks) for page in pages]
        for moves in operations.moves:
            self.memory |= {target: self.memory.get(source) for source, target in moves.items()}
        self.fetches |= {id: self.fetch(keys) for id, keys, _ in operations.fetches}
        for id, places in operations.installs:
            for pages, records in zip(places, fetched[id], strict=True):
                for page, record in zip(pages, records, strict=True):
                    self.write(page.blocks + page.sinks, record)
        for page in operations.rebuilds:
            self.write(page.copy, ("hot", *self.read(page.blocks)[1:]))

    def step(self):
        done = [id for id in self.fetches if self.tier_kind == "empty" or (self.rng and self.rng.random() < 0.4)]
        fetched, layout = {id: self.fetches.pop(id) for id in done}, self.layout
        counts = {id: max(len(found) - bool(layout.state), 0) for id, found in fetched.items()}
        plan = pickle.loads(pickle.dumps(self.scheduler.schedule(counts)))
        assert plan.chunks or plan.redraws or any(vars(plan.cache_operations).values()) or self.pending or self.fetches
        for id in plan.ended_ids:
            self.requests.pop(id, None)
        self.requests |= {request.id: request for request in plan.new_requests}
        self.move_pages(plan.cache_operations, fetched)
        if plan.slow:
            self.write(range(layout.blocks - layout.shared_blocks, layout.blocks), "scratch")
        spans = [chunk.span for chunk in plan.chunks]
        tokens = sum(span.end - span.start for span in spans)
        assert tokens <= self.budget
        assert sum(layout.slots_for(s, bool(s.tables[0].hot)) for s in spans) <= layout.scratch_pages
        for id, span, completes in plan.chunks:
            if layout.state:
                self.recur(self.requests[id], span)
            elif completes and layout.seals:
                assert span.exact_from <= first_exact(span.end - 1, layout.recent)
            if span.end > len((sequence := self.sequences[id]).tokens):
                assert span.end == len(sequence.tokens) + 1 < len(sequence.prompt) + sequence.params.max_tokens
                drawing = [chunk.request_id for chunk in self.pending.chunks if chunk.completes]
                assert id in (*drawing, *self.pending.redraws)
            for group in range(len(layout.groups)):
                self.compute(self.requests[id], span, group)
        seconds = 20 if plan.slow else 1
        self.seconds, self.computed = self.seconds + seconds, self.computed + tokens
        self.scheduler.mark_launched(plan)
        self.scheduler.charge(plan, seconds)
        previous, self.pending = (
            self.pending,
            plan if self.overlap and (plan.chunks or plan.redraws) and not plan.slow else None,
        )
        if previous:
            self.finish(previous)
        self.late[plan.step] = {index for index in self.due(plan) if self.postpones()}
        self.scheduler.postpone(plan, self.late[plan.step])
        if not self.pending:
            self.finish(plan)
        return plan

    def due(self, plan):
        ids = [id if completes else None for id, _, completes in plan.chunks] + list(plan.redraws)
        return {index: self.sequences[id].prompt[0] for index, id in enumerate(ids) if id is not None}

    def finish(self, plan):
        late = self.late.pop(plan.step)
        drawn = {index: token for index, token in self.due(plan).items() if index not in late}
        self.scheduler.update(plan, StepResults(drawn, postponed=late))

    def held(self):
        sequences = *self.scheduler.running.values(), *self.scheduler.waiting.values()
        all_held = [h for s in sequences for h in (*s.held, s.state)]
        pages, hot = {p for h in all_held for p in h.pages}, {p for h in all_held for p in h.pages[: h.copies]}
        needed = {p for p in pages if not (p.on_host and p.copy_ready)} | {
            p for h in all_held for p in h.pages[h.copies :]
        }
        parts = (
            *(p.blocks for p in needed),
            *(p.sinks for p in pages),
            *(p.copy for p in hot),
            *(h.tail for h in all_held),
        )
        return [block for part in parts for block in part]

    @property
    def busy(self):
        return self.scheduler.has_work

    def drain(self):
        for _ in range(10_000):
            if not self.busy:
                return
            self.step()
        pytest.fail("a request never ended")
