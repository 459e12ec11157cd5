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
    unrotated: frozenset[int] = frozenset()  # the model's layers that have no RoPE

    def ropes(self, positions: int, device: torch.device) -> list[Tensor]:
        """Each layer's RoPE table. One that has no RoPE gets a table that turns nothing."""
        still = replace(self.attention, frequencies=(0.0,) * len(self.attention.frequencies))
        specs = [still if layer in self.unrotated else self.attention for layer in self.layers]
        tables = {spec: spec.rope(positions, device) for spec in set(specs)}
        return [tables[spec] for spec in specs]

    def sliced(self, slices: int) -> "CacheGroup":
        """The same cache, with each layer's heads cut into slices that count as layers of their own."""
        attention = replace(self.attention, heads=self.attention.heads.sliced(slices))
        return CacheGroup(attention, tuple(layer for layer in self.layers for _ in range(slices)), self.unrotated)


def group_layers(layers: Sequence[AttentionSpec], unrotated: frozenset[int] = frozenset()) -> tuple[CacheGroup, ...]:
    kinds = dict.fromkeys(layers)
    return tuple(
        CacheGroup(kind, tuple(i for i, layer in enumerate(layers) if layer == kind), unrotated) for kind in kinds
    )
