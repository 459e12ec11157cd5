import pytest
import torch
import torch.nn.functional as F

from aquaserve.kernels.layout import Selector
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.kernels.reference.experts import select
from aquaserve.models.layers.feed_forward import RoutedMoE
from aquaserve.moe.distil import distil
from aquaserve.moe.factorize import Expert, factorize
from aquaserve.moe.refit import refit
from aquaserve.moe.seed import seed_columns

D, FFN, D_LOW, EXPERTS = 48, 24, 12, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs(count=4096):
    """Like a trained model's: some directions vary far more than others, and one is nearly constant."""
    x = torch.randn(count, D) * torch.logspace(0.5, -1, D)
    x[:, -1] += 4
    return x


def matrix(*shape):
    return torch.randn(shape) / shape[-1] ** 0.5


def loss(expert, gate_up, out):
    """The squared error of an expert's output on fresh inputs, over the output's own square."""
    x = inputs(20000)
    gate, up = (x @ gate_up.T).chunk(2, 1)
    wanted = (F.silu(gate) * up) @ out.T
    found = (F.silu(x @ expert.w_down.T @ expert.w_up.T) * (x @ expert.w_p.T)) @ expert.w_o.T
    return ((found - wanted).square().sum() / wanted.square().sum()).item()


def test_factorizing_for_the_inputs_loses_far_less_than_truncating_the_weights():
    gate_up, out, x = matrix(2 * FFN, D), matrix(D, FFN), inputs()
    left, values, right = torch.linalg.svd(gate_up[:FFN], full_matrices=False)
    truncated = Expert(right[:D_LOW], (left * values)[:, :D_LOW], gate_up[FFN:], out)
    factorized = factorize(gate_up, out, matrix(D), x, torch.ones(len(x)), D_LOW)
    assert loss(factorized, gate_up, out) < loss(truncated, gate_up, out) / 2


def test_refitting_the_output_recovers_some_of_what_the_gate_lost():
    gate_up, out, x = matrix(2 * FFN, D), matrix(D, FFN), inputs()
    gate_up[FFN:] += gate_up[:FFN]  # training correlates a neuron's two inputs
    factorized = factorize(gate_up, out, matrix(D), x, torch.ones(len(x)), 6)
    assert loss(refit(factorized, gate_up, x, torch.ones(len(x))), gate_up, out) < 0.97 * loss(factorized, gate_up, out)


def test_w_p_makes_up_for_some_of_what_the_gate_lost():
    gate_up, out, x = matrix(2 * FFN, D), matrix(D, FFN), inputs()
    gate_up[FFN:] += gate_up[:FFN]
    expert = factorize(gate_up, out, matrix(D), x, torch.ones(len(x)), D_LOW)
    assert loss(expert, gate_up, out) < 0.8 * loss(expert._replace(w_p=gate_up[FFN:]), gate_up, out)


def test_a_neuron_that_the_text_never_wakes_keeps_its_gate():
    gate_up, out, x = matrix(2 * FFN, D), matrix(D, FFN), inputs()
    gate_up[0] *= 3
    gate_up[0, -1] = -8
    assert (x @ gate_up[0]).max() < -5
    expert = factorize(gate_up, out, matrix(D), x, torch.ones(len(x)), D_LOW)
    error = x @ (expert.w_up[0] @ expert.w_down - gate_up[0])
    assert error.std() < 0.1 * (x @ gate_up[0]).std()


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("offset", [-20.0, 0.0, 20.0])
def test_the_seed_columns_norms_choose_and_share_as_the_router_does_with_small_scores(renormalize, offset):
    router, x = matrix(EXPERTS, D), inputs()
    router[:, -1] += offset / 4  # moves every logit alike, which a router is free to do
    seeds = seed_columns(router, inputs(), Selector(EXPERTS, 3, False, renormalize))
    expected = select(x @ router.T, Selector(EXPERTS, 3, False, renormalize))
    found = select(x @ seeds.T, Selector(EXPERTS, 3, True, renormalize))
    same = (found.experts == expected.experts).all(1) & ((found.shares - expected.shares).abs() < 1e-4).all(1)
    assert same.float().mean() > 0.999
    assert (x @ seeds.T).mean() < 8  # from there on, bf16 rounds to sixteenths


def test_an_expert_that_no_token_chose_is_still_converted():
    ops, x = ReferenceBackend(torch.device("cpu")), inputs()
    router, gate_up, out = matrix(EXPERTS, D), matrix(EXPERTS, 2 * FFN, D), matrix(EXPERTS, D, FFN)
    router[0, -1] = -40
    matrices = ops.pack(router), ops.pack(gate_up, gated=True), ops.pack(out)
    experts = distil(RoutedMoE(ops, Selector(EXPERTS, 2, False, True), torch.zeros(EXPERTS), *matrices), x, D_LOW)
    idle, busy = (loss(Expert(*(stack[e] for stack in experts)), gate_up[e], out[e]) for e in (0, 1))
    assert idle < 3 * busy
