from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from aquaserve.config.paging import HALF_PAGE, PAGE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import InvalidRequest
from aquaserve.worker.request import Request, SamplingParams

SEALED = [
    {"kv_cache": "aqua"},
    {"kv_cache": "direct"},
    {"kv_cache": "adaptive"},
    {"kv_cache": "adaptive", "via_records": True},
]


def prompt(length, seed=0):
    return tuple(torch.randint(3, 301, (length,), generator=torch.Generator().manual_seed(seed)).tolist())


def greedy(tokens, **params):
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, **params)


def run(engine, *work):
    outputs = defaultdict(list)
    for output in engine.run(Request(id, *item) for id, item in enumerate(work)):
        outputs[output.id].append(output)
    assert all([o.finish is not None for o in own] == [False] * (len(own) - 1) + [True] for own in outputs.values())
    assert engine.stats().cache_usage == 0
    return [outputs[id] for id in range(len(work))]


def tokens(outputs):
    return [output.token for output in outputs]


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(ModelConfig(tiny[0]))


@contextmanager
def watching(engine, watch):
    """Shows `watch` each chunk that is computed, with its request's state and its last layer's output."""
    report = engine.runner._report

    def watched(step, batch, hidden):
        sizes = [chunk.span.end - chunk.span.start for chunk in step.plan.chunks]
        for each in zip(step.plan.chunks, step.states, hidden.split(sizes), strict=True):
            watch(*each)
        report(step, batch, hidden)

    with mock.patch.object(engine.runner, "_report", watched):
        yield


def poisoned(model, bundle=None, overlap=False, **config):
    config = EngineConfig(**{"kv_cache_memory_bytes": 2**24, "enable_prefix_caching": False} | config)
    engine = Engine(model, config, bundle, overlap=overlap)
    engine.runner.cache.arena.fill_(255)
    return engine


def test_batched_chunked_and_preempted_requests_generate_what_transformers_does(tiny, model):
    engine = poisoned(model, kv_cache_memory_bytes=6 * PAGE * 3 * 2 * 128 * 4, max_num_batched_tokens=50)
    prompts = [prompt(length, length) for length in (100, 120, 1, 127)]
    results = run(engine, *[(ids, greedy(170, prompt_logprobs=0)) for ids in prompts])
    assert engine.stats().preemptions > 0
    for ids, outputs in zip(prompts, results, strict=True):
        whole = torch.tensor([*ids, *tokens(outputs)])
        want = tiny[1](whole[None]).logits[0].log_softmax(1)
        assert tokens(outputs) == want[len(ids) - 1 : -1].argmax(1).tolist()
        scores = want[range(len(ids) - 1), whole[1 : len(ids)]].tolist()
        assert [logprob.value for logprob in outputs[0].prompt_logprobs] == pytest.approx(scores, abs=1e-4)
        assert all(output.prompt_logprobs is None for output in outputs[1:])


def logprobs_of(engine, ids):
    return torch.tensor([p.value for p in run(engine, (ids, greedy(0, prompt_logprobs=0)))[0][0].prompt_logprobs])


@pytest.mark.parametrize("form", SEALED)
def test_position_alone_decides_what_is_compressed(model, tiny_bundle, form):
    ids = prompt(4 * PAGE + 9)
    exact = logprobs_of(poisoned(model), ids)
    whole, *others = (
        logprobs_of(poisoned(model, tiny_bundle, max_num_batched_tokens=n, **form), ids) for n in (999, 200, 37, 1)
    )
    assert torch.allclose(whole[:PAGE], exact[:PAGE], atol=1e-4)
    loss = (whole - exact)[PAGE:].norm()
    assert 0 < loss < 0.05 * exact[PAGE:].norm()
    assert all((other - whole).norm() < 0.3 * loss for other in others)


@pytest.mark.parametrize("form", SEALED)
def test_the_reference_kernels_serve_the_same_pages(tiny, model, tiny_bundle, form):
    ids, reference = prompt(3 * PAGE + 9), load_model(ModelConfig(tiny[0], kernels="reference"))
    exact, ours, theirs = (
        logprobs_of(poisoned(m, b, **form), ids)
        for m, b in ((model, None), (model, tiny_bundle), (reference, tiny_bundle))
    )
    # Records in 16-bit and in 32-bit arithmetic differ a little, which rounds some of a rebuilt copy's codes apart.
    assert (ours - theirs).norm() < (0.4 if form.get("via_records") else 0.3) * (ours - exact).norm()


@pytest.mark.parametrize(("form", "budget"), [("aqua", 2_700_000), ("direct", 1_600_000), ("adaptive", 2_700_000)])
def test_compressed_requests_that_share_a_small_cache_score_as_they_do_alone(model, tiny_bundle, form, budget):
    # Hot copies come from records from the start, as they will after a preemption.
    shared = {"kv_cache": form, "via_records": form == "adaptive"}
    roomy = poisoned(model, tiny_bundle, **shared)
    tight = poisoned(
        model, tiny_bundle, kv_cache_memory_bytes=budget, max_model_len=5 * PAGE, max_num_batched_tokens=200, **shared
    )
    prompts = [prompt(length, length) for length in (250, 120, PAGE, 1, 2 * PAGE - 1)]
    results = run(tight, *[(ids, greedy(385, logprobs=0)) for ids in prompts])
    assert tight.stats().preemptions > 0
    for ids, outputs in zip(prompts, results, strict=True):
        whole, got = (*ids, *tokens(outputs)), torch.tensor([output.logprob.value for output in outputs])
        alone, exact = (logprobs_of(engine, whole)[len(ids) - 1 :] for engine in (roomy, poisoned(model)))
        assert (got - alone).norm() < 0.3 * (alone - exact).norm()


@pytest.mark.parametrize("form", ["exact", "aqua", "direct", "adaptive"])
def test_a_prefix_hit_answers_as_the_first_request_did_and_can_still_score_its_prompt(model, tiny_bundle, form):
    """With a bundle that sees nothing of the page before exactly, so that a hit lacks nothing."""
    bundle, ids = replace(tiny_bundle, recent=0), prompt(3 * PAGE + 5)
    engine = poisoned(model, bundle, kv_cache=form, enable_prefix_caching=True)
    first, twin = run(engine, *[(ids, greedy(4, logprobs=0))] * 2)
    assert (first[0].cached_tokens, twin[0].cached_tokens) == (0, 3 * PAGE)
    assert [o.logprob.value for o in twin] == pytest.approx([o.logprob.value for o in first], abs=1e-4)
    assert len(logprobs_of(engine, ids)) == len(ids) - 1
    assert (engine.stats().prefix_hits, engine.stats().prefix_queries) == (3 * PAGE, 3 * len(ids))


@pytest.mark.parametrize("form", ["aqua", "direct", "adaptive"])
@pytest.mark.parametrize("past_the_hit", [1, HALF_PAGE, HALF_PAGE + 1])
def test_after_a_prefix_hit_the_recent_tokens_are_exact_again(model, tiny_bundle, form, past_the_hit):
    """They are computed once more if a sampled token will see them, so a hit costs far less than compression does."""
    engine, ids = poisoned(model, tiny_bundle, kv_cache=form, enable_prefix_caching=True), prompt(PAGE + past_the_hit)
    starts, params = [], greedy(20, logprobs=0, logit_bias={7: 100})
    with watching(engine, lambda chunk, *_: chunk.request_id and starts.append(chunk.span.start)):
        first, twin = run(engine, *[(ids, params)] * 2)
    assert (twin[0].cached_tokens, starts[0]) == (PAGE, PAGE if past_the_hit > HALF_PAGE else HALF_PAGE)
    cold, hit, exact = (
        torch.tensor([o.logprob.value for o in outputs])
        for outputs in (first, twin, *run(poisoned(model), (ids, params)))
    )
    assert (hit - cold).norm() < 0.7 * (cold - exact).norm()


def test_requests_that_leave_their_records_to_the_host_score_as_they_do_alone(model, tiny_bundle):
    shared = {"via_records": True, "max_model_len": 6 * PAGE, "max_num_batched_tokens": PAGE}
    prompts, most = [prompt(4 * PAGE + 70 + i, i) for i in range(6)], {}
    for host in (0, 2**24):
        tight = poisoned(
            model,
            tiny_bundle,
            kv_cache_memory_bytes=4_400_000,
            kv_host_memory_bytes=host,
            enable_prefix_caching=True,
            **shared,
        )
        running = []
        with watching(tight, lambda *_, tight=tight, running=running: running.append(len(tight.scheduler.running))):
            results = run(tight, *[(ids, greedy(180, logprobs=0)) for ids in prompts])
        most[host] = max(running)
    assert most[2**24] > most[0]
    for ids, outputs in zip(prompts, results, strict=True):
        whole, got = (*ids, *tokens(outputs)), torch.tensor([output.logprob.value for output in outputs])
        engines = poisoned(model, tiny_bundle, **shared), poisoned(model)
        alone, exact = (logprobs_of(engine, whole)[len(ids) - 1 :] for engine in engines)
        assert (got - alone).norm() < 0.5 * (alone - exact).norm()


@pytest.fixture(scope="module")
def deep(make_model, calibrate_tiny):
    """A model whose hot copies are larger than the scratch for its records, as every real one's are."""
    folder, _ = make_model(num_hidden_layers=8, num_key_value_heads=1)
    return load_model(ModelConfig(folder)), calibrate_tiny(folder, bits=3.0)


def test_a_request_that_outgrows_the_hot_copies_goes_on_from_records(deep):
    model, bundle = deep
    engine = poisoned(model, bundle, kv_cache_memory_bytes=1_700_000, max_num_batched_tokens=PAGE)
    limit = engine.scheduler.cache.layout.hot_length
    assert PAGE < limit < engine.info.max_model_len - 20 and engine.scheduler.cache.layout.shared_blocks
    ids = prompt(limit - 10)
    (outputs,) = run(engine, (ids, greedy(30, logprobs=0)))
    exact = logprobs_of(poisoned(model), (*ids, *tokens(outputs)))[-30:]
    assert [output.logprob.value for output in outputs] == pytest.approx(exact.tolist(), abs=0.3)
    too_long = prompt(limit + 20)
    assert logprobs_of(engine, too_long).equal(
        logprobs_of(poisoned(model, bundle, kv_cache="aqua", max_num_batched_tokens=PAGE), too_long)
    )


@pytest.mark.parametrize(("family", "method"), [("mixtral", "fisher"), ("granitemoe", "paper")])
def test_models_with_experts_calibrate_and_count_their_loads(make_model, calibrate_tiny, family, method):
    folder, _ = make_model(family, **({"attention_multiplier": 0.125} if family == "granitemoe" else {}))
    bundle = calibrate_tiny(folder, method)
    assert 0 < bundle.losses["record"].kl < calibrate_tiny(folder, method, 2.0).losses["record"].kl
    engine = poisoned(load_model(ModelConfig(folder)), bundle)
    run(engine, (prompt(200), greedy(5)))
    assert [(len(layer), sum(layer)) for layer in engine.stats().expert_load] == [(8, 2 * 204)] * 2


@pytest.mark.parametrize("overlap", [False, True])
def test_a_seed_repeats_itself_and_other_seeds_differ(model, overlap):
    work = [(prompt(9), SamplingParams(20, seed=seed, ignore_eos=True)) for seed in (5, 5, 6, None, None)]
    texts = [tuple(tokens(outputs)) for outputs in run(poisoned(model, overlap=overlap), *work)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


@pytest.mark.parametrize("overlap", [False, True])
def test_an_end_of_text_stops_a_request_unless_it_is_ignored_or_early(model, overlap):
    settings = [{}, {"ignore_eos": True}, {"min_tokens": 3}, {"ignore_eos": True, "stop_token_ids": frozenset({2})}]
    engine = poisoned(model, overlap=overlap)
    results = run(engine, *[(prompt(9), SamplingParams(6, logit_bias={2: 100}, **s)) for s in settings])
    assert [(len(r), r[-1].finish) for r in results] == [(1, "stop"), (6, "length"), (4, "stop"), (1, "stop")]


def test_an_abort_frees_its_pages_at_once(model):
    engine = poisoned(model, max_num_seqs=1)
    for id in (0, 1):
        engine.add(Request(id, prompt(300), greedy(50)))
    engine.step()
    assert (engine.stats().running, engine.stats().waiting) == (1, 1)
    for id in (1, 0, 7):
        engine.abort(id)
    assert not engine.busy
    assert engine.stats().cache_usage == 0


def test_a_request_that_could_never_fit_is_refused_and_the_longest_that_can_finishes(model, tiny_bundle):
    engine = poisoned(model, tiny_bundle, kv_cache_memory_bytes=1_500_000)
    longest = engine.info.max_model_len
    assert longest < 1024
    assert "don't fit" in engine.info.summary[-1]
    with pytest.raises(InvalidRequest, match="maximum context length"):
        engine.add(Request(0, prompt(longest), greedy(1)))
    results = run(engine, (prompt(longest - 3), greedy(3)), (prompt(longest), greedy(0)))
    assert [outputs[-1].finish for outputs in results] == ["length", "length"]


def test_a_failed_step_fails_its_requests_and_not_the_engine(model):
    engine = poisoned(model)
    engine.add(Request(0, prompt(9), greedy(5)))
    with watching(engine, lambda *_: 1 / 0):
        assert [output.finish for output in engine.step()] == ["error"]
    assert len(run(engine, (prompt(9), greedy(5)))[0]) == 5


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_that_overflows_harms_no_other(model, overlap):
    engine = poisoned(model, overlap=overlap)
    alone = tokens(run(engine, (prompt(9), greedy(5)))[0])
    with watching(engine, lambda chunk, _, hidden: chunk.request_id == 0 and hidden.fill_(torch.nan)):
        spoiled, sound = run(engine, (prompt(7), greedy(5)), (prompt(9), greedy(5)))
    assert "not finite" in spoiled[-1].error
    assert tokens(sound) == alone


@pytest.mark.parametrize("form", ["exact", "aqua", "direct", "adaptive"])
@pytest.mark.parametrize(
    ("params", "overlap"), [(greedy(2), False), (greedy(2), True), (greedy(0, prompt_logprobs=0), False)]
)
def test_an_overflow_in_a_prompt_is_an_error_and_is_never_cached(tiny, tiny_bundle, form, params, overlap):
    sound = load_model(ModelConfig(tiny[0]))
    tensors = {name: tensor.clone() for name, tensor in Checkpoint(tiny[0]).items()}
    tensors["model.embed_tokens.weight"][1] = torch.inf
    model = replace(sound, decoder=Decoder(sound.decoder.spec, tensors, sound.decoder.ops))
    engine = poisoned(model, tiny_bundle, overlap, kv_cache=form, enable_prefix_caching=True)
    assert "not finite" in run(engine, ((*prompt(50), 1, *prompt(250)), params))[0][-1].error
    assert engine.scheduler.cache.pool.pages == [0, 0]


@pytest.mark.parametrize("budget", [1_700_000, 2**24])
def test_warming_up_leaves_no_trace(deep, budget):
    model, bundle = deep
    config = EngineConfig(kv_cache_memory_bytes=budget, max_num_batched_tokens=PAGE)
    warm, cold = (Engine(model, config, bundle, warm=warm) for warm in (True, False))
    assert warm.stats() == cold.stats()
    assert logprobs_of(warm, prompt(300)).equal(logprobs_of(cold, prompt(300)))


def test_overlapped_steps_generate_what_transformers_does_through_preemptions(tiny, model):
    engine = poisoned(
        model,
        overlap=True,
        kv_cache_memory_bytes=6 * PAGE * 3 * 2 * 128 * 4,
        max_num_batched_tokens=50,
        enable_prefix_caching=True,
    )
    prompts = [prompt(length, length) for length in (100, 120, 1, 127)]
    results = run(engine, *[(ids, greedy(170)) for ids in prompts])
    assert engine.stats().preemptions > 0
    for ids, outputs in zip(prompts, results, strict=True):
        want = tiny[1](torch.tensor([[*ids, *tokens(outputs)]])).logits[0]
        assert tokens(outputs) == want[len(ids) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("form", ["exact", "adaptive"])
def test_pages_that_an_overlapped_decode_fills_are_found_by_the_next_turn(model, tiny_bundle, form):
    found = []
    for overlap in (False, True):
        engine, ids = (
            poisoned(model, tiny_bundle, overlap, kv_cache=form, enable_prefix_caching=True),
            prompt(2 * PAGE - 4),
        )
        ids += tuple(tokens(run(engine, (ids, greedy(9)))[0]))
        (turn,) = run(engine, (ids, greedy(5)))
        found.append((ids, turn[0].cached_tokens, tokens(turn)))
    assert found[0] == found[1]
    assert found[0][1] == 2 * PAGE


def test_a_step_is_launched_before_the_last_one_is_read_whatever_its_requests_ask_for(model):
    def lags(params):
        engine, launched = poisoned(model, overlap=True), []
        with watching(engine, lambda chunk, state, _: launched.append(chunk.span.end - len(state.tokens))):
            run(engine, (prompt(9), params))
        return launched

    assert lags(greedy(4)) == lags(SamplingParams(4, top_p=0.5, min_tokens=4, logit_bias={7: 1})) == [0, 1, 1, 1]
    assert lags(greedy(4, frequency_penalty=1)) == lags(greedy(4, logprobs=1)) == [0, 1, 1, 1]


def test_requests_that_need_the_host_join_and_leave_an_overlapped_batch(model):
    settings = [greedy(40), greedy(9, repetition_penalty=3), greedy(7, logprobs=2), greedy(3, prompt_logprobs=1)]
    work = [(prompt(20 + 30 * i, i), params) for i, params in enumerate(settings)]
    plain, overlapped = (run(poisoned(model, overlap=o, max_num_batched_tokens=24), *work) for o in (False, True))
    assert list(map(tokens, plain)) == list(map(tokens, overlapped))
    for got, want in (
        ([o.logprob for o in overlapped[2]], [o.logprob for o in plain[2]]),
        (overlapped[3][0].prompt_logprobs, plain[3][0].prompt_logprobs),
    ):
        assert [p.value for p in got] == pytest.approx([p.value for p in want], abs=1e-4)


def test_a_request_that_is_aborted_in_flight_gives_nothing_to_the_next_with_its_id(model):
    engine = poisoned(model, overlap=True, enable_prefix_caching=True)
    want = tokens(run(poisoned(model), (prompt(9), greedy(5)))[0])
    engine.add(Request(0, prompt(PAGE + 5, 1), greedy(50)))
    assert engine.step() == []
    engine.abort(0)
    assert not engine.busy
    assert tokens(run(engine, (prompt(9), greedy(5)))[0]) == want


def test_a_failed_step_also_fails_the_requests_that_were_in_flight_and_no_others(model):
    engine = poisoned(model, overlap=True, max_num_seqs=2)
    for id, count in enumerate((1, 5, 2)):
        engine.add(Request(id, prompt(9), greedy(count)))
    engine.step()
    with watching(engine, lambda *_: 1 / 0):
        assert sorted((output.id, output.finish) for output in engine.step()) == [(0, "error"), (1, "error")]
    assert [(output.id, output.finish) for output in engine.run([])] == [(2, None), (2, "length")]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_reports_its_prompts_progress_and_goes_on_through_a_reset(model, overlap):
    def outputs(resets):
        engine = poisoned(model, overlap=overlap, max_num_batched_tokens=100, enable_prefix_caching=True)
        engine.add(Request(0, prompt(250), greedy(9, reports_progress=True)))
        found = [output for _ in range(6) for output in engine.step()]
        found += engine.reset_prefix_cache(disk=False) if resets else []
        return [(output.progress, output.token) for output in (*found, *engine.run([]))]

    assert outputs(True) == outputs(False)
    assert outputs(False)[:2] == [(100, None), (200, None)] and len(outputs(False)) == 11
