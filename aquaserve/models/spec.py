"""Everything about a model that its weights don't say."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kernels.layout import Heads, Selector


@dataclass(frozen=True)
class ModelSpec:
    family: str
    layers: int
    hidden: int
    vocab: int
    heads: Heads  # its dtype is the weights' too
    frequencies: tuple[float, ...]  # RoPE's, in radians a position, for each of the D/2 pairs
    max_positions: int
    window: int | None  # of sliding-window attention, which is plain attention for sequences that fit in it
    eps: float
    tied: bool
    qk_norm: Literal["head", "layer"] | None = None  # over what width queries and keys are normalized
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    selector: Selector | None = None

    @property
    def max_length(self) -> int:
        return min(self.max_positions, self.window or self.max_positions)

    def rope(self, positions: int, device: torch.device) -> Tensor:
        """The table that `layout.Records` describes. Angles are rounded to fp32, as they were in training."""
        at = torch.arange(pages_for(positions) * PAGE, dtype=torch.float32, device=device).view(-1, 1, PAGE)
        angles = torch.tensor(self.frequencies, device=device)[:, None] * at
        return torch.cat([angles.cos(), angles.sin()], 1)
