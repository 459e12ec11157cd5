import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.cache import CacheCase, check_records
from aquaserve.kernels.check.hot import MIXED, check_hot
from aquaserve.kernels.layout import Heads


@pytest.mark.parametrize(
    ("heads", "widths"),
    [
        (Heads(8, 2, 128, 128**-0.5, torch.bfloat16), MIXED),
        (Heads(9, 3, 64, 0.125, torch.float32), (4, 2)),
        (Heads(7, 1, 128, 128**-0.5, torch.float16), (2, 8)),
    ],
    ids=["every width", "4 and 2 bits", "2 and 8 bits"],
)
def test_hot_copies_match_the_reference(passes, heads, widths):
    passes(check_hot, CacheCase(heads), widths)


def test_long_hot_contexts_are_split_and_merged(passes):
    passes(
        check_hot, CacheCase(Heads(3, 1, 64, 0.125, torch.float16), ((9 * PAGE + 2, 1), (5 * PAGE + 9, 30)), layers=1)
    )


@pytest.mark.parametrize("heads", [Heads(3, 3, 64, 0.125, torch.float32), Heads(1, 1, 128, 0.1, torch.bfloat16)])
def test_a_rebuilt_page_expands_as_in_the_reference(passes, heads):
    passes(check_records, CacheCase(heads, ((2 * PAGE, 1),)))
