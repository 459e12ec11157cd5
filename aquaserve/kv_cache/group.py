"""Attention to the pages of one group of layers. This is the exact form, and `sealed.py` has the compressed ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import ExactPages, PartialAttention
from aquaserve.kernels.transfer import upload
from aquaserve.kernels.worklist import Segment, Worklist
from aquaserve.kv_cache.layout import BlockTable, CacheLayout, Span
from aquaserve.kv_cache.placement import GroupPlacement

GroupSpan = tuple[Span, BlockTable]  # with its table in this group


class ExactPass(NamedTuple):
    """Some of a step's rows: they are stored in exact pages, and then some of them attend to those."""

    pages: ExactPages
    stores: Worklist
    attends: Worklist


def split_at(size: int, span: Span, row: int) -> Iterator[tuple[int, int, int]]:
    """Splits a span at the multiples of `size`, and yields each piece's (row, size, position)."""
    for multiple in range(span.start - span.start % size, span.end, size):
        first, last = max(span.start, multiple), min(span.end, multiple + size)
        yield row + first - span.start, last - first, first


class ExactGroup:
    """Stores and attends to one group's pages in the model's dtype. Layers are numbered within the group."""

    def __init__(
        self, ops: Backend, arena: Tensor, layout: CacheLayout, placement: GroupPlacement, tokens: int, seqs: int
    ) -> None:
        """`tokens` and `seqs` are the most that one step can have."""
        self.ops, self.layout, self.blocks = ops, layout, placement.blocks
        self.heads, self.layers = placement.group.attention.heads, len(placement.group.layers)
        self.rope = placement.group.attention.rope(layout.max_length, ops.device)
        self.segments = Worklist(Segment, tokens, ops.device)
        self.entries = seqs * pages_for(layout.max_length)  # sequences may share pages, so this can pass the arena's
        table = self._table(2 * seqs if layout.seals else self.entries, self.blocks.tail or self.blocks.exact)
        self.exact = ExactPages(self.heads, arena, table)
        self.passes = [ExactPass(self.exact, self.segments, self.segments)]

    def _table(self, rows: int, blocks: int) -> Tensor:
        return torch.zeros(rows, blocks, dtype=torch.int32, device=self.ops.device)

    def prepare(self, spans: Sequence[GroupSpan]) -> None:
        """Fills the work lists for a step whose rows are the spans' positions, in order."""
        segments, row, entry = [], 0, 0
        for span, table in spans:
            segments += [Segment(*piece, 0, entry) for piece in split_at(PAGE, span, row)]
            row += span.end - span.start
            entry += len(table.kept) // 4 // self.blocks.exact
        upload(self.exact.table, b"".join(table.kept for _, table in spans))
        self.segments.fill(segments)

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Stores the step's keys and values, and attends to them and to all earlier ones."""
        rotated = self.ops.empty_like(q)
        into = self.ops.empty_attention(rotated, self.heads)
        for pages, stores, attends in self.passes:
            depth = layer if pages is self.exact else 0  # staging is one layer deep
            self.ops.rotate_and_store((q, k, v), self.rope, pages, stores, depth, rotated)
            self.ops.attend_exact(rotated, pages, attends, depth, into)
        self._attend_sealed(layer, rotated, into)
        return into.out.to(q.dtype)

    def finish(self) -> None:
        """Seals the tails that the step filled."""

    def _attend_sealed(self, layer: int, q: Tensor, into: PartialAttention) -> None:
        """Seals the step's whole pages, and merges in attention to all sealed ones."""
