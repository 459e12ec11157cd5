"""The cache's memory, and attention to it. A step is `prepare`, the decoder's calls of `attention`, and `finish`."""

from collections.abc import Sequence

from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kv_cache.group import ExactGroup
from aquaserve.kv_cache.layout import CacheLayout, PageAddress, Span
from aquaserve.kv_cache.placement import Placement
from aquaserve.kv_cache.sealed import SealedGroup


class KVCache:
    """The KV cache on one device: an arena of blocks, and the groups of layers that keep their pages in it."""

    def __init__(
        self, ops: Backend, layout: CacheLayout, placement: Placement, tokens: int, seqs: int, via_records: bool = False
    ) -> None:
        """`tokens` and `seqs` are the most that one step can have."""
        self.ops, self.layout, self.placement = ops, layout, placement
        self.arena = ops.arena(layout.blocks, layout.block_bytes)
        parts = [(ops, self.arena, layout, one, tokens, seqs) for one in placement.groups]
        self.sealed = [SealedGroup(*part, via_records) for part in parts if layout.seals]
        self.groups: Sequence[ExactGroup] = self.sealed or [ExactGroup(*part) for part in parts]
        self._places = {
            layer: (group, depth * one.slices, one.slices)
            for group, one in zip(self.groups, placement.groups, strict=True)
            for depth, layer in enumerate(one.group.layers[:: one.slices])
        }

    def prepare(self, spans: Sequence[Span]) -> None:
        for index, group in enumerate(self.groups):
            group.prepare([(span, span.tables[index]) for span in spans])

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        group, depth, slices = self._places[layer]
        if slices == 1:
            return group.attention(depth, q, k, v)
        parts = zip(*(x.chunk(slices, 1) for x in (q, k, v)), strict=True)
        return self.ops.concatenate([group.attention(depth + i, *part) for i, part in enumerate(parts)])

    def finish(self) -> None:
        for group in self.groups:
            group.finish()

    def rebuild(self, pages: Sequence[PageAddress]) -> None:
        """Makes the hot copies of these pages from their records."""
        for index, group in enumerate(self.sealed):
            group.rebuild([page for page in pages if page.group == index])

    def stored_sizes(self) -> tuple[int, int]:
        """The bytes of a page as the lower tiers store it, and the extra bytes of page 0's sinks."""
        return sum(g.record_bytes for g in self.sealed), sum(g.layers * g.heads.sink_bytes for g in self.sealed)

    def stored_parts(self, pages: Sequence[PageAddress]) -> list[Tensor]:
        """Views of the arena that, joined, are one page of every group as the lower tiers store it."""
        return [part for page in pages for part in self.sealed[page.group].stored_parts(page)]
