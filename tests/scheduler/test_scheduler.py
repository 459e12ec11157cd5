"""The scheduler and its cache's policy, on a pretend worker."""

import random
from dataclasses import replace

import pytest

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.scheduler.kv_cache_manager import PAGE_TOKENS
from tests.scheduler.simulation import BLOCKS, Simulation, make_layout


@pytest.mark.parametrize("form", [*BLOCKS, "adaptive", "adaptive", *["adaptive with a host"] * 3])
@pytest.mark.parametrize("seed", range(20))
def test_under_random_traffic_every_request_ends_reads_its_own_pages_and_leaks_nothing(form, seed, request):
    rng, (form, _, host) = random.Random(request.node.name), form.partition(" ")
    budget, longest = rng.choice([7, 100, 128, 300, 1000]), rng.randint(1, 6)
    layout = make_layout(form, rng.randint(0, 70 if form == "adaptive" else 14), longest, budget, 1 + (seed >= 12))
    tier = rng if layout.page.record and (seed % 2 or host) else None
    if form == "adaptive" and seed % 5:
        layout = replace(
            layout, shared_blocks=rng.randint(0, layout.blocks - layout.page.fixed - longest * layout.page.kept)
        )
    run = Simulation(
        layout, budget, rng.randint(1, 9), caching=seed % 4 != 2, rng=tier, overlap=seed % 3 > 0, host=bool(host)
    )
    traffic(run, rng)


def with_window(layout, window, budget, spare, full):
    """The last group has a window, and so do all unless the first is `full`."""
    windows = tuple(0 if full and group == 0 else window for group in range(len(layout.groups)))
    layout = replace(layout, windows=windows, lookahead=2 * pages_for(budget))
    pages = layout.max_length // PAGE
    blocks = layout.page.fixed + layout.blocks_for(pages, "kept") + spare
    hot = layout.longest_within(pages, blocks - layout.page.fixed, "running") if layout.page.hot else 0
    return replace(layout, blocks=blocks, hot_length=hot * PAGE)


def with_state(layout, blocks):
    return replace(layout, state=blocks, blocks=layout.blocks + 2 * blocks)


@pytest.mark.parametrize("kind", ["window", "state"])
@pytest.mark.parametrize("form", [*BLOCKS, "adaptive with a host"])
@pytest.mark.parametrize("seed", range(14))
def test_windows_and_recurrent_states_survive_random_traffic_too(kind, form, seed, request):
    rng, (form, _, host) = random.Random(request.node.name), form.partition(" ")
    budget, longest, spare = rng.choice([40, 128, 300]), rng.randint(2, 14), rng.randint(0, 120)
    layout = make_layout(form, spare, longest, budget, 1 + (kind == "window" and seed % 2))
    if kind == "window":
        layout = with_window(layout, rng.choice([PAGE, 200, 3 * PAGE]), budget, spare, full=seed % 4 == 1)
    else:
        layout = with_state(layout, rng.choice([1, 4, 30]))
    if form == "adaptive" and seed % 5:
        layout = replace(layout, shared_blocks=rng.randint(0, spare))
    tier = rng if layout.page.record and (seed % 3 or host) else None
    seqs, caching = rng.randint(1, 9), seed % 7 != 2
    traffic(Simulation(layout, budget, seqs, caching, tier, overlap=rng.random() < 0.6, host=bool(host)), rng)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("form", BLOCKS)
def test_a_windowed_layers_memory_stops_growing_at_its_window(form, overlap):
    layout = with_window(make_layout(form, 0, 64, 256), 2 * PAGE, 256, 500, full=False)
    run = Simulation(layout, 256, overlap=overlap)
    sequence, held = run.add(40 * PAGE + 5, 5 * PAGE), {True: [], False: []}
    while run.busy:
        run.step()
        held[sequence.num_generated > 2].append(len(run.held()))
    window, each = 3 + layout.seals, layout.page.running
    assert max(held[True]) == window * each + layout.page.tail
    assert max(held[False]) <= (window + 4) * each + layout.page.fixed
    assert run.scheduler.steps <= 21 + 5 * PAGE + 1  # and its prefill never waits for room


def test_pages_that_left_a_window_are_evicted_before_another_conversations():
    run, cached = Simulation(with_window(make_layout("exact", 0, 64, 128), PAGE, 128, 6, full=False), 128), []
    for text, pages in ((1, 3), (2, 50), (1, 3)):
        sequence = run.add(pages * PAGE + 5, 2, text=text)
        run.drain()
        cached.append(sequence.num_cached)
    assert cached == [0, 0, 3 * PAGE]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_shared_prefix_gets_a_snapshot_once_two_requests_have_parted_there(overlap):
    run = Simulation(with_state(make_layout("adaptive", 900), 9), overlap=overlap)
    run.add(9 * PAGE + 5, 2, text=7)
    run.drain()
    later = [run.add(4 * PAGE + extra, 2, text=7) for extra in (1, 2, 3)]
    run.drain()
    assert [sequence.num_cached for sequence in later] == [0, 4 * PAGE, 4 * PAGE]


def test_a_preempted_request_resumes_from_the_snapshot_of_its_reply():
    run = Simulation(with_state(make_layout("adaptive", 108), 4))
    for _ in range(2):
        run.add(4 * PAGE, 6 * PAGE)
    run.drain()
    assert run.scheduler.preemptions > 0
    assert run.computed <= 2 * 10 * PAGE + run.scheduler.preemptions * PAGE


def traffic(run, rng):
    layout, contended = run.layout, rng.random() < 0.5
    run.postpones = lambda: contended and rng.random() < 0.2
    for _ in range(20_000):
        if len(run.sequences) < 16 and (not run.busy or rng.random() < 0.1):
            total = rng.randint(2, layout.max_length)
            prompt = rng.randint(max(1, total - 200), total - 1)
            rank = {"priority": rng.choice([0, 0, -1, 1]), "group": rng.choice([None, 99, 99])} if contended else {}
            run.add(prompt, total - prompt, text=rng.randrange(3), salt=rng.choice(["", "", "x"]), **rank)
        if not run.busy:
            break
        run.step()
        held = run.held()
        if any(not sequence.hot for sequence in run.scheduler.running.values()):
            held += range(layout.blocks - layout.shared_blocks, layout.blocks)
        assert len(set(held)) == len(held) == layout.blocks - run.cache.pool.available
        assert all(0 <= block < layout.blocks for block in held)
        if rng.random() < 0.01:
            run.scheduler.remove(rng.choice(run.sequences).id)
    assert not run.busy and len(run.sequences) == 16
    assert run.cache.pool.available == layout.blocks


@pytest.mark.parametrize("form", BLOCKS)
def test_a_long_prompt_never_makes_a_running_stream_miss_a_step(form):
    run = Simulation(make_layout(form, 200), budget=256)
    stream = run.add(5, 99)
    run.step()
    long = run.add(2000, 1)
    steps = 1
    while not long.num_generated:
        steps += bool(run.step())
    assert stream.num_generated == steps > 8


def test_sequences_take_turns_when_scratch_holds_only_one():
    run = Simulation(make_layout("aqua", 99, longest=4))
    sequences = [run.add(3 * PAGE + 1, 50) for _ in range(3)]
    for _ in range(30):
        run.step()
    assert all(8 <= sequence.num_generated <= 11 for sequence in sequences)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("form", BLOCKS)
def test_choices_that_arrive_together_compute_their_prompt_once(form, overlap):
    run = Simulation(make_layout(form, 200), overlap=overlap)
    choices = [run.add(10 * PAGE + 3, 2, text=7) for _ in range(4)]
    run.drain()
    assert [choice.num_cached for choice in choices] == [0, 10 * PAGE, 10 * PAGE, 10 * PAGE]
    assert run.computed == 10 * PAGE + 4 * 4 + 3 * run.layout.recent


@pytest.mark.parametrize("form", BLOCKS)
def test_a_stream_that_is_planned_ahead_has_a_token_in_every_step_and_none_past_its_last(form):
    run = Simulation(make_layout(form, 200), overlap=True)
    run.add(PAGE - 2, PAGE + 9)
    sizes = []
    while run.busy:
        sizes.append(sum(chunk.span.end - chunk.span.start for chunk in run.step().chunks))
    assert sizes == [PAGE - 2, *[1] * (PAGE + 8), 0]


def test_a_hit_needs_the_same_salt_and_leaves_the_last_token_and_any_to_be_scored():
    run, cached = Simulation(make_layout("exact", 99)), []
    for params in ({}, {}, {"salt": "other"}, {"prompt_logprobs": 0}):
        sequence = run.add(3 * PAGE, 1, text=7, **params)
        run.drain()
        cached.append(sequence.num_cached)
    assert cached == [0, 2 * PAGE, 0, 0]


def test_idle_hot_copies_are_dropped_before_any_record():
    run = Simulation(make_layout("adaptive", 44))  # room for 4 conversations' records, and one of them hot
    for turn in range(2):
        for text in range(4):
            sequence = run.add(4 * PAGE + 9, 2, text=text)
            run.drain()
            assert sequence.num_cached == turn * 4 * PAGE
    assert run.cache.num_rebuilds > 0


def test_a_preempted_request_keeps_its_records_and_recomputes_one_page_at_most():
    run = Simulation(make_layout("adaptive", 120), caching=False)
    for _ in range(4):
        run.add(2 * PAGE, 6 * PAGE)
    run.drain()
    assert 0 < run.scheduler.preemptions <= 4
    assert run.computed <= 4 * 8 * PAGE + run.scheduler.preemptions * PAGE


@pytest.mark.parametrize(("host", "together"), [(False, 4), (True, 5)])
def test_with_a_host_tier_a_running_page_needs_only_its_hot_copy(host, together):
    """A request holds 7 blocks, and 8 pages of 5 + 2. The last to come holds all its records, and the others one."""
    run, most = Simulation(make_layout("adaptive", 260 - 39), tier="empty", host=host), 0
    for _ in range(8):
        run.add(7 * PAGE + 1, 100)
    while run.busy:
        run.step()
        most = max(most, len(run.scheduler.running))
    assert (most, run.scheduler.preemptions) == (together, 0)


def test_a_request_that_gave_up_records_and_outgrows_its_hot_copies_gets_them_again():
    run = Simulation(layout := make_layout("adaptive", 44), tier="empty", host=True)
    long = run.add(layout.hot_length - 20, 60)
    while not long.num_generated:
        run.step()
    run.add(5, 2)
    run.step()
    run.step()
    assert not all(page.blocks for page in long.held[0].pages)
    run.drain()
    assert (long.num_generated, long.hot) == (60, False)


def test_streams_keep_half_their_pace_beside_a_context_too_long_to_be_hot():
    layout = make_layout("adaptive", 40)
    run = Simulation(layout)
    long, stream = run.add(layout.hot_length + 1, 300), run.add(5, 200)
    while stream.num_generated < 200:
        run.step()
    assert not long.hot and long.num_generated > 0
    assert run.seconds <= 2 * 200 + 20


def test_a_request_waiting_for_a_lower_tier_holds_up_no_other():
    run = Simulation(make_layout("aqua", 99), tier="stuck")
    stuck, twin, other = run.add(3 * PAGE, 1, text=7), run.add(3 * PAGE, 1, text=7), run.add(9, 5)
    for _ in range(5):
        run.step()
    assert (stuck.num_computed, twin.num_computed, other.num_generated) == (0, 0, 5)


@pytest.mark.parametrize("form", ["aqua", "adaptive"])
def test_a_burst_of_prompts_is_served_in_order_also_with_a_lower_tier(form):
    run = Simulation(make_layout(form, 2000), seqs=16, tier="empty")
    burst, first_tokens = [run.add(2000, 1) for _ in range(16)], []
    for step in range(100):
        first_tokens += [step] * (sum(sequence.num_generated for sequence in burst) - len(first_tokens))
        assert len(run.scheduler.running) <= 2
        if run.busy:
            run.step()
    assert len(first_tokens) == 16 and first_tokens[0] <= 6


def test_tails_that_fill_together_are_sealed_over_several_steps():
    run = Simulation(make_layout("adaptive", 3000), budget=256, seqs=100)
    for _ in range(100):
        run.add(1, PAGE + 9)
    sealed = []
    while run.busy:
        sealed.append(sum(chunk.span.end == PAGE for chunk in run.step().chunks))
    assert sum(sealed) == 100 and max(sealed) * PAGE_TOKENS <= 256
