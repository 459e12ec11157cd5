"""No request waits out another's prefill or another's choices, and none starves."""

import pytest

from aquaserve.config.paging import PAGE
from aquaserve.scheduler.queue import SHARE
from aquaserve.scheduler.scheduler import MOST_OVERTAKEN
from tests.scheduler.simulation import BLOCKS, Simulation, make_layout


def steps_until(run, condition, most=3000):
    for steps in range(most):
        if condition():
            return steps
        run.step()
    pytest.fail("it never happened")


@pytest.mark.parametrize("form", BLOCKS)
@pytest.mark.parametrize("overlap", [False, True])
def test_beside_a_stream_of_long_prompts_a_short_one_has_its_first_token_within_two_steps(form, overlap):
    run = Simulation(make_layout(form, 3000, longest=40), seqs=64, overlap=overlap)
    long = [run.add(4000, 20) for _ in range(200)]
    for _ in range(40):
        run.step()
        short = run.add(30, 3)
        assert steps_until(run, lambda: short.num_generated) <= 2  # noqa: B023
    started = [sequence.started for sequence in long if sequence.started]
    assert len(started) >= 5 and started == sorted(started)


def test_a_cached_conversations_turn_counts_as_short():
    run = Simulation(make_layout("exact", 500, longest=40))
    run.add(30 * PAGE + 1, 1, text=7)
    run.drain()
    for _ in range(5):
        run.add(3000, 1)
    run.step()
    turn = run.add(30 * PAGE + 40, 1, text=7)
    assert steps_until(run, lambda: turn.num_generated) == 1


@pytest.mark.parametrize("form", BLOCKS)
@pytest.mark.parametrize("budget", [100, 512])
def test_a_flood_of_short_prompts_leaves_a_long_one_every_other_step(form, budget):
    def steps(flood):
        run = Simulation(make_layout(form, 3000, 40, budget), budget, seqs=16)
        long = run.add(4000, 1)
        while not long.num_generated:
            run.step()
            for _ in range(flood):
                run.add(60, 1)
        return run.scheduler.steps

    assert steps(20) <= 3 * steps(0)


def test_short_prompts_pass_one_that_waits_for_memory_but_not_for_ever():
    run = Simulation(make_layout("exact", 0, longest=12), seqs=64, caching=False)
    run.add(4 * PAGE, 100)
    long, short = run.add(11 * PAGE, 1), []
    while not long.num_generated:
        assert run.scheduler.steps < 300
        short += [] if run.scheduler.steps % 5 else [run.add(5, 30)]
        run.step()
    assert 1 < sum(sequence.started < long.started for sequence in short if sequence.started) <= MOST_OVERTAKEN + 1


@pytest.mark.parametrize(("spare", "seqs"), [(9000, 64), (900, 256)], ids=["slots", "memory"])
@pytest.mark.parametrize("form", ["direct", "adaptive"])
def test_a_short_request_does_not_wait_for_anothers_thousand_choices(form, spare, seqs):
    run = Simulation(make_layout(form, spare // (3 if form == "direct" else 1)), seqs=seqs)
    for _ in range(1024):
        run.add(40, 500, group=0)
    for _ in range(30):
        run.step()
    assert SHARE < len(run.scheduler.running) < 256
    short = run.add(30, 3)
    assert steps_until(run, lambda: short.num_generated) <= 2
    assert run.scheduler.preemptions <= 2


def test_a_request_of_many_choices_ends_though_others_keep_the_server_full():
    run = Simulation(make_layout("exact", 500), seqs=8)
    choices = [run.add(9, 4, group=0) for _ in range(40)]
    while not all(choice.ended for choice in choices):
        assert run.scheduler.steps < 500
        while len(run.scheduler.waiting) < 60:
            run.add(9, 4)
        run.step()


def test_a_large_request_alone_fills_the_batch_in_order_and_is_never_preempted():
    run = Simulation(make_layout("exact", 500), seqs=32)
    choices, most = [run.add(9, 4 + number % 7, group=0) for number in range(200)], 0
    while run.busy:
        run.step()
        most = max(most, len(run.scheduler.running))
    started = [choice.started for choice in choices]
    assert (most, run.scheduler.preemptions, started) == (32, 0, sorted(started))


def test_a_lower_priority_number_starts_first_and_preempts_a_higher():
    run = Simulation(make_layout("exact", 99), seqs=2)
    slow = [run.add(9, 50, priority=5), run.add(9, 50, priority=9)]
    run.step()
    later, urgent = run.add(9, 2, priority=9), run.add(900, 2, priority=-1)
    run.step()
    assert list(run.scheduler.running.values()) == [urgent, slow[0]]
    run.drain()
    assert urgent.started < later.started and [sequence.num_generated for sequence in slow] == [50, 50]


def test_a_short_prompt_does_not_pass_a_long_one_of_a_lower_priority_number():
    run = Simulation(make_layout("exact", 99, longest=40))
    urgent, short = run.add(4 * 512 - 9, 1, priority=-1), run.add(30, 1)
    steps_until(run, lambda: short.num_generated)
    assert urgent.ended
