"""Speculation changes how many steps an output takes, and nothing else."""

import random
from argparse import ArgumentTypeError
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from aquaserve.calibration.bundles import locate_files
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import CACHE_MODES, Config, EngineConfig, ModelConfig
from aquaserve.config.speculation import SpeculativeConfig, speculative_config
from aquaserve.engine import engine as engine_module
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from aquaserve.worker.drafters import NgramDrafter
from aquaserve.worker.grammar import Grammar, GrammarVocabulary
from aquaserve.worker.request import Request, SamplingParams
from tests.models.families import MODELS
from tests.tokenizer import tiny_tokenizers

NGRAM = SpeculativeConfig(5, range(2, 5))
PROMPTS = [tuple(random.Random(n).choices(range(3, 259), k=n)) for n in (5, 100, 190)]


class Clock:
    """Time in which a step takes 1, and each draft token `cost` more for each request in the batch."""

    def __init__(self, engine, cost):
        self.now, launch = 0.0, engine.runner.launch

        def timed(plan, previous):
            self.now += 1 + cost * sum(len(chunk.span.drafts) for chunk in plan.chunks)
            return launch(plan, previous)

        engine.runner.launch = timed

    def perf_counter(self):
        return self.now


class Oracle:
    """Guesses the given texts, and gets a share of the tokens wrong."""

    catching_up = False

    def __init__(self, texts, wrong):
        self.texts, self.wrong, self.rng = texts, wrong, random.Random(0)

    def propose(self, wanted):
        ahead = {one: self.texts[one.id][len(tokens) :][:count] for one, (tokens, count) in wanted.items()}
        return {one: [7 if self.rng.random() < self.wrong else token for token in own] for one, own in ahead.items()}

    def forget(self, sequence):
        pass


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(ModelConfig(tiny[0]))


def run(model, requests, speculation=None, drafter=None, bundle=None, cost=0.01, overlap=None, **settings):
    """Each request's text and log-probabilities, the engine, and the time that it took."""
    config = EngineConfig(**{"kv_cache_memory_bytes": 2**25, "speculative_config": speculation} | settings)
    engine = Engine(model, config, bundle, overlap=overlap)
    engine.runner.cache.arena.fill_(255)
    if drafter:
        engine.speculator._drafter = drafter
    texts, scores, clock = {one.id: list(one.prompt) for one in requests}, [], Clock(engine, cost)
    with mock.patch.object(engine_module, "time", clock):
        outputs = list(engine.run(requests))
    assert Counter(output.id for output in outputs if output.finish) == Counter(texts.keys())
    for output in sorted(outputs, key=lambda output: output.id):
        texts[output.id].append(output.token)
        scores += [output.logprob.value] if output.logprob else []
    assert bool(engine.speculator) == bool(speculation)  # drafting didn't fail
    return texts, scores, engine, clock.now


def requests(count=150, **params):
    return [Request(id, one, SamplingParams(count, seed=id, logprobs=0, **params)) for id, one in enumerate(PROMPTS)]


def grammar():
    vocabulary = GrammarVocabulary([b"", b"", b"", *(bytes([i]) for i in range(256))], frozenset())
    return Grammar('%llguidance {"no_forcing": true}\nstart: /([a-c]{3}-){20}/', vocabulary)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0, "ignore_eos": True},
        {"temperature": 0.8, "top_p": 0.9, "min_tokens": 60, "stop_token_ids": frozenset(range(20, 30))},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {9: 3}, "ignore_eos": True},
        {"grammar": grammar},
    ],
    ids=["greedy", "stops", "penalties", "grammar"],
)
@pytest.mark.parametrize("overlap", [False, True])
def test_the_output_is_the_plain_one_whatever_is_guessed(model, params, overlap):
    params = params | {"grammar": grammar()} if "grammar" in params else params
    want, want_scores, _, plain = run(model, requests(**params))
    got, scores, engine, took = run(model, requests(**params), NGRAM, Oracle(want, 0.15), overlap=overlap)
    assert (got, scores) == (want, pytest.approx(want_scores, abs=1e-3))
    counts = engine.stats().speculation
    assert counts.tokens > sum(counts.accepted) > counts.drafts > counts.accepted[0] > counts.accepted[-1] > 0
    assert took < 0.7 * plain


@pytest.mark.parametrize("mode", CACHE_MODES)
def test_no_wrong_guess_is_sealed_or_shared(model, tiny_bundle, mode):
    """Tokens are forced, since one flipped code could change a draw. What they attend to shows in their scores."""
    forced = requests(300, temperature=0, logit_bias={9: 100})
    want, want_scores, *_ = run(model, forced, bundle=tiny_bundle, kv_cache=mode)
    _, scores, engine, _ = run(model, forced, NGRAM, Oracle(want, 0.3), tiny_bundle, kv_cache=mode)
    assert engine.stats().speculation.tokens > 300
    assert scores == pytest.approx(want_scores, abs=0.02)
    (again,) = engine.run([Request(0, tuple(want[2][:-1]), replace(forced[2].params, max_tokens=1))])
    assert (again.cached_tokens, again.logprob.value) == (3 * PAGE, pytest.approx(want_scores[-1], abs=0.1))


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-next", "granite 4 h"])
@pytest.mark.parametrize("mode", ["exact", "adaptive"])
def test_windows_and_recurrent_states_are_not_disturbed(make_model, calibrate_tiny, name, mode):
    folder, _ = make_model(MODELS[name][0], **MODELS[name][1])
    model, bundle = load_model(ModelConfig(folder)), calibrate_tiny(folder, bits=8.0) if mode != "exact" else None
    forced = requests(200, temperature=0, logit_bias={9: 100})
    want, want_scores, *_ = run(model, forced, bundle=bundle)
    _, scores, engine, _ = run(model, forced, NGRAM, Oracle(want, 0.3), bundle)
    assert sum(engine.stats().speculation.accepted) > 150
    assert (torch.tensor(scores) - torch.tensor(want_scores)).abs().mean() < (2e-3 if bundle else 1e-4)


def test_preemptions_and_a_small_step_change_nothing(model):
    work = [replace(one, prompt=one.prompt[:30]) for one in requests(300, ignore_eos=True)]  # so that all start
    want, *_ = run(model, work)
    tight = {"kv_cache_memory_bytes": 6 * PAGE * 3 * 2 * 128 * 4, "max_num_batched_tokens": 40}
    got, _, engine, _ = run(model, work, NGRAM, Oracle(want, 0.1), **tight)
    assert got == want and engine.stats().preemptions and engine.stats().speculation.drafts


def test_sampled_tokens_have_the_models_distribution(model, tiny):
    """The third token follows the second, which is drafted, and the same guess is made whatever the model thinks."""
    prompt, count, allowed = PROMPTS[0], 3000, [11, 12, 13]
    params = SamplingParams(4, logit_bias=dict.fromkeys(allowed, 100))
    work = [Request(id, prompt, replace(params, seed=id)) for id in range(count)]
    guesses = Oracle([(*prompt, 0, 11, 12, 11)] * count, 0)
    texts, _, engine, _ = run(model, work, NGRAM, guesses, max_num_seqs=10, enable_prefix_caching=False)
    assert sum(engine.stats().speculation.accepted) > count / 10
    paths = torch.cartesian_prod(*[torch.arange(3)] * 3)
    ids = torch.cat([torch.tensor(prompt).expand(27, -1), paths + 11], 1)
    chances = tiny[1](ids).logits[:, -4:-1, allowed].softmax(2).gather(2, paths[..., None]).prod(1).flatten()
    seen = Counter(tuple(text[-4:-1]) for text in texts.values())
    found = torch.tensor([seen[tuple(path)] for path in (paths + 11).tolist()])
    assert ((found - count * chances).square() / (count * chances)).sum() < 54  # χ² of 26 passes it once in 1,000


@pytest.mark.parametrize(("wrong", "cost"), [(1.0, 0.15), (0.0, 0.8)], ids=["never right", "dear"])
def test_it_backs_off_when_drafts_are_a_loss(model, wrong, cost):
    want, _, _, plain = run(model, work := requests(800, ignore_eos=True))
    *_, took = run(model, work, NGRAM, Oracle(want, wrong), cost=cost)
    assert took < 1.04 * plain


def test_a_model_that_drafts_for_itself_is_always_right(model, tiny):
    want, *_ = run(model, work := requests(temperature=0, ignore_eos=True))
    own = SpeculativeConfig(4, model="itself", folder=tiny[0])
    got, _, engine, _ = run(model, work, own, max_num_batched_tokens=64)
    counts = engine.stats().speculation
    assert got == want and counts.tokens == sum(counts.accepted) > 250
    assert engine.info.cache_bytes <= 2**25 * 0.9


def test_a_draft_model_recovers_from_its_wrong_guesses(model, tiny):
    """At this temperature the likeliest token is drawn about half of the time, and each draft is the likeliest."""
    own, checked = SpeculativeConfig(3, model="itself", folder=tiny[0]), []
    engine = Engine(model, EngineConfig(kv_cache_memory_bytes=2**25, speculative_config=own))
    propose = engine.speculator._drafter.propose

    def recorded(wanted):
        found = propose(wanted)
        checked.extend((*wanted[one][0], *guesses) for one, guesses in found.items())
        lengths.extend(map(len, found.values()))
        return found

    lengths, engine.speculator._drafter.propose = [], recorded
    with mock.patch.object(engine_module, "time", Clock(engine, 0.01)):
        list(engine.run(requests(60, temperature=0.2, ignore_eos=True)))
    counts = engine.stats().speculation
    assert counts.tokens > sum(counts.accepted) > 20
    for text, length in zip(checked, lengths, strict=True):
        assert tiny[1](torch.tensor([text[:-1]])).logits[0, -length:].argmax(1).tolist() == list(text[-length:])


def test_a_drafter_that_fails_ends_no_request(model, caplog):
    engine = Engine(model, EngineConfig(kv_cache_memory_bytes=2**25, speculative_config=NGRAM))
    engine.speculator._drafter.propose = mock.Mock(side_effect=RuntimeError)
    assert [output.finish for output in engine.run(requests(9, ignore_eos=True)[:1])][-1] == "length"
    assert "without speculation" in caplog.text


@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [4, 9, 2]),  # the longest match, and not the nearest
        ([1, 2, 7, 1, 2, 8, 1, 2], [8, 1, 2]),
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3, 2], None),
        ([256, 256, 0, 1, 1], None),  # whose bytes match, out of step
        ([4], None),
    ],
)
def test_the_tokens_after_an_earlier_match_are_guessed(text, guess):
    assert NgramDrafter(range(2, 4)).propose({0: (text, 3)}).get(0) == guess


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ('{"method": "ngram", "num_speculative_tokens": 3}', SpeculativeConfig(3, range(5, 6))),
        ('{"model": "[ngram]", "num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 4}', NGRAM),
        (
            '{"model": "a/b", "num_speculative_tokens": 2, "draft_tensor_parallel_size": 1}',
            SpeculativeConfig(2, model="a/b"),
        ),
        ('{"method": "eagle3", "model": "a/b", "num_speculative_tokens": 2}', "eagle3"),
        ('{"method": "ngram"}', "num_speculative_tokens"),
        ('{"method": "ngram", "num_speculative_tokens": true}', "num_speculative_tokens"),
        (
            '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 4, "prompt_lookup_max": 2}',
            "min can't",
        ),
        ('{"method": "ngram", "num_speculative_tokens": 2, "quantization": "fp8"}', "quantization"),
        ("{}", "ngram"),
        ("[]", "JSON object"),
    ],
)
def test_vllms_settings_are_read_or_refused_by_name(text, parsed):
    if isinstance(parsed, str):
        with pytest.raises(ArgumentTypeError, match=parsed):
            speculative_config(text)
    else:
        assert speculative_config(text) == parsed


def test_a_draft_model_is_found_and_one_that_cannot_draft_is_refused(tiny, make_model):
    def located(draft):
        settings = {"model": tiny[0], "speculative_config": SpeculativeConfig(2, model=str(draft))}
        return locate_files(Config.from_settings(settings)).engine.speculative_config.folder

    assert located(tiny[0]) == tiny[0]
    tiny_tokenizers.sentencepiece(metaspace=True).save_pretrained(other := make_model()[0])
    for folder, reason in (
        (other, "another tokenizer"),
        (make_model("qwen3_next", **MODELS["qwen3-next"][1])[0], "recurrent"),
    ):
        with pytest.raises(UserError, match=reason):
            located(folder)
