"""Checks of the expert layer's kernels."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from aquaserve.kernels.backend import ExpertOps
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import Activation, Dispatch, ExpertInput, NormBounds, Selector, TopKOutput
from aquaserve.kernels.reference.backend import ReferenceBackend


@dataclass(frozen=True)
class ExpertCase:
    """The shapes and scores on which to check the expert layer's kernels."""

    selector: Selector
    dtype: torch.dtype  # of the weights
    tokens: int = 19
    inputs: int = 43  # also the width of an expert's run, when selecting by norm
    outputs: int = 75
    scores: Literal["random", "tied", "crowded"] = "random"  # crowded: all tokens choose the last K experts
    biased: bool = False  # also checks experts that have biases


def _check_early_stopping(backend: ExpertOps, case: ExpertCase) -> list[CheckResult]:
    """Checks `prune`, and the product and the choice that follow it."""
    reference, rng = ReferenceBackend(backend.device), torch.Generator().manual_seed(0)
    selector, dtype = replace(case.selector, rest_scale=0.25), backend.activation_dtype(case.dtype)
    experts, tokens = selector.experts, min(case.tokens, 64)
    leading, x = (torch.randn(tokens, n, generator=rng).to(backend.device, dtype) for n in (3 * experts, case.inputs))
    rest, error = (torch.rand(2, experts, generator=rng) / case.inputs**0.5).to(backend.device)
    bounds = NormBounds(rest, error / 8, 0.01, 0.2)
    got, survivors = (by.prune(leading, x, bounds, selector) for by in (backend, reference))
    lost = backend.prune(leading * torch.nan, x * torch.nan, bounds, selector)

    weight = (torch.randn(experts, case.outputs, case.inputs, generator=rng) / case.inputs**0.5).to(case.dtype)
    unread, lows = (survivors.stopped >= 0).repeat_interleave(case.outputs, 1), []
    for by in (backend, reference):
        pairs, starts = by.dispatch(TopKOutput(*survivors), x.new_zeros(experts + 1, dtype=torch.int64))
        low = by.grouped_linear(x, by.pack(weight), Dispatch(pairs, starts[:-1]), ExpertInput.TOKEN)
        lows.append(low.masked_fill(unread, 0))
    low = lows[1].masked_fill(unread, torch.nan)
    chosen, choice = (by.select(low, selector, None, survivors.stopped) for by in (backend, reference))
    return [
        CheckResult("prune: experts", float((got.experts != survivors.experts).sum()), 0),
        CheckResult("prune: scores", relative_error(got.stopped, survivors.stopped), 1e-4),
        CheckResult("prune: NaN scores", float((lost.stopped != -1).sum()), 0),
        CheckResult("grouped_linear: survivors", relative_error(*lows), rounding_limit(case.dtype)),
        CheckResult("select: experts among survivors", float((chosen.experts != choice.experts).sum()), 0),
        CheckResult("select: shares among survivors", relative_error(chosen.shares, choice.shares), 1e-4),
    ]


def check_experts(backend: ExpertOps, case: ExpertCase) -> list[CheckResult]:
    """Checks `prune`, `select`, `dispatch`, `grouped_linear` and `combine`."""
    reference, rng = ReferenceBackend(backend.device), torch.Generator().manual_seed(0)
    experts, active, dtype = case.selector.experts, case.selector.active, backend.activation_dtype(case.dtype)

    def random(width: int) -> Tensor:
        return torch.randn(case.tokens, width + 16, generator=rng).to(backend.device, dtype)[:, 8:-8]

    x = random(experts * (case.inputs if case.selector.by_norm else 1))
    if case.scores == "tied":
        x.copy_((x > 0).to(dtype))  # whole numbers, so that equal norms are equal in any order of summing
    elif case.scores == "crowded":
        x[:, -active * x.shape[1] // experts :] += 20
    bias = torch.randn(experts, generator=rng).to(backend.device) / 4 if case.selector.sigmoid else None
    got, choice = backend.select(x, case.selector, bias), reference.select(x, case.selector, bias)
    lost = backend.select(torch.full_like(x, torch.nan), case.selector, bias).experts.sort(1).values
    invalid = (lost.diff(dim=1) == 0).sum() + (lost < 0).sum() + (lost >= experts).sum()
    load, want_load = (torch.arange(experts, device=backend.device) for _ in range(2))
    sent, dispatch = backend.dispatch(choice, load), reference.dispatch(choice, want_load)
    misplaced = sum((a != b).sum() for a, b in zip((*sent, load), (*dispatch, want_load), strict=True))
    results = [
        CheckResult("select: experts", float((got.experts != choice.experts).sum()), 0),
        CheckResult("select: shares", relative_error(got.shares, choice.shares), 1e-4),
        CheckResult("select: NaN scores", float(invalid), 0),
        CheckResult("dispatch", float(misplaced), 0),
        *(_check_early_stopping(backend, case) if case.selector.by_norm else ()),
    ]

    for source, runs, gated, gate in (
        (ExpertInput.TOKEN, 1, True, None),
        (ExpertInput.TOKEN, 1, False, random(active * case.outputs)),
        (ExpertInput.TOKEN, 1, False, random(experts * (case.outputs + 1)).unflatten(1, (experts, -1))[..., 1:]),
        (ExpertInput.PAIR, active, False, None),
        (ExpertInput.EXPERT, experts, False, None),
    ):
        weight = torch.randn(experts, case.outputs * (1 + gated), case.inputs, generator=rng) / case.inputs**0.5
        x = random(runs * case.inputs)
        y, want = (
            by.grouped_linear(x, by.pack(weight.to(case.dtype), gated=gated), dispatch, source, gate)
            for by in (backend, reference)
        )
        name = f"grouped_linear: {source.name.lower()}{', gated' * gated}"
        name += "" if gate is None else f", given a gate{' by expert' * (gate.dim() == 3)}"
        results.append(CheckResult(name, relative_error(y, want), rounding_limit(case.dtype)))

    if case.biased:
        weight = (4 * torch.randn(experts, 2 * case.outputs, case.inputs, generator=rng) / case.inputs**0.5).to(
            case.dtype
        )
        x, bias = random(case.inputs), torch.randn(weight.shape[:2], generator=rng).to(case.dtype)
        matrices = (
            replace(by.pack(weight, bias, gated=True), activation=Activation.CLAMPED) for by in (backend, reference)
        )
        y, want = (by.grouped_linear(x, next(matrices), dispatch, ExpertInput.TOKEN) for by in (backend, reference))
        results.append(
            CheckResult("grouped_linear: biased and clamped", relative_error(y, want), rounding_limit(case.dtype))
        )

    chosen = int(choice.experts[0, 0])
    held = range(min(experts // 3, chosen), max(experts - 1, chosen + 1))  # by one of several workers
    x, weight = random(len(held) * case.inputs), weight[held.start : held.stop, : case.outputs].to(case.dtype)
    y, want = (
        by.combine(
            by.grouped_linear(x, by.pack(weight), dispatch.among(held), ExpertInput.EXPERT), choice, None, 0.7, held
        )
        for by in (backend, reference)
    )
    results.append(CheckResult("combine: some experts", relative_error(y, want), rounding_limit(case.dtype)))

    x, residual = random(active * case.outputs), random(case.outputs)
    error = relative_error(backend.combine(x, choice, residual, 0.7), reference.combine(x, choice, residual, 0.7))
    return [*results, CheckResult("combine", error, rounding_limit(dtype))]
