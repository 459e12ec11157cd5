import random

import pytest
import torch

from aquaserve.kernels.cpu.backend import INSTRUCTION_SETS, CpuBackend
from aquaserve.kernels.layout import Draw
from aquaserve.kernels.reference.backend import ReferenceBackend

GREEDY = Draw(0, 0.0, 1.0, 0.0, 0)


@pytest.fixture(params=["reference", *INSTRUCTION_SETS])
def backend(request):
    backend = ReferenceBackend(torch.device("cpu")) if request.param == "reference" else CpuBackend(2, request.param)
    with backend.exclusive():
        yield backend


def seeds(count):
    rng = random.Random(0)
    return [rng.getrandbits(64) for _ in range(count)]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (300, 1.0), (0, 0.8)])
def test_draws_from_a_vocabulary_of_many_buckets_follow_its_weights(backend, top_k, top_p):
    logits, draws = 2 * torch.randn(1003, generator=torch.Generator().manual_seed(0)), 20_000
    logits[-1] = logits[300] = 7
    chances, order = logits.softmax(0).sort(descending=True)
    chances[(chances.cumsum(0) - chances >= top_p) | (torch.arange(1003) >= (top_k or 1003))] = 0
    expected = torch.zeros(1003).scatter(0, order, draws * chances / chances.sum())
    mixes_seeds = isinstance(backend, CpuBackend)  # the default sampler takes a seed's top bits as they are
    settings = [Draw(seed, 1.0, top_p, 0.0, top_k) for seed in (range if mixes_seeds else seeds)(draws)]
    tokens = backend.sample(logits.expand(draws, -1), settings)
    counts = torch.bincount(tokens, minlength=1003)
    assert counts[expected == 0].sum() == 0
    surprise = ((counts - expected) / expected.sqrt())[expected > 5]
    assert surprise.abs().max() < 5
    assert surprise.square().mean() < 1 + 4 * (2 / len(surprise)) ** 0.5
    assert backend.sample(logits[None], [GREEDY]).tolist() == [int(logits.argmax())]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_token_does_not_depend_on_its_batch(backend, dtype):
    logits = torch.randn(12, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    settings = [(0.0, 1.0, 0.0, 0), (1.0, 1.0, 0.0, 0), (0.7, 0.5, 0.0, 0), (2.0, 1.0, 0.2, 40)] * 3
    draws = [Draw(seed, *rest) for seed, rest in zip(seeds(12), settings, strict=True)]
    before, together = logits.clone(), backend.sample(logits, draws)
    assert together.dtype == torch.int32
    assert together.tolist() == [int(backend.sample(row[None], [d])) for row, d in zip(logits, draws, strict=True)]
    assert torch.equal(logits, before)


@pytest.mark.parametrize("draw", [GREEDY, Draw(2**64 - 1, 1.0, 0.9, 0.0, 2)])
def test_a_row_whose_logits_are_not_numbers_gives_minus_one(backend, draw):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3, [-torch.inf, -torch.inf, 1]])
    assert backend.sample(logits, [draw] * 4).tolist() == [-1, -1, -1, 2]


def test_the_default_sampler_never_reads_the_device():
    meta = torch.device("meta")  # its tensors have no values to read
    tokens = ReferenceBackend(meta).sample(torch.empty(2, 50, device=meta), [GREEDY, Draw(1, 1.0, 0.9, 0.1, 5)])
    assert (tokens.shape, tokens.dtype, tokens.device) == ((2,), torch.int32, meta)
