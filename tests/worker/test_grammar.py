import asyncio
import re
import subprocess
import sys
from collections import defaultdict

import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.client import EngineClient
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import InvalidRequest
from aquaserve.worker.grammar import Grammar, GrammarVocabulary
from aquaserve.worker.request import Request, SamplingParams
from tests.server.scripted_engine import ScriptedEngine
from tests.worker.gated_vocabulary import GatedVocabulary
from tests.worker.sampling import Drawing, sample

EOS, PADDED = 2, 301
TOKENS = [b"", b"a", b"b", *(bytes([byte]) for byte in range(256)), b"ab"]
LEXICON = GrammarVocabulary(TOKENS, frozenset({1, EOS}))  # controls that would pass as text
A, B = (3 + ord(letter) for letter in "ab")


def grammar(regex, lexicon=LEXICON):
    return Grammar(f'%llguidance {{"no_forcing": true}}\nstart: /{regex}/', lexicon)


def text(tokens):
    return b"".join(TOKENS[token] for token in tokens if token != EOS).decode()


def draw(regex, likeliest, **params):
    """Greedily, from logits that favour these tokens in this order."""
    logits = torch.zeros(1, PADDED)
    logits[0, likeliest] = torch.arange(len(likeliest), 0.0, -1)
    params = SamplingParams(**{"max_tokens": 8, "temperature": 0} | params, grammar=grammar(regex))
    sequence, finish = Drawing((5,), params, {EOS}), None
    while not finish:
        finish = sequence.append(sample(logits, [sequence])[0])
    return sequence.tokens[1:], finish


def test_controls_padding_and_an_early_end_are_never_drawn_whatever_their_bias():
    biases = {0: 100, 1: 100, 300: 100, EOS: 100, B: 100, A: -100}
    assert draw("aa+", [], logit_bias=biases) == ([A, A, EOS], "stop")


def test_min_tokens_and_ignore_eos_hold_until_the_grammar_allows_nothing_more():
    assert draw("a{1,4}", [EOS]) == ([A, EOS], "stop")
    assert draw("a{1,4}", [EOS], min_tokens=3) == ([A, A, A, EOS], "stop")
    for params in ({"min_tokens": 8}, {"ignore_eos": True}):
        assert draw("a{1,4}", [EOS], **params) == ([A, A, A, A, EOS], "stop")
    assert draw("a+", [EOS], ignore_eos=True) == ([A] * 8, "length")


def test_a_stop_token_waits_for_a_complete_output():
    assert draw("[ab]{2}", [B, A], stop_token_ids=frozenset({B})) == ([A, A, B], "stop")


def test_a_grammar_that_proves_too_complex_ends_its_output_in_an_error():
    assert draw("a" + "b" * 30 + "(.{0,200}c?){200}" * 3 + "(a?){3000}", [A], max_tokens=400)[1] == "error"


def test_a_grammar_that_held_up_one_step_holds_up_no_other(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("aquaserve.worker.grammar.MASK_CPU_SECONDS", -1)
        assert draw("slow", [])[1] == "error"
    assert draw("slow", []) == ([EOS], "error")
    assert draw("fast", [])[1] == "stop"


def test_preempted_choices_of_one_grammar_each_keep_their_place_beside_a_free_request(tiny):
    config = EngineConfig(kv_cache_memory_bytes=4 * PAGE * 3 * 2 * 128 * 4, enable_prefix_caching=False)
    engine, regex = Engine(load_model(ModelConfig(tiny[0])), config), "([a-z]{9}[0-9]){15}"
    shared = LEXICON.compile(grammar(regex).source)
    work = [SamplingParams(200, seed=seed, logprobs=1, grammar=shared) for seed in range(2)]
    work.insert(0, SamplingParams(150, seed=0, ignore_eos=True))
    outputs = defaultdict(list)
    for output in engine.run(Request(id, (5,) * 120, params) for id, params in enumerate(work)):
        outputs[output.id].append(output)
    assert engine.stats().preemptions > 0
    assert [outputs[id][-1].finish for id in range(3)] == ["length", "stop", "stop"]
    first, second = (text(output.token for output in outputs[id]) for id in (1, 2))
    assert re.fullmatch(regex, first) and re.fullmatch(regex, second) and first != second
    own = tiny[1](torch.full((1, 120), 5)).logits[0, -1].log_softmax(0)[outputs[1][0].token]
    assert outputs[1][0].logprob.value == pytest.approx(own.item(), abs=1e-3)


def test_the_engine_steps_while_a_grammar_compiles_and_a_request_can_leave_meanwhile(tmp_path):
    async def finish(job):
        while not (outputs := await job.read())[-1][1].finish:
            pass
        return outputs[-1][1].finish

    async def scenario(engine):
        await engine.connect()
        lexicon = GatedVocabulary(TOKENS, tmp_path / "open")
        kept, left, bad = (engine.submit([((5,), SamplingParams(grammar=grammar(one, lexicon)))]) for one in "ab(")
        engine.abort(left.ids)
        assert await finish(engine.submit([((5,), SamplingParams())])) == "stop"
        assert engine.unfinished == 2
        (tmp_path / "open").touch()
        assert await finish(kept) == "stop"
        with pytest.raises(InvalidRequest, match="cannot be constrained"):
            await bad.read()
        assert engine.stats.prefix_queries == 2  # one for each request that was added

    with EngineClient(ScriptedEngine, 60) as engine:
        asyncio.run(asyncio.wait_for(scenario(engine), 120))


def test_llguidance_is_not_imported_before_there_is_a_grammar(pytestconfig):
    modules = "aquaserve.scheduler.sequence, aquaserve.engine.client, aquaserve.frontend.grammars"
    script = f"import sys, {modules}; print('llguidance' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True) == "False\n"
