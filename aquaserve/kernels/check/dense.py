"""Checks of the decoder's kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from aquaserve.kernels.backend import DenseOps
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.layout import Activation
from aquaserve.kernels.reference.backend import ReferenceBackend


def check_dense(
    backend: DenseOps, dtype: torch.dtype, tokens: int = 7, inputs: int = 86, outputs: int = 75
) -> list[CheckResult]:
    """Checks `embed`, `rms_norm`, `linear` and `gate`, with weights of `dtype`. `inputs` is even."""
    rng, activations = torch.Generator().manual_seed(0), backend.activation_dtype(dtype)

    def random(width: int) -> Tensor:
        return torch.randn(tokens, width + 16, generator=rng).to(backend.device, activations)[:, 8:-8]

    weight = (torch.randn(2 * outputs, inputs, generator=rng) / inputs**0.5).to(dtype)
    bias = torch.randn(2 * outputs, generator=rng).to(dtype)
    ids = torch.randint(2 * outputs, (tokens,), generator=rng).to(backend.device, torch.int32)
    x, residual, gain = random(inputs), random(2 * outputs), random(inputs)[0].contiguous()
    gates = random(inputs)

    def run(by: DenseOps) -> dict[str, Tensor]:
        gated = by.pack(weight, bias, gated=True)
        return {
            "embed": by.embed(ids, by.pack(weight), 12.0),
            "rms_norm": by.rms_norm(x, gain, 1e-2),
            "rms_norm: by head": by.rms_norm(x, gain[: inputs // 2], 1e-2),
            "rms_norm: residual": by.rms_norm(x, gain, 1e-2, x),
            "gate": by.gate(x, 2 * gates, Activation.SILU),
            "gate: by head": by.gate(x, gates[:, :2], Activation.SIGMOID, gain[:2].float()),
            "linear": by.linear(x, by.pack(weight)),
            "linear: bias, residual and scale": by.linear(x, by.pack(weight, bias), residual.clone(), 0.3),
            "linear: residual and scale": by.linear(x, by.pack(weight), residual.clone(), 0.3),
            "normed_linear": by.normed_linear(3 * x, gain, 1.0, by.pack(weight), 0.3),
            "linear: gated": by.linear(x, gated),
            "linear: gated by GELU": by.linear(x, replace(gated, activation=Activation.GELU)),
            "linear: gated and clamped": by.linear(4 * x, replace(gated, activation=Activation.CLAMPED)),
        }

    got, want = run(backend), run(ReferenceBackend(backend.device))
    return [CheckResult(name, relative_error(got[name], want[name]), rounding_limit(dtype)) for name in want]
