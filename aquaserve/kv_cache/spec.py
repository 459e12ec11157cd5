"""What a model's layers need of the cache. Layers whose needs are alike form a group, which has its own pages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kernels.layout import Heads, Recurrence
from aquaserve.parallel.share import Share

# The most that one group's layers outnumber another's. A block holds a group's sinks, so a larger group would need
# blocks that the smaller one's records can't fill.
MOST_UNEVEN = 2


@dataclass(frozen=True)
class AttentionSpec:
    """A layer's attention: the shape of its heads, and its rotary embedding."""

    heads: Heads
    frequencies: tuple[float, ...]  # in radians a position, for each of the D/2 pairs
    padding: int = 0  # how many of a head's D components are zeros, which only fill it to a size that kernels take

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

    @property
    def values_per_token(self) -> int:
        heads = self.attention.heads
        return 2 * len(self.layers) * heads.kv * (heads.size - self.attention.padding)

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

    def shared(self, share: Share) -> "CacheGroup":
        """One worker's heads."""
        return self._replace(attention=replace(self.attention, heads=self.attention.heads.shared(share)))


class RecurrentGroup(NamedTuple):
    """A model's recurrent layers, whose states for one sequence are allocated, saved and restored together."""

    shape: Recurrence
    layers: tuple[int, ...]

    @property
    def state_bytes(self) -> int:
        return len(self.layers) * self.shape.tiles * self.shape.tile_bytes

    def blocks(self, block_bytes: int) -> int:
        """How many blocks of this size a state takes."""
        return -(-len(self.layers) * self.shape.tiles // (block_bytes // self.shape.tile_bytes))


def group_layers(
    layers: Sequence[AttentionSpec | Recurrence], unrotated: frozenset[int] = frozenset()
) -> tuple[CacheGroup, ...]:
    """The groups of the layers that attend. Stored bundles depend on them, and on their order."""
    kinds = [kind for kind in dict.fromkeys(layers) if isinstance(kind, AttentionSpec)]
    fewest, groups = min(map(layers.count, kinds), default=0), []
    for kind in kinds:
        own = [i for i, layer in enumerate(layers) if layer == kind]
        fitting = kind.heads.slab_bytes // kind.heads.sink_bytes  # the least block holds so many layers' sinks
        parts = -(-len(own) // max(MOST_UNEVEN * fewest, fitting))
        runs = (own[len(own) * part // parts : len(own) * (part + 1) // parts] for part in range(parts))
        groups += [CacheGroup(kind, tuple(run), unrotated) for run in runs]
    return tuple(groups)
