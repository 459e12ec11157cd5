import pytest
import torch

from aquaserve.kernels.check.experts import ExpertCase, check_experts
from aquaserve.kernels.check.result import CheckResult
from aquaserve.kernels.layout import Selector
from aquaserve.kernels.reference import experts
from tests.moe.test_early_stopping import check_choices, converted, decaying, tied

CASES = {
    "one token": ExpertCase(Selector(8, 2, False, True), torch.bfloat16, tokens=1, inputs=256, outputs=128),
    "most experts idle": ExpertCase(Selector(128, 8, False, False), torch.float16, tokens=3),
    "no round numbers": ExpertCase(Selector(13, 3, True, False), torch.float32),
    "every expert active": ExpertCase(Selector(9, 9, False, True), torch.float32),
    "tied scores": ExpertCase(Selector(24, 5, False, True), torch.float16, scores="tied"),
    "tied norms": ExpertCase(Selector(24, 5, True, True), torch.float16, inputs=5, scores="tied"),
    "all on one expert": ExpertCase(Selector(8, 1, False, False), torch.float16, tokens=300, scores="crowded"),
    "Granite as AoE": ExpertCase(Selector(32, 8, True, True), torch.bfloat16, tokens=5, inputs=341),
    "by sigmoid, with biases": ExpertCase(Selector(20, 4, False, True, sigmoid=True), torch.bfloat16, biased=True),
    "by sigmoid, shares as they are": ExpertCase(Selector(9, 2, False, False, sigmoid=True), torch.float32, tokens=3),
    "too many to compare": ExpertCase(Selector(130, 3, False, True), torch.float16, 2, 8, 8, scores="tied"),
    "a long prefill": ExpertCase(Selector(8, 2, True, True), torch.float16, tokens=1100, outputs=130, scores="tied"),
}


LONG = ("Granite as AoE", "a long prefill")


@pytest.mark.parametrize(
    "case", [pytest.param(CASES[name], id=name, marks=[pytest.mark.long] * (name in LONG)) for name in CASES]
)
def test_the_expert_operations_match_the_reference(passes, case):
    passes(check_experts, case)


def check_routing(backend, scores, selector):
    scores = scores.to(backend.device)
    got, want = backend.select(scores, selector), experts.select(scores, selector)
    loads = torch.zeros(2, selector.experts, dtype=torch.int64, device=backend.device)
    sent, dispatch = backend.dispatch(got, loads[0]), experts.dispatch(want, loads[1])
    compared = {"experts": (got.experts, want.experts), "pairs": (sent.pairs, dispatch.pairs), "load": loads}
    return [CheckResult(name, float((a != b).sum()), 0) for name, (a, b) in compared.items()]


@pytest.mark.long
def test_8192_tokens_are_routed_in_order(passes):
    scores = torch.randn(8192, 12, generator=torch.Generator().manual_seed(0)).bfloat16()
    passes(check_routing, scores, Selector(12, 4, False, True))


def test_scores_of_minus_infinity_still_choose_real_experts(passes):
    scores = torch.full((3, 11), -torch.inf)
    scores[:, 7] = 0
    passes(check_routing, scores, Selector(11, 4, False, True))


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("weights", [decaying, converted, tied])
def test_early_stopping_chooses_as_the_plain_product_does(passes, weights, renormalize):
    passes(check_choices, weights, renormalize, torch.float32, 0, 12)
