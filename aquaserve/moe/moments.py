"""Second moments of activations, and their regularization."""

import torch
from torch import Tensor

ROWS = 2048


def second_moment(x: Tensor, y: Tensor | None = None) -> Tensor:
    """fp32 E[x yᵀ] over the rows. The products run in x's dtype, a few rows at a time so that its roundings cancel."""
    total = x.new_zeros(x.shape[1], (x if y is None else y).shape[1], dtype=torch.float32)
    for a, b in zip(x.split(ROWS), (x if y is None else y).split(ROWS), strict=True):
        total += a.T @ b
    return total / len(x)


def damped(moment: Tensor, strength: float) -> Tensor:
    """Adds `strength` times the diagonal's mean to the diagonal, so directions that the text lacks still count."""
    result = moment.clone()
    result.diagonal().add_(strength * moment.diagonal().mean().clamp(min=1e-20))
    return result
