"""What a model's layers need of the cache. Layers whose needs are alike form a group, which has its own pages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kernels.layout import Heads


@dataclass(frozen=True)
class AttentionSpec:
    """A layer's attention: the shape of its heads, and its rotary embedding."""

    heads: Heads
    frequencies: tuple[float, ...]  # in radians a position, for each of the D/2 pairs

    def rope(self, positions: int, device: torch.device) -> Tensor:
        """The table of cosines and sines that `Records` describes. Angles are rounded to fp32, as in training."""
        at = torch.arange(pages_for(positions) * PAGE, dtype=torch.float32, device=device).view(-1, 1, PAGE)
        angles = torch.tensor(self.frequencies, device=device)[:, None] * at
        return torch.cat([angles.cos(), angles.sin()], 1)


class CacheGroup(NamedTuple):
    """Layers that share pages. A page holds the same 128 tokens for each of them."""

    attention: AttentionSpec
    layers: tuple[int, ...]

    def sliced(self, slices: int) -> "CacheGroup":
        """The same cache, with each layer's heads cut into slices that count as layers of their own."""
        attention = replace(self.attention, heads=self.attention.heads.sliced(slices))
        return CacheGroup(attention, tuple(layer for layer in self.layers for _ in range(slices)))


def group_layers(layers: Sequence[AttentionSpec]) -> tuple[CacheGroup, ...]:
    kinds = dict.fromkeys(layers)
    return tuple(CacheGroup(kind, tuple(i for i, layer in enumerate(layers) if layer == kind)) for kind in kinds)
