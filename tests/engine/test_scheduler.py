import random

import pytest

from aquaserve.engine.request import Request, SamplingParams
from aquaserve.engine.scheduler import Scheduler
from aquaserve.engine.sequence import Sequence
from aquaserve.kv_cache.pages import Geometry
from aquaserve.paging import PAGE


def sequence(id, prompt, output):
    return Sequence(Request(id, (0,) * prompt, SamplingParams(max_tokens=output)), frozenset())


def step(scheduler):
    """Returns the plan, and the ids that finished."""
    plan, finished = scheduler.schedule(), []
    scheduler.commit(plan)
    for chunk in plan:
        if chunk.completes and chunk.sequence.append(0):
            scheduler.remove(chunk.sequence.id)
            finished.append(chunk.sequence.id)
    return plan, finished


@pytest.mark.parametrize("seed", range(40))
def test_under_random_arrivals_and_aborts_every_request_ends_and_no_block_leaks(seed):
    rng = random.Random(seed)
    budget, longest, tail = rng.choice([7, 100, 128, 300, 1000]), rng.randint(1, 6), rng.choice([0, 3])
    records = (tail, longest + rng.randint(0, 4), budget // PAGE) if tail else ()
    geometry = Geometry(1, longest + tail + bool(tail) + rng.randint(0, 14), longest * PAGE, *records)
    scheduler, unfinished, arrivals = Scheduler(geometry, budget, rng.randint(1, 9)), set(), list(range(14))
    for _ in range(20_000):
        if arrivals and (not unfinished or rng.random() < 0.1):
            total = rng.randint(2, geometry.max_length)
            prompt = rng.randint(max(1, total - 200), total - 1)
            unfinished.add(arrivals[-1])
            scheduler.add(sequence(arrivals.pop(), prompt, total - prompt))
        if not unfinished:
            break
        plan, finished = step(scheduler)
        unfinished -= set(finished)
        spans = [chunk.span for chunk in plan]
        assert 0 < sum(span.end - span.start for span in spans) <= budget
        assert sum(geometry.slots_for(span.start, span.end) for span in spans) <= geometry.scratch_pages
        for span in spans:
            assert span.start < span.end <= PAGE * (len(span.blocks) - geometry.fixed_blocks)
            assert not (tail and span.start % PAGE) or (span.end - 1) // PAGE == span.start // PAGE
        held = [block for running in scheduler.running.values() for block in running.blocks]
        assert len(set(held)) == len(held) == geometry.blocks - len(scheduler.pool)
        if unfinished and rng.random() < 0.003:
            scheduler.remove(gone := rng.choice(sorted(unfinished)))
            unfinished.remove(gone)
    assert not unfinished and not arrivals
    assert len(scheduler.pool) == geometry.blocks


def test_a_long_prompt_never_makes_a_running_stream_miss_a_step():
    scheduler = Scheduler(Geometry(1, 100, 8192), 256, 8)
    scheduler.add(sequence(0, 5, 99))
    step(scheduler)
    scheduler.add(sequence(1, 2000, 1))
    plans = [step(scheduler)[0] for _ in range(8)]
    assert all({chunk.sequence.id for chunk in plan} == {0, 1} for plan in plans)
    assert list(scheduler.running) == [0]


def test_sequences_take_turns_when_scratch_holds_only_one():
    scheduler = Scheduler(Geometry(1, 100, 4 * PAGE, 2, 4, 4), 512, 8)
    for id in range(3):
        scheduler.add(sequence(id, 3 * PAGE + 1, 50))
    turns = [chunk.sequence.id for _ in range(15) for chunk in step(scheduler)[0]]
    assert sorted(turns[-9:]) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
