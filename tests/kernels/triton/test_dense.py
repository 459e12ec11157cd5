import pytest
import torch

from aquaserve.kernels.check.dense import check_dense


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 128, 16), (37, 86, 75), (3, 600, 70), (17, 4100, 2100)])
def test_the_decoders_operations_match_the_reference(passes, dtype, tokens, inputs, outputs):
    passes(check_dense, dtype, tokens, inputs, outputs)
