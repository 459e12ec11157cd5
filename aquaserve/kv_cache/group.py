"""Attention to the pages of one group of layers. This is the exact form, and `sealed.py` has the compressed ones."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Activation, ExactPages, HotCode, HotPages, PartialAttention
from aquaserve.kernels.transfer import Uploads
from aquaserve.kernels.worklist import Segment, Worklist
from aquaserve.kv_cache.decodes import DecodeWork
from aquaserve.kv_cache.layout import BlockTable, CacheLayout, Span
from aquaserve.kv_cache.placement import GroupPlacement

SHORT_PROMPTS = 8  # the most in a step that can be replayed


class Batch(NamedTuple):
    """A step's spans, whose positions are its rows in order."""

    spans: Sequence[Span]
    rows: list[int]  # each span's first, and then their number
    decodes: list[int]  # the spans that `attend_decodes` takes
    prompts: list[int]  # the others
    short: bool  # those are few and small enough for the step to be replayed


def first_entries(tables: Sequence[bytes], blocks: int) -> list[int]:
    """Where each of these tables begins, in pages of so many blocks, once they are joined."""
    return [end // (4 * blocks or 1) for end in accumulate(map(len, tables), initial=0)]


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
        self.ropes = placement.group.ropes(layout.max_length, ops.device)
        self.entries = seqs * pages_for(layout.max_length)  # sequences may share pages, so this can pass the arena's
        tails = 2 * seqs + layout.held_pages + SHORT_PROMPTS
        table = self._table(tails if layout.seals else self.entries, self.blocks.tail or self.blocks.exact)
        self.exact = ExactPages(self.heads, arena, table)
        segments = Worklist(Segment, tokens + SHORT_PROMPTS, ops.device)
        self.passes = [ExactPass(self.exact, segments, segments)]
        self.decoding = DecodeWork(seqs, max(ops.splits_at_once() // self.heads.kv, 1), self.heads.window, ops.device)
        self._has_prompts = True

    def _table(self, rows: int, blocks: int) -> Tensor:
        return torch.zeros(rows, blocks, dtype=torch.int32, device=self.ops.device)

    def prepare(self, batch: Batch, tables: Sequence[BlockTable], uploads: Uploads) -> None:
        """Fills the work lists for a step. `tables` are its spans' in this group."""
        kept = [table.kept for table in tables]
        entries = first_entries(kept, self.blocks.exact)
        uploads.add(self.exact.table, b"".join(kept))
        segments = []
        for i in batch.prompts:
            for row, size, position in split_at(PAGE, batch.spans[i], batch.rows[i]):
                first = self.heads.first_seen(position) // PAGE
                segments.append(Segment(row, size, position, first * PAGE, entries[i] + first))
        self.passes[0].stores.fill(segments, uploads)
        self._has_prompts = bool(batch.prompts)
        if batch.decodes:
            columns = np.array([batch.rows[:-1], [span.start for span in batch.spans], entries[:-1]])
            row, position, start = columns[:, batch.decodes]
            page = position // PAGE
            self.decoding.fill(np.array([row, position, page * PAGE, start + page, 0 * row, start]), uploads)
        else:
            self.decoding.fill_blank(0, uploads)

    def prepare_largest(self, decodes: int, tokens: int, uploads: Uploads) -> None:
        """Prepares made-up work, at least as large as a short step's with so many decodes and tokens of prompts."""
        self.decoding.fill_blank(decodes, uploads)
        self._has_prompts = bool(tokens)
        position = (min(pages_for(self.layout.max_length), 64) - 1) * PAGE  # far enough for attention to be split
        largest = [Segment(0, min(tokens, PAGE), position, 0, 0)] * bool(tokens)
        count = tokens // PAGE + 2 * SHORT_PROMPTS  # a prompt may begin and end inside a page
        self.passes[0].stores.fill(largest, uploads, min(count, tokens))

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sink_bias: Tensor | None = None) -> Tensor:
        """Stores the step's keys and values, and attends to them and to all earlier ones."""
        ops, out = self.ops, self.ops.empty_like(q)
        if self._has_prompts:
            rotated, into = out, ops.empty_attention(out, self.heads)
            for pages, stores, attends in self.passes:
                depth = layer if pages is self.exact else 0  # staging is one layer deep
                ops.rotate_and_store((q, k, v), self.ropes[layer], pages, stores, depth, rotated)
                ops.attend_exact(rotated, pages, attends, depth, into)
            self._attend_sealed(layer, rotated, into)
            out = into.out if sink_bias is None else ops.gate(*into, Activation.SIGMOID, sink_bias)
            out = out.to(q.dtype)
        if len(work := self.decoding.decodes):
            splits, hot = self.decoding.splits, self._hot(layer)
            ops.attend_decodes((q, k, v), self.ropes[layer], self.exact, work, splits, layer, hot, out, sink_bias)
        return out

    def finish(self) -> None:
        """Seals the tails that the step filled."""

    def _attend_sealed(self, layer: int, q: Tensor, into: PartialAttention) -> None:
        """Seals the step's whole pages, and merges in attention to all sealed ones."""

    def _hot(self, layer: int) -> tuple[HotPages, HotCode] | None:
        """What a decode's earlier pages are, unless they are exact."""
        return None
