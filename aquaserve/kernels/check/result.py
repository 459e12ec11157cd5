"""What a check returns."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class CheckResult:
    """A kernel's error in one comparison, and the most that it may be."""

    kernel: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        return f"{self.kernel} (error {self.error:.3g}, limit {self.limit:.3g})"


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


def rounding_limit(dtype: torch.dtype) -> float:
    """The relative error allowed to a kernel whose operands are rounded to `dtype`."""
    return max(2 * torch.finfo(dtype).eps, 2e-5)
