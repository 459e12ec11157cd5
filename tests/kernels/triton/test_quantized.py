from dataclasses import replace

import pytest
import torch

from aquaserve.kernels.check.quantized import QuantizedCase, check_quantized, usual_cases
from aquaserve.kernels.quantized import Grid

CASES = [*usual_cases(experts=3), QuantizedCase(Grid.FP8, 128, inputs=320), QuantizedCase(Grid.INT4, 0, inputs=86)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.grid.name}-{case.group}")
def test_quantized_products_match_the_reference(passes, case):
    passes(check_quantized, torch.bfloat16, replace(case, tokens=(1, 7, 70)))


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float16, 257), (torch.float32, 17)], ids=str)
def test_weights_written_out_for_many_rows_match_the_reference(passes, dtype, tokens):
    passes(check_quantized, dtype, replace(usual_cases()[1], tokens=(tokens,)))
