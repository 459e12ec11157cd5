import pytest
import torch

from aquaserve.kernels.check.sampling import check_sampling
from tests.kernels.drawing import FILTERS, alone_and_together, draw, surprise, tokens_of_broken_rows

ON_GPU = torch.cuda.is_available()


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_distribution_of_transformers_filters(run, filters):
    assert run(surprise, *((128256, 20_000) if ON_GPU else (400, 100)), filters) < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_penalties_masks_and_certain_draws_match_the_reference(passes, dtype):
    passes(check_sampling, 5003, dtype)


def test_a_rows_token_does_not_depend_on_its_batch(run):
    alone, together = run(alone_and_together, torch.float16)
    assert alone == together


def test_a_row_whose_logits_are_not_numbers_gives_minus_one(run):
    assert run(tokens_of_broken_rows) == [[-1, -1, -1, 2]] * 2


def tokens_within_top_k(backend, places, k):
    """Nearly equal logits at these places, in rising order, and none anywhere else."""
    logits = torch.full((1, 128), -torch.inf)
    logits[0, places] = torch.arange(len(places)) / 100
    return set(draw(backend, logits.to(backend.device).expand(24, -1), top_k=k).tolist())


@pytest.mark.parametrize(("places", "k"), [([1, 2, 3, 5, 37, 69, 101], 3), ([5, 37], 9)])
def test_top_k_is_exact_when_the_best_share_a_column_or_are_fewer_than_k(run, places, k):
    assert run(tokens_within_top_k, places, k) == set(places[-k:])
