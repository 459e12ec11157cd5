"""Checks of the products with quantized weights."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aquaserve.kernels.backend import ExpertOps
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import ExpertInput, Selector
from aquaserve.kernels.quantized import Grid, QuantizedWeight, Weight
from aquaserve.kernels.reference.backend import ReferenceBackend

# The relative error that a back end may add. It may round FP8 weights, and the inputs of 4-bit ones, to int8. That
# costs 0.5%, and up to three times as much in a few gated outputs.
ROUNDING = {Grid.INT8: 1e-3, Grid.INT4: 0.02, Grid.FP4: 0.02, Grid.FP8: 0.02}
FP8_INPUTS_ROUNDING = 0.06


@dataclass(frozen=True)
class QuantizedCase:
    """The form and shape of the weights to check."""

    grid: Grid
    group: int  # 0 for a whole row
    zeros: bool = False
    reordered: bool = False
    fp8_inputs: bool = False
    inputs: int = 288
    outputs: int = 48
    tokens: tuple[int, ...] = (1, 7, 19)
    experts: int = 0  # also checks so many


def random_weight(case: QuantizedCase, dtype: torch.dtype, rng: torch.Generator, *rows: int) -> QuantizedWeight:
    """Weights with every code, whose outputs are about as large as their inputs."""
    columns = case.inputs - 16 * case.reordered
    codes = torch.randint(1 << case.grid.bits, (*rows, columns), generator=rng, dtype=torch.uint8)
    codes[codes & 127 == 127] -= int(case.grid == Grid.FP8)  # which are NaN
    group = case.group or columns
    size = case.grid.values(codes).std() * columns**0.5
    scales = torch.randn(*rows, -(-columns // group), generator=rng) / size
    zeros = torch.randint(-8, 8, scales.shape, generator=rng).float() if case.zeros else None
    order = (
        torch.rand(*rows[:-1], case.inputs, generator=rng).argsort()[..., :columns].int() if case.reordered else None
    )
    return QuantizedWeight(case.grid, codes, scales, group, dtype, zeros, order, case.inputs - columns, case.fp8_inputs)


def check_quantized(backend: ExpertOps, dtype: torch.dtype, case: QuantizedCase) -> list[CheckResult]:
    """Checks `embed`, `linear` and `grouped_linear` against the reference's, which is given the weights in fp32."""
    rng, reference = torch.Generator().manual_seed(0), ReferenceBackend(backend.device)
    activations, outputs, results = backend.activation_dtype(dtype), 2 * case.outputs, []
    limit = rounding_limit(activations) + (FP8_INPUTS_ROUNDING if case.fp8_inputs else ROUNDING[case.grid])

    def random(rows: int, width: int) -> Tensor:
        return torch.randn(rows, width + 16, generator=rng).to(backend.device, activations)[:, 8:-8]

    def run(by: ExpertOps, weight: Weight, experts: Weight | None) -> dict[str, Tensor]:
        found = {
            "linear": by.linear(x, by.pack(weight, bias), residual.clone(), 0.3) - residual,
            "normed_linear: gated": by.normed_linear(3 * x, gain, 1.0, by.pack(weight, gated=True)),
        }
        if case.grid == Grid.INT8 and not case.reordered:
            found["embed"] = by.embed(torch.arange(outputs).to(by.device, torch.int32).flip(0), by.pack(weight), 12.0)
        if experts is not None:
            choice = reference.select(x[:, : case.experts], Selector(case.experts, 2, False, True))
            dispatch = reference.dispatch(choice, torch.zeros(case.experts, dtype=torch.int64, device=by.device))
            found["grouped_linear"] = by.grouped_linear(x, by.pack(experts, gated=True), dispatch, ExpertInput.TOKEN)
        return found

    weight, bias = random_weight(case, dtype, rng, outputs), torch.randn(outputs, generator=rng).to(dtype) / 4
    experts = random_weight(case, dtype, rng, case.experts, outputs) if case.experts else None
    for tokens in case.tokens:
        x, residual, gain = random(tokens, case.inputs), random(tokens, outputs) / 8, random(1, case.inputs)[0].clone()
        got = run(backend, weight, experts)
        want = run(reference, weight.dense(torch.float32), None if experts is None else experts.dense(torch.float32))
        about = f"{case.grid.name.lower()}, {tokens} tokens"
        results += [CheckResult(f"{name}, {about}", relative_error(got[name], want[name]), limit) for name in want]
    return results


def usual_cases(experts: int = 0) -> list[QuantizedCase]:
    """One case for each way in which weights are unpacked."""
    cases = [
        QuantizedCase(Grid.INT8, 64),
        QuantizedCase(Grid.INT4, 128, zeros=True, reordered=True),
        QuantizedCase(Grid.FP4, 16),
        QuantizedCase(Grid.FP8, 0, fp8_inputs=True),
    ]
    return [replace(case, experts=experts) for case in cases]
