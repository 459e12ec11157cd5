import pytest
import torch

from aquaserve.kernels.check.recurrent import check_recurrent
from aquaserve.kernels.layout import Recurrence


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (Recurrence(True, 1, 2, 32, 64), torch.float32),
        (Recurrence(True, 1, 2, 16, 32), torch.bfloat16),
        (Recurrence(False, 1, 2, 16, 32), torch.bfloat16),
        (Recurrence(False, 1, 3, 16, 32), torch.float16),
    ],
    ids=str,
)
def test_recurrent_kernels_match_the_reference(passes, shape, dtype):
    passes(check_recurrent, shape, dtype, 45 if dtype == torch.bfloat16 else 21)
