"""Checks of the decoder's kernels."""

import torch
from torch import Tensor

from aquaserve.kernels.backend import DenseOps
from aquaserve.kernels.check.result import CheckResult, relative_error, rounding_limit
from aquaserve.kernels.reference.backend import ReferenceBackend


def check_dense(
    backend: DenseOps, dtype: torch.dtype, tokens: int = 7, inputs: int = 86, outputs: int = 75
) -> list[CheckResult]:
    """Checks `embed`, `rms_norm` and `linear`, with weights of `dtype`. `inputs` is even."""
    rng, activations = torch.Generator().manual_seed(0), backend.activation_dtype(dtype)

    def random(width: int) -> Tensor:
        return torch.randn(tokens, width + 16, generator=rng).to(backend.device, activations)[:, 8:-8]

    weight = (torch.randn(2 * outputs, inputs, generator=rng) / inputs**0.5).to(dtype)
    bias = torch.randn(2 * outputs, generator=rng).to(dtype)
    ids = torch.randint(2 * outputs, (tokens,), generator=rng).to(backend.device, torch.int32)
    x, residual, gain = random(inputs), random(2 * outputs), random(inputs)[0].contiguous()

    def run(by: DenseOps) -> dict[str, Tensor]:
        return {
            "embed": by.embed(ids, by.pack(weight), 12.0),
            "rms_norm": by.rms_norm(x, gain, 1e-2),
            "rms_norm: by head": by.rms_norm(x, gain[: inputs // 2], 1e-2),
            "rms_norm: residual": by.rms_norm(x, gain, 1e-2, x),
            "linear": by.linear(x, by.pack(weight)),
            "linear: bias, residual and scale": by.linear(x, by.pack(weight, bias), residual.clone(), 0.3),
            "linear: residual and scale": by.linear(x, by.pack(weight), residual.clone(), 0.3),
            "normed_linear": by.normed_linear(3 * x, gain, 1.0, by.pack(weight), 0.3),
            "linear: gated": by.linear(x, by.pack(weight, bias, gated=True)),
        }

    got, want = run(backend), run(ReferenceBackend(backend.device))
    return [CheckResult(name, relative_error(got[name], want[name]), rounding_limit(dtype)) for name in want]
