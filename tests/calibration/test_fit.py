import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file

from aquaserve.calibration.fit import DROPPED_ERROR, allocate, components
from aquaserve.calibration.fit_hot import allocate_widths
from aquaserve.calibration.grids import higgs, lloyd_max
from aquaserve.kernels.reference.quantize import nearest


def test_lloyd_max_grids_have_the_errors_that_max_published():
    assert [lloyd_max(width)[1] for width in range(1, 6)] == pytest.approx(
        [0.3634, 0.1175, 0.03454, 0.009497, 0.002499], 0.01
    )
    assert lloyd_max(2)[0].tolist() == pytest.approx([-1.510, -0.4528, 0.4528, 1.510], abs=1e-3)


@pytest.mark.parametrize("width", [4, 6, 8])
def test_a_grid_in_two_dimensions_beats_two_in_one(width):
    x = torch.randn(50_000, 2, generator=torch.Generator().manual_seed(0))
    assert (x - higgs(width)[nearest(x, higgs(width))]).square().mean() < 0.95 * lloyd_max(width // 2)[1]


def test_bits_go_where_an_exhaustive_search_would_put_them():
    costs, errors = [90.0, 7.0, 1.0, 0.01], [DROPPED_ERROR] + [1 / (1 - lloyd_max(w)[1]) - 1 for w in range(1, 9)]
    for bits in (0, 3, 6, 9, 20, 32):
        choices = [widths for widths in itertools.product(range(9), repeat=4) if sum(widths) == bits]
        best = min(choices, key=lambda widths: sum(cost * errors[w] for cost, w in zip(costs, widths, strict=True)))
        assert tuple(allocate(torch.tensor(costs), bits).tolist()) == best


def test_components_are_white_invertible_and_sorted():
    a, b = torch.randn(2, 9, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    costs, forth, back = components(a @ a.T, b @ b.T)
    assert torch.allclose(forth.T @ a @ a.T @ forth, torch.eye(9).double(), atol=1e-9)
    assert torch.allclose(forth @ back, torch.eye(9).double(), atol=1e-9)
    assert torch.allclose(costs, (back @ b @ b.T @ back.T).diagonal(), rtol=0.3)
    assert (costs.diff() <= 0).all()


def record_bits(bundle):
    last = bundle.codes[-1].values
    return 8 * (last.offset + last.nbytes) / (128 * len(bundle.codes) * 2 * 128)  # tokens, layers, halves and channels


def test_more_bits_lose_less_and_each_budget_is_met(tiny, calibrate_tiny):
    bundles = [calibrate_tiny(tiny[0], bits=bits) for bits in (1.0, 2.3, 8.0)]
    assert all(bundle.bits - 0.03 < record_bits(bundle) <= bundle.bits for bundle in bundles)
    low, middle, high = (bundle.losses["record"].kl for bundle in bundles)
    assert low / 2 > middle > 5 * abs(high)


def test_outliers_in_the_keys_cost_nothing(make_model, calibrate_tiny):
    """Scaling a RoPE pair up in the keys and down in the queries leaves the model as it was."""
    folder, _ = make_model()
    before = calibrate_tiny(folder, bits=2.5).losses
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if "k_proj" in name or "q_proj" in name:
            tensor[5::32] *= 200 if "k_proj" in name else 1 / 200
    save_file(tensors, folder / "model.safetensors")
    after = calibrate_tiny(folder, bits=2.5).losses
    assert all(after[path].kl < 1.2 * before[path].kl for path in ("record", "hot", "rebuilt"))


def test_a_huge_bias_in_the_keys_costs_little(make_model, calibrate_tiny):
    """As in Qwen2: on the slowest RoPE pairs, where it is nearly the same for all keys."""
    losses = []
    for bias in (0, 300):
        folder, _ = make_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        for name, tensor in tensors.items():
            if name.endswith("k_proj.bias"):
                tensor[31::32] += bias
        save_file(tensors, folder / "model.safetensors")
        losses.append(calibrate_tiny(folder, bits=1.5).losses)  # any wider, and a record loses too little to compare
    assert all(losses[1][path].kl < 1.5 * losses[0][path].kl for path in ("record", "hot", "rebuilt"))


def test_hot_widths_go_where_errors_cost_most():
    costs = torch.tensor([1, 1000, 30, 1e-3])
    assert [allocate_widths(costs, mean).tolist() for mean in (1, 2.5, 3.5, 4, 5.5, 8)] == [
        [2, 2, 2, 2], [2, 4, 2, 2], [2, 8, 2, 2], [2, 8, 4, 2], [4, 8, 8, 2], [8, 8, 8, 8],
    ]  # fmt: skip
