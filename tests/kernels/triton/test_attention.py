import pytest
import torch

from aquaserve.kernels.check.cache import Case, check_exact
from aquaserve.kernels.layout import Heads, Segment, Worklist
from aquaserve.paging import PAGE


def heads(queries, kv, size, dtype):
    return Heads(queries, kv, size, size**-0.5, dtype)


@pytest.mark.parametrize(
    "shape",
    [
        (8, 2, 128, torch.bfloat16),
        (9, 3, 64, torch.float32),
        (7, 1, 128, torch.float16),
        (3, 3, 64, torch.float16),
        (20, 1, 64, torch.float32),
    ],
    ids=str,
)
def test_prefill_and_decode_in_one_step_match_the_reference(passes, shape):
    spans = (0, 1), (0, PAGE + 5), (PAGE - 1, 1), (PAGE - 3, 40), (PAGE, 1), (2 * PAGE + 17, 2)
    passes(check_exact, Case(heads(*shape), spans))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_long_contexts_are_split_and_merged_beside_short_ones(passes, dtype):
    spans = (3, 1), (41 * PAGE + 9, 1), (9 * PAGE + 100, 50), (8 * PAGE, 1), (4 * PAGE + 1, 1)
    passes(check_exact, Case(heads(3, 1, 64, dtype), spans, layers=1))


def check_replayed(backend, case):
    """Plans each launch for contexts of at most 6 pages, as a graph recorded earlier in a decode would have."""
    attend = backend.attend_exact

    def replayed(q, pages, segments, layer, into):
        stale = Worklist(Segment, len(segments), backend.device).fill(segments.rows())
        stale.data = segments.data
        stale.host[:, 2] = stale.host[:, 2].clip(max=6 * PAGE)
        attend(q, pages, stale, layer, into)

    backend.attend_exact = replayed
    return check_exact(backend, case)


def test_a_launch_stays_right_when_contexts_outgrow_its_plan(passes):
    passes(check_replayed, Case(heads(4, 1, 64, torch.float32), ((19 * PAGE + 3, 1), (7, 1)), layers=1))
