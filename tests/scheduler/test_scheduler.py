"""The roster and the scheduler, driving a pretend cache in which each block remembers what was last written to it."""

import random
from array import array

import pytest

from aquaserve.config.paging import PAGE
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.scheduler.kv_cache_manager import KVCacheManager
from aquaserve.scheduler.scheduler import PAGE_TOKENS, Scheduler
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker.request import Request, SamplingParams

BLOCKS = {"exact": (0, 0, 0), "aqua": (1, 0, 3), "direct": (0, 1, 2), "adaptive": (2, 5, 6)}  # record, hot, tail


def make_geometry(form, spare, longest=16, budget=512):
    """With `spare` blocks more than the longest sequence needs."""
    record, hot, tail = BLOCKS[form]
    blocks = tail + bool(tail) + longest * (record or 1) + spare
    hot_pages = min(longest, (blocks - tail - 1) // (record + hot)) if hot else 0
    scratch, staging = longest * bool(record), max(1, budget // PAGE) * bool(tail)
    return CacheLayout(form, 1, blocks, longest * PAGE, record, hot, tail, hot_pages * PAGE, scratch, staging)


class Simulation:
    def __init__(self, geometry, budget=512, seqs=8, caching=True, rng=None, overlap=False):
        """With `rng` there is a lower tier, which is slow and loses pages at random."""
        self.overlap, self.flight = overlap, None
        self.geometry, self.budget, self.rng = geometry, budget, rng
        self.roster = KVCacheManager(geometry, min(seqs, budget), caching, self.fetch if rng and caching else None)
        self.scheduler = Scheduler(self.roster, budget)
        self.memory, self.tier, self.sequences = {}, {}, []
        self.seconds = self.computed = 0

    def add(self, prompt, output, text=None, salt="", **params):
        tokens = (len(self.sequences) + 100 if text is None else text,) * prompt
        request = Request(len(self.sequences), tokens, SamplingParams(output, cache_salt=salt, **params))
        self.sequences.append(Sequence(request, frozenset()))
        self.roster.add(self.sequences[-1])
        return self.sequences[-1]

    def fetch(self, keys, first_page):
        found = []
        while len(found) < len(keys) and keys[len(found)] in self.tier and self.rng.random() < 0.9:
            found.append(self.tier[keys[len(found)]])
        return lambda: found if self.rng.random() < 0.4 else None

    def write(self, blocks, content):
        self.memory.update(dict.fromkeys(blocks, content))

    def read(self, blocks):
        (content,) = {self.memory[block] for block in blocks}
        return content

    def compute(self, sequence, span):
        tokens = sequence.tokens
        if span.end > len(tokens):
            assert span.end == len(tokens) + 1 < len(sequence.prompt) + sequence.params.max_tokens
            assert any(chunk.sequence is sequence and chunk.completes for chunk in self.flight.chunks)
            tokens = [*tokens, tokens[-1]]

        def content(form, end):
            return form, sequence.params.cache_salt, hash(tuple(tokens[:end]))

        def blocks(table, page, width):
            return array("i", table)[page * width : (page + 1) * width]

        geometry = self.geometry
        forms = [("kept", span.kept, geometry.kept_blocks)]
        forms += [("hot", span.hot, geometry.copy_blocks)] if span.hot and geometry.copy_blocks else []
        for form, table, width in forms:
            for page in range(span.start // PAGE):
                assert self.read(blocks(table, page, width)) == content(form, (page + 1) * PAGE)
            for page in range(span.start // PAGE, span.end // PAGE):
                self.write(blocks(table, page, width), content(form, (page + 1) * PAGE))
        if geometry.seals:
            if span.start >= PAGE:
                assert self.read(span.sinks) == content("kept", PAGE)
            elif span.end >= PAGE:
                self.write(span.sinks, content("kept", PAGE))
            if span.start % PAGE:
                assert self.read(span.tail) == content("tail", span.start)
                assert (span.end - 1) // PAGE == span.start // PAGE
            self.write(span.tail, content("tail", span.end))

    def step(self):
        geometry, plan = self.geometry, self.scheduler.schedule()
        assert plan.sequences() or self.flight or any(sequence.fetch for sequence in self.roster.running.values())
        for page, record in (item for arrival in plan.arrivals for item in arrival.records):
            self.write(page.blocks + page.sinks, record)
        for page in plan.rebuilds:
            self.write(page.copy, ("hot", *self.read(page.blocks)[1:]))
        spans = [chunk.span for chunk in plan.chunks]
        tokens = sum(span.end - span.start for span in spans)
        assert tokens <= self.budget
        assert sum(geometry.slots_for(span.start, span.end, bool(span.hot)) for span in spans) <= geometry.scratch_pages
        for sequence, span, _ in plan.chunks:
            self.compute(sequence, span)
        seconds = 20 if plan.slow else 1
        self.seconds, self.computed = self.seconds + seconds, self.computed + tokens
        self.scheduler.commit(plan)
        self.scheduler.charge(plan, seconds)
        before, self.flight = self.flight, plan if self.overlap and plan.chunks and not plan.slow else None
        for landed in filter(None, (before, None if self.flight else plan)):
            self.tier |= {key: self.read(page.blocks) for key, page in self.scheduler.publish(landed)}
            for sequence, _, completes in landed.chunks:
                if completes and self.roster.holds(sequence) and sequence.append(sequence.tokens[-1]):
                    self.roster.remove(sequence.id)
        return plan

    def held(self):
        leases = [s.lease for s in (*self.roster.running.values(), *self.roster.waiting.values())]
        pages, hot = {p for lease in leases for p in lease.pages}, {p for x in leases for p in x.pages[: x.copies]}
        return [
            b
            for part in (*(p.blocks + p.sinks for p in pages), *(p.copy for p in hot), *(x.tail for x in leases))
            for b in part
        ]

    @property
    def busy(self):
        return self.roster.running or self.roster.waiting

    def drain(self):
        for _ in range(10_000):
            if not self.busy:
                return
            self.step()
        pytest.fail("a request never ended")


@pytest.mark.parametrize("form", [*BLOCKS, "adaptive", "adaptive"])
@pytest.mark.parametrize("seed", range(12))
def test_under_random_traffic_every_request_ends_reads_its_own_pages_and_leaks_nothing(form, seed, request):
    rng = random.Random(request.node.name)
    budget, longest = rng.choice([7, 100, 128, 300, 1000]), rng.randint(1, 6)
    geometry = make_geometry(form, rng.randint(0, 70 if form == "adaptive" else 14), longest, budget)
    tier = rng if geometry.record_blocks and seed % 2 else None
    run = Simulation(geometry, budget, rng.randint(1, 9), caching=seed % 4 != 2, rng=tier, overlap=seed % 3 > 0)
    for _ in range(20_000):
        if len(run.sequences) < 16 and (not run.busy or rng.random() < 0.1):
            total = rng.randint(2, geometry.max_length)
            prompt = rng.randint(max(1, total - 200), total - 1)
            run.add(prompt, total - prompt, text=rng.randrange(3), salt=rng.choice(["", "", "x"]))
        if not run.busy:
            break
        run.step()
        held = run.held()
        assert len(set(held)) == len(held) == geometry.blocks - run.roster.pool.available
        assert all(0 <= block < geometry.blocks for block in held)
        if rng.random() < 0.01:
            run.roster.remove(rng.choice(run.sequences).id)
    assert not run.busy and len(run.sequences) == 16
    assert run.roster.pool.available == geometry.blocks


@pytest.mark.parametrize("form", BLOCKS)
def test_a_long_prompt_never_makes_a_running_stream_miss_a_step(form):
    run = Simulation(make_geometry(form, 200), budget=256)
    stream = run.add(5, 99)
    run.step()
    long = run.add(2000, 1)
    steps = 1
    while not long.generated:
        steps += bool(run.step())
    assert stream.generated == steps > 8


def test_sequences_take_turns_when_scratch_holds_only_one():
    run = Simulation(make_geometry("aqua", 99, longest=4))
    sequences = [run.add(3 * PAGE + 1, 50) for _ in range(3)]
    for _ in range(30):
        run.step()
    assert all(8 <= sequence.generated <= 11 for sequence in sequences)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("form", BLOCKS)
def test_choices_that_arrive_together_compute_their_prompt_once(form, overlap):
    run = Simulation(make_geometry(form, 200), overlap=overlap)
    choices = [run.add(10 * PAGE + 3, 2, text=7) for _ in range(4)]
    run.drain()
    assert [choice.cached for choice in choices] == [0, 10 * PAGE, 10 * PAGE, 10 * PAGE]
    assert run.computed == 10 * PAGE + 4 * 4


@pytest.mark.parametrize("form", BLOCKS)
def test_a_stream_that_is_planned_ahead_has_a_token_in_every_step_and_none_past_its_last(form):
    run = Simulation(make_geometry(form, 200), overlap=True)
    run.add(PAGE - 2, PAGE + 9)
    sizes = []
    while run.busy:
        sizes.append(sum(chunk.span.end - chunk.span.start for chunk in run.step().chunks))
    assert sizes == [PAGE - 2, *[1] * (PAGE + 8), 0]


def test_a_hit_needs_the_same_salt_and_leaves_the_last_token_and_any_to_be_scored():
    run, cached = Simulation(make_geometry("exact", 99)), []
    for params in ({}, {}, {"salt": "other"}, {"prompt_logprobs": 0}):
        sequence = run.add(3 * PAGE, 1, text=7, **params)
        run.drain()
        cached.append(sequence.cached)
    assert cached == [0, 2 * PAGE, 0, 0]


def test_idle_hot_copies_are_dropped_before_any_record():
    run = Simulation(make_geometry("adaptive", 44))  # room for 4 conversations' records, and one of them hot
    for turn in range(2):
        for text in range(4):
            sequence = run.add(4 * PAGE + 9, 2, text=text)
            run.drain()
            assert sequence.cached == turn * 4 * PAGE
    assert run.scheduler.rebuilds > 0


def test_a_preempted_request_keeps_its_records_and_recomputes_one_page_at_most():
    run = Simulation(make_geometry("adaptive", 120), caching=False)
    for _ in range(4):
        run.add(2 * PAGE, 6 * PAGE)
    run.drain()
    assert 0 < run.roster.preemptions <= 4
    assert run.computed <= 4 * 8 * PAGE + run.roster.preemptions * PAGE


def test_streams_keep_half_their_pace_beside_a_context_too_long_to_be_hot():
    geometry = make_geometry("adaptive", 40)
    run = Simulation(geometry)
    long, stream = run.add(geometry.hot_length + 1, 300), run.add(5, 200)
    while stream.generated < 200:
        run.step()
    assert not long.hot and long.generated > 0
    assert run.seconds <= 2 * 200 + 20


def test_a_request_waiting_for_a_lower_tier_holds_up_no_other():
    run = Simulation(make_geometry("aqua", 99))
    run.roster.fetcher = lambda keys, first_page: lambda: None
    stuck, twin, other = run.add(3 * PAGE, 1, text=7), run.add(3 * PAGE, 1, text=7), run.add(9, 5)
    for _ in range(5):
        run.step()
    assert (stuck.computed, twin.computed, other.generated) == (0, 0, 5)


@pytest.mark.parametrize("form", ["aqua", "adaptive"])
def test_a_burst_of_prompts_is_served_in_order_also_with_a_lower_tier(form):
    run = Simulation(make_geometry(form, 2000), seqs=16)
    run.roster.fetcher = lambda keys, first_page: list
    burst, first_tokens = [run.add(2000, 1) for _ in range(16)], []
    for step in range(100):
        first_tokens += [step] * (sum(sequence.generated for sequence in burst) - len(first_tokens))
        assert len(run.roster.running) <= 2
        if run.busy:
            run.step()
    assert len(first_tokens) == 16 and first_tokens[0] <= 6


def test_tails_that_fill_together_are_sealed_over_several_steps():
    run = Simulation(make_geometry("adaptive", 3000), budget=256, seqs=100)
    for _ in range(100):
        run.add(1, PAGE + 9)
    sealed = []
    while run.busy:
        sealed.append(sum(chunk.span.end == PAGE for chunk in run.step().chunks))
    assert sum(sealed) == 100 and max(sealed) * PAGE_TOKENS <= 256
