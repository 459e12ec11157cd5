"""Attention to compressed pages. A query sees its own half page and the one before it exactly, and the rest sealed.

A sequence's tail is a ring. While the first half of a page is written to it, its second half still holds the page
before, so those tokens stay exact at no cost in memory.

A prompt's whole pages pass through a staging area one layer deep, and are sealed as each layer is computed. So later
pages of the same step already see them compressed, and they never exist whole at full precision.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import ExactPages, HotPages, PartialAttention, Records
from aquaserve.kernels.transfer import upload
from aquaserve.kernels.worklist import (
    EncodeItem,
    ExpandItem,
    HotEncodeItem,
    RebuildItem,
    SealedSegment,
    Segment,
    Worklist,
)
from aquaserve.kv_cache.group import ExactGroup, ExactPass, GroupSpan
from aquaserve.kv_cache.layout import CacheLayout, PageAddress
from aquaserve.kv_cache.placement import GroupPlacement
from aquaserve.kv_cache.recent import TAIL_PASSES, RecentWork

T = TypeVar("T")


class _PageToSeal(NamedTuple):
    """A whole page, and where its sealed forms go."""

    entry: int  # where its exact values are
    page: int
    record: Sequence[int]  # its blocks
    slot: int
    hot: int | None  # its row in the hot copies' table
    sinks: int


class SealedGroup(ExactGroup):
    """Stores and attends to one group's pages as records, hot copies or both. Only a sequence's tail is exact."""

    def __init__(
        self,
        ops: Backend,
        arena: Tensor,
        layout: CacheLayout,
        placement: GroupPlacement,
        tokens: int,
        seqs: int,
        via_records: bool = False,
    ) -> None:
        """`via_records` makes every hot copy from its record, to measure the loss of rebuilt copies."""
        super().__init__(ops, arena, layout, placement, tokens, seqs)
        heads, device, staged, slots = self.heads, ops.device, layout.staging_pages, layout.scratch_pages
        self.arena = arena
        self.via_records, self.parts = via_records, placement.parts
        self.codes = [ops.pack_code(code) for code in placement.codes]
        self.hot_codes = [ops.pack_hot_code(code) for code in placement.hot]
        self._extents = [(c.keys.offset, c.values.offset + c.values.nbytes) for c in placement.codes]
        self.record_bytes = sum(end - start for start, end in self._extents)
        self.attends_records = layout.hot_length < layout.max_length
        self.batch = min(staged, slots or staged)  # pages that can be sealed or rebuilt at once, between steps

        self.records = Records(heads, arena, ops.scratch(slots, heads, device), self.rope)
        self.hot = HotPages(heads, arena, self._table(self.entries, self.blocks.hot))
        staging = torch.empty(staged, heads.kv * heads.slab_bytes, dtype=torch.uint8, device=device)
        self.staging = ExactPages(heads, staging, torch.arange(staged, dtype=torch.int32, device=device)[:, None])

        self.passes = [
            ExactPass(pages, Worklist(Segment, 2 * most, device), Worklist(Segment, 2 * most, device))
            for pages, most in [*[(self.exact, seqs)] * TAIL_PASSES, (self.staging, staged)]
        ]
        self.expands, self.hot_encodes = (Worklist(kind, staged, device) for kind in (ExpandItem, HotEncodeItem))
        self.on_records, self.on_hot = (Worklist(SealedSegment, tokens, device) for _ in range(2))
        # One work list for each block of a record.
        self.rebuilds = [Worklist(RebuildItem, slots, device) for _ in range(self.blocks.record)]
        self.seals = [Worklist(EncodeItem, staged, device) for _ in range(self.blocks.record)]
        self._full_tails: list[_PageToSeal] = []

    def prepare(self, spans: Sequence[GroupSpan]) -> None:
        width, exact = self.blocks.record, RecentWork(self.layout.recent)
        on_records, on_hot = [], []
        whole: list[_PageToSeal] = []
        rebuilds: list[list[tuple[int, int]]] = [[] for _ in range(width)]
        self._full_tails = []
        row = slot = entry = 0
        for index, (span, table) in enumerate(spans):
            kept, (sinks,), sealed = memoryview(table.kept).cast("i"), table.sinks, span.filled.start
            first_slot = slot - sealed if table.hot else slot  # where page 0 would be
            if not table.hot:
                for part, rows in enumerate(rebuilds):
                    rows += zip(kept[part : sealed * width : width], range(slot, slot + sealed), strict=True)
            for page in span.filled:
                record, hot = kept[page * width : (page + 1) * width], entry + page if table.hot else None
                pages, source = (self._full_tails, 2 * index) if span.start % PAGE else (whole, len(whole))
                pages.append(_PageToSeal(source, page, record, first_slot + page, hot, sinks))
            for piece in exact.add(span, row, 2 * index):
                if piece.first and table.hot:
                    on_hot.append(SealedSegment(piece.row, piece.size, piece.first, entry, sinks))
                elif piece.first:
                    on_records.append(SealedSegment(piece.row, piece.size, piece.first, slot, sinks))
            row += span.end - span.start
            slot += self.layout.slots_for(span, bool(table.hot))
            entry += len(table.hot) // 4 // (self.blocks.hot or 1)

        upload(self.exact.table, [table.tail for _, table in spans for _ in range(2)])
        upload(self.hot.table, b"".join(table.hot for _, table in spans))
        for one, stores, attends in zip(self.passes, exact.stores, exact.attends, strict=True):
            one.stores.fill(stores)
            one.attends.fill(attends)
        self.on_records.fill(on_records)
        self.on_hot.fill(on_hot)
        for work, rows in zip(self.rebuilds, rebuilds, strict=True):
            work.fill(rows)
        self._plan_seals(whole)

    def _attend_sealed(self, layer: int, q: Tensor, into: PartialAttention) -> None:
        ops = self.ops
        self._seal(layer, self.staging, 0)
        if self.attends_records:
            ops.rebuild(self.records, self.rebuilds[self.parts[layer]], self.codes[layer])
            ops.attend_records(q, self.records, self.on_records, self.codes[layer], into)
        if self.hot_codes:
            ops.attend_hot(q, self.hot, self.on_hot, self.hot_codes[layer], into)

    def finish(self) -> None:
        for batch in self._batches(self._full_tails):
            self._plan_seals([page._replace(slot=slot) for slot, page in enumerate(batch)])
            for layer in range(self.layers):
                self._seal(layer, self.exact, layer)

    def _batches(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        return (items[start : start + self.batch] for start in range(0, len(items), self.batch))

    def _plan_seals(self, pages: Sequence[_PageToSeal]) -> None:
        for part, work in enumerate(self.seals):
            work.fill([EncodeItem(p.entry, p.page, p.record[part], p.slot, p.sinks) for p in pages])
        hot_encodes = [
            HotEncodeItem(p.entry, p.page, p.hot, -1 if self.codes else p.sinks) for p in pages if p.hot is not None
        ]
        if self.via_records:
            self.expands.fill(
                [ExpandItem(p.slot, p.page, i) for i, p in enumerate(p for p in pages if p.hot is not None)]
            )
            hot_encodes = [item._replace(entry=i) for i, item in enumerate(hot_encodes)]
        self.hot_encodes.fill(hot_encodes)

    def _seal(self, layer: int, source: ExactPages, depth: int) -> None:
        if self.codes:
            self.ops.encode(self.records, self.seals[self.parts[layer]], self.codes[layer], source, depth)
        if self.via_records:
            self._copy_from_scratch(layer)
        elif self.hot_codes:
            self.ops.encode_hot(self.hot, self.hot_encodes, self.hot_codes[layer], source, depth)

    def _copy_from_scratch(self, layer: int) -> None:
        self.ops.expand(self.records, self.expands, self.codes[layer], self.staging)
        self.ops.encode_hot(self.hot, self.hot_encodes, self.hot_codes[layer], self.staging, 0)

    def rebuild(self, pages: Sequence[PageAddress]) -> None:
        """Makes the hot copies of these pages from their records."""
        for batch in self._batches(pages):
            upload(self.hot.table, [page.copy for page in batch])
            for part, work in enumerate(self.rebuilds):
                work.fill([RebuildItem(page.blocks[part], i) for i, page in enumerate(batch)])
            self.expands.fill([ExpandItem(i, page.number, i) for i, page in enumerate(batch)])
            self.hot_encodes.fill([HotEncodeItem(i, page.number, i, -1) for i, page in enumerate(batch)])
            for layer, code in enumerate(self.codes):
                self.ops.rebuild(self.records, self.rebuilds[self.parts[layer]], code)
                self._copy_from_scratch(layer)

    def stored_parts(self, page: PageAddress) -> list[Tensor]:
        """Views of the arena that, joined, are a record as the lower tiers store it: its layers, then any sinks."""
        blocks = [self.arena[block] for block in page.blocks]
        layers = [blocks[part][start:end] for part, (start, end) in zip(self.parts, self._extents, strict=True)]
        return layers + [self.arena[block, : self.layers * self.heads.sink_bytes] for block in page.sinks]
