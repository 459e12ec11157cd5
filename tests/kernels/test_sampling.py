import pytest
import torch

from aquaserve.kernels.check.sampling import check_sampling, make_draws
from aquaserve.kernels.cpu.backend import INSTRUCTION_SETS, CpuBackend
from aquaserve.kernels.reference.backend import ReferenceBackend
from tests.kernels.drawing import FILTERS, alone_and_together, draw, surprise, tokens_of_broken_rows


@pytest.fixture(params=["reference", *INSTRUCTION_SETS])
def backend(request):
    backend = ReferenceBackend(torch.device("cpu")) if request.param == "reference" else CpuBackend(2, request.param)
    with backend.exclusive():
        yield backend


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_from_a_vocabulary_of_many_buckets_follow_its_weights(backend, filters):
    assert surprise(backend, 1003, 20_000, filters) < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_token_does_not_depend_on_its_batch(backend, dtype):
    alone, together = alone_and_together(backend, dtype)
    assert alone == together


def test_a_row_whose_logits_are_not_numbers_gives_minus_one(backend):
    assert tokens_of_broken_rows(backend) == [[-1, -1, -1, 2]] * 2


@pytest.mark.parametrize("vocab", [32, 1003])
def test_penalties_and_masks_match_the_reference(backend, vocab):
    assert [result for result in check_sampling(backend, vocab) if not result.passed] == []


def test_a_count_stops_at_its_most(backend):
    counts = torch.tensor([[2**15 - 3, 0]], dtype=torch.int16)
    for _ in range(2):
        backend.sample(torch.tensor([[1.0, 0]]), make_draws(backend.device, 1, temperature=0, counts=0), counts)
    assert counts.tolist() == [[2**15 - 1, 0]]


def test_the_reference_never_reads_the_device():
    meta = torch.device("meta")  # its tensors have no values to read
    tokens = draw(ReferenceBackend(meta), torch.empty(2, 50, device=meta), temperature=[0, 1], top_p=0.9, top_k=5)
    assert (tokens.shape, tokens.dtype, tokens.device) == ((2,), torch.int32, meta)
