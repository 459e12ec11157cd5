"""A step's grammar masks have one budget. What doesn't fit in it is drawn later, and comes out the same."""

from collections import Counter

import pytest

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.model import load_model
from aquaserve.scheduler.scheduler import Scheduler
from aquaserve.worker import grammar as grammars
from aquaserve.worker.request import Request, SamplingParams
from tests.engine.test_speculation import NGRAM, Oracle, grammar, run
from tests.models.families import MODELS


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(ModelConfig(tiny[0]))


def constrained(count=4):
    """Their outputs cross the end of a page."""
    shared = grammar()
    return [
        Request(id, (5 + id,) * (90 + id), SamplingParams(99, seed=id, logprobs=0, grammar=shared))
        for id in range(count)
    ]


def preempting(scheduler, grow=Scheduler._grow):
    for sequence in [one for one in scheduler.running.values() if one.postponed and scheduler.steps % 9 == 0]:
        scheduler._preempt(sequence)
    grow(scheduler)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("case", ["plain", "preempted", "drafts", "recurrent"])
def test_postponed_draws_give_the_same_tokens_and_scores(model, make_model, monkeypatch, overlap, case):
    if case == "recurrent":
        model = load_model(ModelConfig(make_model(MODELS["qwen3-next"][0], **MODELS["qwen3-next"][1])[0]))
    want, want_scores, roomy, _ = run(model, constrained())
    monkeypatch.setattr(grammars, "STEP_CPU_SECONDS", 0)
    if case == "preempted":
        monkeypatch.setattr(Scheduler, "_grow", preempting)
    drafts = (NGRAM, Oracle(want, 0.1)) if case == "drafts" else ()
    got, scores, engine, _ = run(model, constrained(), *drafts, overlap=overlap)
    assert (got, scores) == (want, pytest.approx(want_scores, abs=1e-3))
    assert engine.scheduler.steps > 2 * roomy.scheduler.steps and engine.stats().cache_usage == 0
    assert bool(engine.stats().preemptions) == (case == "preempted")


def test_slow_masks_hold_up_neither_a_plain_stream_nor_one_with_a_quick_grammar(model, monkeypatch):
    """By a clock on which each mask of one grammar takes 40 ms, as those of 2,000 optional properties do."""
    now, slow, quick, mask = [0.0], constrained(32), grammar(), grammars.GrammarMatcher._mask
    costly = slow[0].params.grammar.vocabulary._compiled(slow[0].params.grammar.source)

    def timed(self, tokens):
        cost = 0.04 if self._compiled is costly else 0.001
        now[0], self._compiled.slowest = now[0] + cost, cost
        return mask(self, tokens)

    monkeypatch.setattr(grammars.GrammarMatcher, "_mask", timed)
    monkeypatch.setattr("time.thread_time", lambda: now[0])
    engine = Engine(model, EngineConfig(kv_cache_memory_bytes=2**26, max_num_batched_tokens=4096))
    for request in (
        *slow,
        Request(90, (5,), SamplingParams(99, ignore_eos=True)),
        Request(91, (5,), SamplingParams(99, grammar=quick)),
    ):
        engine.add(request)
    drawn = Counter()
    for _ in range(40):
        before = now[0]
        drawn.update(output.id for output in engine.step())
        assert now[0] - before < 0.09
    assert drawn[90] == 40 and drawn[91] >= 39 and all(drawn[request.id] for request in slow)
