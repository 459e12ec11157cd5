from dataclasses import fields

import pytest
import torch
import transformers

from aquaserve.engine import device_sampler
from aquaserve.kv_cache.block_pool import Span
from aquaserve.scheduler.scheduler import Chunk
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker.request import Request, SamplingParams

LOGITS = torch.randn(24, generator=torch.Generator().manual_seed(0))


def chunk(params, generated=0):
    """Of a prompt of one token, with none of its output on the host."""
    return Chunk(Sequence(Request(0, (0,), params), frozenset({2})), Span(0, 1 + generated, b"", b"", (), ()), True)


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.3}, {"temperature": 2.0, "top_k": 9, "top_p": 0.7}, {"top_p": 0.0}],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_leaves(settings):
    params, draws, scores = SamplingParams(seed=1, **settings), 4000, LOGITS[None]
    for warper in (
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.TopKLogitsWarper(params.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ):
        scores = warper(None, scores)
    want = scores[0].softmax(0)
    tokens = device_sampler.sample(LOGITS.expand(draws, -1), [chunk(params, index) for index in range(draws)])
    got = tokens.bincount(minlength=len(LOGITS)) / draws
    assert ((got - want).abs() <= 4.5 * (want * (1 - want) / draws).sqrt()).all()


def test_a_row_draws_alike_alone_and_beside_any_others():
    settings = [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}, {"temperature": 1e300}, {"top_k": 10**30}]
    chunks = [chunk(SamplingParams(seed=seed, **settings[seed % 6])) for seed in range(60)]
    alone = [int(device_sampler.sample(LOGITS[None], [one])) for one in chunks]
    assert device_sampler.sample(LOGITS.expand(60, -1), chunks).tolist() == alone
    assert set(alone[1::6]) == {int(LOGITS.argmax())}


def test_a_bias_counts_and_an_end_is_held_back_by_position_without_changing_the_logits():
    params, logits = SamplingParams(9, 0, logit_bias={2: 100, 5: 50}, min_tokens=3), LOGITS.repeat(2, 1)
    assert device_sampler.sample(logits, [chunk(params, 2), chunk(params, 3)]).tolist() == [5, 2]
    assert logits.equal(LOGITS.repeat(2, 1))


@pytest.mark.parametrize("params", [SamplingParams(temperature=0), SamplingParams(top_p=0.5)])
def test_logits_that_are_not_numbers_fail_their_own_row(params):
    logits = LOGITS.repeat(4, 1)
    logits[0, 3], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    *spoiled, sound = device_sampler.sample(logits, [chunk(params)] * 4).tolist()
    assert spoiled == [-1] * 3
    assert sound >= 0


def test_it_never_reads_a_tensor():
    chunks = [chunk(SamplingParams(top_k=3, top_p=0.5, logit_bias={1: 1})), chunk(SamplingParams(temperature=0))]
    assert device_sampler.sample(torch.empty(2, 24, device="meta"), chunks).shape == (2,)


def test_every_setting_is_applied_here_or_keeps_a_request_on_the_host():
    applied = {"temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "min_tokens", "stop_token_ids"}
    no_part_of_a_draw = {"max_tokens", "ignore_eos", "logprobs", "prompt_logprobs", "cache_salt"}
    others = {field.name for field in fields(SamplingParams)} - applied - no_part_of_a_draw
    assert [name for name in others if device_sampler.takes(SamplingParams(**{name: 2}))] == []
