"""Every tile that tuning may choose, where the other tests meet only the one that serves untuned."""

import pytest
import torch
import torch.nn.functional as F

from aquaserve.kernels.check.quantized import QuantizedCase, random_weight
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import ExpertInput, Selector
from aquaserve.kernels.quantized import Grid, QuantizedWeight


def weights(grid, inputs, *rows):
    rng = torch.Generator().manual_seed(0)
    if grid is None:
        weight = (torch.randn(*rows, inputs, generator=rng) / inputs**0.5).bfloat16()
        return weight, weight.float()
    weight = random_weight(QuantizedCase(grid, 32, zeros=True, inputs=inputs), torch.bfloat16, rng, *rows)
    return weight, weight.dense(torch.float32)


def each_dense_tile(backend, grid):
    from aquaserve.kernels.triton import few_rows

    (weight, plain), results = weights(grid, 1120, 40), []
    matrix, gain = backend.pack(weight), torch.linspace(0.5, 2, 1120).to(backend.device, torch.bfloat16)
    for rows in few_rows.CANDIDATES:
        x = torch.randn(rows // 2 + 1, 1120, generator=torch.Generator().manual_seed(1)).bfloat16()
        want = F.rms_norm(x.float(), gain.shape, gain.float().cpu(), 1e-5) @ plain.T
        for tile in few_rows.candidates(rows, matrix):
            got = few_rows.linear(tile, x.to(backend.device), gain, 1e-5, matrix, None, 1.0).cpu()
            results.append(CheckResult(str(tile), relative_error(got, want), rounding_limit(torch.bfloat16)))
    return results


def each_experts_tile(backend, grid):
    from aquaserve.kernels.triton import grouped

    (weight, plain), results = weights(grid, 288, 2, 32), []
    x, matrix = torch.randn(19, 288, generator=torch.Generator().manual_seed(1)).bfloat16(), backend.pack(weight)
    choice = backend.select(x[:, :2].to(backend.device), Selector(2, 1, False, True))
    dispatch = backend.dispatch(choice, torch.zeros(2, dtype=torch.int64, device=backend.device))
    want = (plain[choice.experts.flatten().cpu()] @ x.float()[..., None])[..., 0]
    for tile in (tile for load in grouped.LOADS for tile in grouped.candidates(load, matrix)):
        got = grouped.grouped_linear(tile, x.to(backend.device), matrix, dispatch, ExpertInput.TOKEN).cpu()
        results.append(CheckResult(str(tile), relative_error(got, want), rounding_limit(torch.bfloat16)))
    return results


@pytest.mark.parametrize("grid", [None, Grid.INT4])
@pytest.mark.parametrize("check", [each_dense_tile, each_experts_tile])
def test_every_tile_gives_the_product(passes, check, grid):
    passes(check, grid)


def unpacked_codes(backend, grid, dtype, codes):
    """A layer's weights, as it multiplies rows of the identity by them."""
    matrix = backend.pack(QuantizedWeight(grid, codes, torch.ones(len(codes), 1), 32, dtype))
    return backend.linear(torch.eye(32, dtype=dtype, device=backend.device), matrix).T.float().cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("grid", Grid, ids=lambda grid: grid.name)
def test_every_code_is_unpacked_exactly_at_every_place_in_a_word(run, grid, dtype):
    codes = ((torch.arange(256)[:, None] + 3 * torch.arange(32)) % (1 << grid.bits)).to(torch.uint8)
    codes[grid.values(codes).isnan()] = 0
    assert run(unpacked_codes, grid, dtype, codes).equal(grid.values(codes))
