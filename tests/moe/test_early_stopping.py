"""Early stopping chooses as the plain product does. The Triton kernels run `check_choices` in kernels/triton."""

from functools import cache

import pytest
import torch

from aquaserve.kernels.check.result import CheckResult
from aquaserve.kernels.cpu.backend import CpuBackend
from aquaserve.kernels.layout import Selector
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.layers.early_stopping import stop_early
from aquaserve.models.layers.feed_forward import RoutedMoE
from aquaserve.moe import AoEConfig, AoEForCausalLM
from aquaserve.moe.convert import REST_SCALE
from aquaserve.moe.distil import distil

D, LOW, EXPERTS, ACTIVE = 64, 25, 12, 3
REFERENCE = ReferenceBackend(torch.device("cpu"))


def inputs(count):
    x = torch.randn(count, D)
    x[:, -1] += 6
    return x


def random(selector):
    return torch.randn(EXPERTS, LOW, D) / D**0.5, inputs(200), 1.0


def decaying(selector):
    """Its leading singular vectors are none of its rows."""
    turns = torch.linalg.qr(torch.randn(EXPERTS, LOW, LOW)).Q
    return turns @ (random(selector)[0] * 0.4 ** torch.arange(LOW)[:, None]), inputs(200), 1.0


def converted(selector):
    router, gate_up, out = (torch.randn(EXPERTS, *shape) / D**0.5 for shape in ((D,), (2 * LOW - 2, D), (D, LOW - 1)))
    matrices = REFERENCE.pack(router), REFERENCE.pack(gate_up, gated=True), REFERENCE.pack(out)
    routed = RoutedMoE(REFERENCE, selector, torch.zeros(EXPERTS), *matrices)
    return distil(routed, inputs(1024), LOW).w_down, inputs(200), REST_SCALE


def tied(selector):
    """Whole numbers, whose sums are exact. Many norms are equal, and many others differ only past the first column."""
    w_down = torch.zeros(EXPERTS, LOW, D)
    w_down[:, 0, :4] = torch.randint(0, 2, (EXPERTS, 4))
    w_down[:, 1, 4:8] = torch.randint(0, 2, (EXPERTS, 4))
    w_down[5], w_down[7] = w_down[2], 0
    x = torch.randint(0, 3, (200, D)).float()
    x[0] = 0
    return w_down, x, 2.0**-6


@cache
def _trained():
    shape = {"hidden_size": D, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 50, "d_wide": 32}
    model = AoEForCausalLM(AoEConfig(**shape, num_experts=EXPERTS, num_experts_per_tok=ACTIVE, d_low=LOW)).train()
    optimizer, ids = torch.optim.AdamW(model.parameters(), 3e-2, weight_decay=1.0), torch.randint(50, (4, 32))
    for _ in range(40):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.model.layers[0].mlp.w_down.detach()


def trained(selector):
    return _trained(), inputs(200), 1.0


def check_choices(backend, weights, renormalize, dtype, seed=0, tokens=200):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        w_down, x, rest_scale = weights(Selector(EXPERTS, ACTIVE, False, renormalize))
    selector = Selector(EXPERTS, ACTIVE, True, renormalize, rest_scale=rest_scale)
    w_down, x = w_down.to(dtype), x[:tokens].to(dtype).to(backend.device, backend.activation_dtype(dtype))
    early = stop_early(backend, w_down, selector, backend.pack, worthwhile=2)
    _, got = early.choose(backend, x, selector)
    want = backend.select(backend.linear(x, backend.pack(w_down.flatten(0, 1))), selector)
    survived = float(1 - early.survivals[-1] / early.survivals.sum())
    few = weights is converted or (renormalize and weights in (decaying, tied))
    return [
        CheckResult("experts", float((got.experts != want.experts).sum()), 0),
        CheckResult("shares", float((got.shares / want.shares - 1).abs().max()), 1e-3 if dtype.itemsize == 2 else 1e-4),
        CheckResult("survivors", survived, 0.5 if few else 1),
    ]


@pytest.mark.parametrize("backend", [lambda: REFERENCE, lambda: CpuBackend(2)], ids=["reference", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("weights", [random, decaying, converted, trained, tied])
def test_early_stopping_chooses_the_same_experts_with_the_same_shares(weights, renormalize, dtype, backend):
    for seed in range(4):
        results = check_choices(backend(), weights, renormalize, dtype, seed)
        assert [result for result in results if not result.passed] == []


def test_where_the_bounds_would_stop_few_experts_the_plain_product_serves():
    selector = Selector(EXPERTS, ACTIVE, True, True)
    torch.manual_seed(0)
    assert stop_early(REFERENCE, random(selector)[0], selector, REFERENCE.pack) is None
    assert stop_early(REFERENCE, decaying(selector)[0], selector, REFERENCE.pack) is not None
    for w_down in (torch.ones(EXPERTS, 1, D), torch.full((EXPERTS, LOW, D), torch.nan), torch.zeros(EXPERTS, LOW, D)):
        assert stop_early(REFERENCE, w_down, selector, REFERENCE.pack) is None
