import random
from functools import partial

import pytest
import torch
import transformers as hf

from aquaserve.kernels.choose import choose_backend
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.worker.logprobs import PendingLogprobs
from aquaserve.worker.request import SamplingParams
from aquaserve.worker.sampler import Sampler
from tests.worker import sampling

LOGITS = 2 * torch.randn(40, generator=torch.Generator().manual_seed(0))
DRAWS = 6000


@pytest.fixture(params=["C++", "torch"])
def sample(request):
    return partial(sampling.sample, ops=choose_backend("cpu") if request.param == "C++" else sampling.REFERENCE)


def sequence(prompt=(0,), eos=(), **params):
    return sampling.Drawing(prompt, SamplingParams(max_tokens=99, **params), eos, len(LOGITS))


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_p": 0.3, "temperature": 9.0},
        {"min_p": 0.2},
        {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
        {"repetition_penalty": 3.0},
    ],
)
def test_draws_follow_the_distribution_of_transformers_processors(sample, params):
    settings, prompt = SamplingParams(**params), tuple(range(0, 40, 2))
    want = LOGITS[None].clone()
    for processor in (
        hf.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        hf.TemperatureLogitsWarper(settings.temperature),
        hf.TopKLogitsWarper(settings.top_k or 40),
        hf.TopPLogitsWarper(settings.top_p),
        hf.MinPLogitsWarper(settings.min_p),
    ):
        want = processor(torch.tensor([prompt]), want)
    chances = want[0].softmax(0)
    tokens = sample(LOGITS.repeat(DRAWS, 1), [sequence(prompt, seed=seed, **params) for seed in range(DRAWS)])
    counts = torch.bincount(torch.tensor(tokens), minlength=40)
    assert counts[chances == 0].sum() == 0
    assert ((counts - DRAWS * chances).abs() <= 4 * (DRAWS * chances).sqrt() + 1).all()


def test_a_seeded_draw_does_not_depend_on_its_batch(sample):
    settings = [{"top_p": 0.4, "temperature": 5.0}, {"temperature": 0.0}, {"top_k": 3}, {}, {"min_p": 0.1}]
    sequences = [sequence(seed=seed, **settings[seed % 5]) for seed in range(60)]
    assert sample(LOGITS.repeat(60, 1), sequences) == [sample(LOGITS[None], [one])[0] for one in sequences]


@pytest.mark.parametrize(
    "params",
    [{"temperature": 0}, {"temperature": 1e-300}, {"top_p": 0.0}, {"top_p": 1e-40}, {"top_k": 1}, {"min_p": 1.0}],
)
def test_extreme_settings_act_as_greedy(sample, params):
    assert set(sample(LOGITS.repeat(50, 1), [sequence(seed=s, **params) for s in range(50)])) == {int(LOGITS.argmax())}


def test_extreme_settings_never_draw_a_banned_token(sample):
    params = {"temperature": 1e308, "top_k": 10**30, "repetition_penalty": 1e-320, "min_tokens": 1, "eos": range(30)}
    sequences = [sequence(seed=seed - 2**70, **params) for seed in range(300)]
    assert set(sample(LOGITS.repeat(300, 1), sequences)) == set(range(30, 40))


def test_penalties_count_the_output_and_leave_the_logits_alone(sample):
    logits = torch.tensor([[3.0, 2.0, 0.0]])

    def greedy(**params):
        one = sequence(prompt=(1, 1, 1), temperature=0, **params)
        one.append(0), one.append(0)
        return sample(logits, [one])[0]

    assert [greedy(presence_penalty=0.9), greedy(presence_penalty=1.1)] == [0, 1]
    assert [greedy(frequency_penalty=0.4), greedy(frequency_penalty=0.6)] == [0, 1]
    assert greedy(presence_penalty=1.1, repetition_penalty=1.01) == 1  # the prompt is not counted as output
    assert greedy(logit_bias={2: 3.5}) == 2
    assert logits.tolist() == [[3, 2, 0]]


def test_logits_that_are_not_numbers_spoil_only_their_own_row(sample):
    logits = LOGITS.repeat(3, 1)
    logits[0, 7], logits[2, 7] = torch.nan, torch.inf
    tokens = sample(logits, [sequence(seed=1) for _ in range(3)])
    assert tokens == [-1, sample(LOGITS[None], [sequence(seed=1)])[0], -1]


def test_logprobs_are_finite_and_each_row_gets_its_own_number():
    first, second = PendingLogprobs(
        torch.tensor([[0.0, -torch.inf, 0.0], [1.0, 2.0, 3.0]]), torch.tensor([1, 0]), [0, 20]
    ).wait()
    assert (first.value, first.top) == (-9999, ())
    assert [token for token, _ in second.top] == [2, 1, 0]
    assert second.value == second.top[2][1] == pytest.approx(-2.4076, abs=1e-4)


def test_an_end_is_held_back_until_the_output_is_long_enough(sample):
    one = sequence(eos={2}, temperature=0, logit_bias={2: 100, 5: 50}, min_tokens=3)
    for _ in range(4):
        one.append(*sample(LOGITS[None], [one]))
    assert one.tokens[1:] == [5, 5, 5, 2]


def test_no_setting_makes_it_read_the_device():
    settings = {"top_k": 3, "top_p": 0.5, "logit_bias": {1: 1}, "repetition_penalty": 2}, {"temperature": 0}
    logits, states = torch.empty(2, 24, device="meta"), [sequence(**one).state for one in settings]
    assert Sampler(ReferenceBackend(logits.device), 24, 2).sample(logits, states).shape == (2,)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_counts_kept_from_draw_to_draw_equal_those_made_afresh_also_when_requests_take_turns(kernels):
    ops, rng = choose_backend(kernels), random.Random(0)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3}
    drawings, sampler = [sequence((seed, 9, 9), seed=seed, **penalties) for seed in range(5)], Sampler(ops, 40, 3)
    for _ in range(60):
        batch = rng.sample(drawings, rng.randint(1, 3))
        logits = LOGITS.repeat(len(batch), 1)
        tokens = sampler.sample(logits, [one.state for one in batch]).tolist()
        assert tokens == sampling.sample(logits, batch, ops)
        for one, token in zip(batch, tokens, strict=True):
            one.append(token)


def test_a_seed_draws_on_a_cpu_what_it_did_in_the_first_release():
    drawing, ops = sequence(seed=7, temperature=1.5, top_p=0.9), choose_backend("cpu")
    for _ in range(8):
        drawing.append(*sampling.sample(LOGITS[None], [drawing], ops))
    assert drawing.tokens[1:] == [18, 32, 39, 32, 23, 28, 30, 23]
