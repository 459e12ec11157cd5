"""Attention to compressed pages. A query sees its own half page and the one before it exactly, and the rest sealed.

A sequence's tail is a ring. While the first half of a page is written to it, its second half still holds the page
before, so those tokens stay exact at no cost in memory.

A prompt's whole pages pass through a staging area one layer deep, and are sealed as each layer is computed. So later
pages of the same step already see them compressed, and they never exist whole at full precision.

Where the layout has held pages, full tails and a short prompt's whole pages go to those instead. They get their hot
copies at once, and their records later.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from aquaserve.config.paging import HALF_PAGE, PAGE, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import ExactPages, HotCode, HotPages, PartialAttention, Records
from aquaserve.kernels.transfer import Uploads
from aquaserve.kernels.worklist import (
    BlockCopy,
    ExpandItem,
    HotEncodeItem,
    RebuildItem,
    SealedSegment,
    Segment,
    Worklist,
)
from aquaserve.kv_cache.group import SHORT_PROMPTS, Batch, ExactGroup, ExactPass, first_entries
from aquaserve.kv_cache.held import HeldPage, HeldPages
from aquaserve.kv_cache.layout import BlockTable, CacheLayout, PageAddress, Span
from aquaserve.kv_cache.placement import GroupPlacement
from aquaserve.kv_cache.recent import TAIL_PASSES, RecentWork
from aquaserve.kv_cache.records import PageToEncode, RecordCoder
from aquaserve.kv_cache.striped import StripedCoder, WholeLayers, coded_slots

T = TypeVar("T")


class _PageToSeal(NamedTuple):
    """A whole page, and where its sealed forms go."""

    entry: int  # where its exact values are
    page: int
    record: Sequence[int]  # its blocks
    slot: int
    hot: int | None  # its row in the hot copies' table
    sinks: int

    def hot_item(self) -> HotEncodeItem:
        assert self.hot is not None
        return HotEncodeItem(self.entry, self.page, self.hot, self.sinks)

    def held_in(self, place: int) -> HeldPage:
        return HeldPage(place, self.page, self.record, self.sinks)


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
        scratch: Tensor,
        group: int,
        via_records: bool = False,
    ) -> None:
        """`via_records` makes every hot copy from its record, to measure the loss of rebuilt copies."""
        super().__init__(ops, arena, layout, placement, tokens, seqs)
        heads, device, staged, slots = self.heads, ops.device, layout.staging_pages, layout.scratch_pages
        self.arena = arena
        self.via_records, self.parts, self.extents = via_records, placement.parts, placement.extents
        self.codes = [ops.pack_code(code) for code in placement.codes]
        self.hot_codes = ops.pack_hot_codes(placement.hot)
        self.attends_records = layout.hot_length < layout.max_length
        # The pages that are sealed or rebuilt at once, between steps.
        self.batch = min(staged, slots - layout.shared_slots or staged)

        self.records = [Records(heads, arena, scratch, rope) for rope in self.ropes]  # for each layer
        self.hot = HotPages(heads, arena, self._table(self.entries, self.blocks.hot))
        staging = torch.empty(staged, heads.kv * heads.slab_bytes, dtype=torch.uint8, device=device)
        self.staging = ExactPages(heads, staging, torch.arange(staged, dtype=torch.int32, device=device)[:, None])
        self.coder, for_held = self._coders(placement)
        self.held = HeldPages(ops, layout, self.records[0], for_held, group)

        on_tails = 2 * (seqs + layout.held_pages) + 3 * SHORT_PROMPTS
        self.passes = [
            ExactPass(pages, Worklist(Segment, most, device), Worklist(Segment, most, device))
            for pages, most in [*[(self.exact, on_tails)] * TAIL_PASSES, (self.staging, 2 * staged)]
        ]
        self.expands, self.hot_encodes = (Worklist(kind, staged, device) for kind in (ExpandItem, HotEncodeItem))
        self.from_held, self.from_tails = (Worklist(HotEncodeItem, n, device) for n in (layout.held_pages, seqs))
        self.to_held = Worklist(BlockCopy, self.held.blocks.size, device)
        self.on_records, self.on_hot = (Worklist(SealedSegment, tokens, device) for _ in range(2))
        self._full_tails: list[_PageToSeal] = []
        self._tails = b""  # the exact pages' table
        self._newly_held: list[HeldPage] = []  # by the end of this step
        self._unheld: list[_PageToSeal] = []  # full tails for which there is no room yet

    def _coders(self, placement: GroupPlacement) -> tuple[RecordCoder, RecordCoder]:
        """One for the steps, and one for the held pages."""
        ops, layout, stripes, workers = self.ops, self.layout, placement.stripes, self.ops.peers.workers
        if not stripes:
            plain = partial(RecordCoder, ops, self.records, self.codes, self.parts)
            return plain(layout.staging_pages, layout.scratch_pages), plain(layout.encoding_batch)
        slots, held = (coded_slots(count, workers) for count in (layout.scratch_pages, layout.encoding_batch))
        whole = WholeLayers(
            [ops.pack_code(code) for code in stripes.codes], ops.scratch(slots, stripes.heads, ops.device)
        )
        striped = partial(StripedCoder, ops, self.records, placement, whole)
        return striped(layout.staging_pages, slots), striped(held, all_layers=True)

    def prepare(self, batch: Batch, tables: Sequence[BlockTable], uploads: Uploads) -> None:
        hot = [table.hot for table in tables]
        entries = first_entries(hot, self.blocks.hot)
        uploads.add(self.hot.table, b"".join(hot))
        self._tails = b"".join([table.tail * 2 for table in tables])
        self._full_tails, self._newly_held, self._has_prompts = [], [], bool(batch.prompts)
        if not hot[0]:  # attending to records reads them, and takes the held pages' memory as scratch
            self.held.settle()
        self._prepare_decodes(batch, tables, entries, uploads)
        self._prepare_prompts(batch, tables, entries, uploads)
        uploads.add(self.exact.table, self._tails)
        deferred = self._full_tails if self.layout.held_pages and hot[0] else []
        self.from_tails.fill([page.hot_item() for page in deferred], uploads)
        self._unheld = deferred if self.codes else []
        self._plan_holding(uploads)

    def _plan_holding(self, uploads: Uploads) -> None:
        """Plans to copy full tails to held pages, as many as fit, since the next step begins to overwrite them."""
        room, copies = self.layout.held_pages - len(self._newly_held), list[tuple[int, int]]()
        pages, self._unheld = self._unheld[:room], self._unheld[room:]
        for page, place in zip(pages, self.held.free_places(len(pages), self._newly_held), strict=True):
            tail = memoryview(self._tails).cast("i")[page.entry * self.blocks.tail :]
            copies += zip(tail, self.held.blocks[place].tolist(), strict=False)
            self._newly_held.append(page.held_in(place))
        self.to_held.fill(copies, uploads)

    def _to_seal(self, table: BlockTable, page: int, source: int, slot: int, entry: int) -> _PageToSeal:
        record = memoryview(table.kept).cast("i")[page * self.blocks.record :][: self.blocks.record]
        return _PageToSeal(source, page, record, slot, entry + page if table.hot else None, table.sinks)

    def _prepare_decodes(
        self, batch: Batch, tables: Sequence[BlockTable], entries: list[int], uploads: Uploads
    ) -> None:
        if not batch.decodes:
            return self.decoding.fill_blank(0, uploads)
        positions, _, _, exact_from, *_ = zip(*batch.spans, strict=True)
        columns = array("i", [*batch.rows[:-1], *positions, *exact_from, *entries[:-1], *[one.sinks for one in tables]])
        index = np.asarray(array("i", batch.decodes))
        row, position, known, start, sinks = np.asarray(columns).reshape(5, -1).take(index, 1)
        first = np.minimum(position // PAGE * PAGE, position // HALF_PAGE * HALF_PAGE - self.layout.recent)
        self.decoding.fill(np.array([row, position, np.maximum(first, known), 2 * index, sinks, start]), uploads)
        for i in index[position % PAGE == PAGE - 1].tolist():
            self._full_tails += (self._to_seal(tables[i], p, 2 * i, 0, entries[i]) for p in batch.spans[i].filled)

    def _prepare_prompts(
        self, batch: Batch, tables: Sequence[BlockTable], entries: list[int], uploads: Uploads
    ) -> None:
        width, exact = self.blocks.record, RecentWork(self.layout.recent)
        on_records, on_hot = list[SealedSegment](), list[SealedSegment]()
        whole: list[_PageToSeal] = []
        held: list[_PageToSeal] = []
        rebuilds: list[list[tuple[int, int]]] = [[] for _ in range(width)]
        slot = self.layout.shared_slots if tables[0].hot else 0
        places = self.held.free_places(sum(len(batch.spans[i].filled) for i in batch.prompts) if batch.short else 0)
        for i in batch.prompts:
            span, table = batch.spans[i], tables[i]
            first_slot = slot - span.filled.start if table.hot else slot  # where page 0 would be
            if not table.hot:
                kept, sealed = memoryview(table.kept).cast("i"), span.filled.start
                seen = self.heads.first_seen(span.start) // PAGE
                for part, rows in enumerate(rebuilds):
                    blocks = kept[seen * width + part : sealed * width : width]
                    rows += zip(blocks, range(slot + seen, slot + sealed), strict=True)
            if batch.short:
                source = self._add_held_rows(span, table, places[len(held) :]) if span.filled else 2 * i
                held += (self._to_seal(table, p, n, 0, entries[i]) for n, p in enumerate(span.filled, source))
                pieces = exact.add_held(span, batch.rows[i], source)
            else:
                for page in span.filled:
                    pages, source = (self._full_tails, 2 * i) if span.start % PAGE else (whole, len(whole))
                    pages.append(self._to_seal(table, page, source, first_slot + page, entries[i]))
                pieces = exact.add(span, batch.rows[i], 2 * i)
            segments, start = (on_hot, entries[i]) if table.hot else (on_records, slot)
            for row, size, position, first, _ in pieces:
                if self.heads.first_seen(position) < first:
                    segments.append(SealedSegment(row, size, first, start, table.sinks, position))
            slot += self.layout.slots_for(span, bool(table.hot))

        for one, stores, attends in zip(self.passes, exact.stores, exact.attends, strict=True):
            one.stores.fill(stores, uploads)
            one.attends.fill(attends, uploads)
        self.on_records.fill(on_records, uploads)
        self.on_hot.fill(on_hot, uploads)
        self.coder.plan_rebuilds(rebuilds, uploads)
        self._plan_seals(whole, uploads, attended=bool(on_records))
        self.from_held.fill([page.hot_item() for page in held], uploads)
        self._newly_held = [page.held_in(place) for page, place in zip(held, places, strict=True)]

    def _add_held_rows(self, span: Span, table: BlockTable, places: list[int]) -> int:
        """Extends the exact pages' table as `add_held` takes it, and returns the first new row."""
        first = len(self._tails) // len(table.tail)
        self._tails += self.held.blocks[places[: len(span.filled)]].tobytes() + table.tail
        return first

    def prepare_largest(self, decodes: int, tokens: int, uploads: Uploads) -> None:
        self._prepare_prompts(Batch((), [0], [], [], False), [BlockTable(b"", b"", b"", 0)], [], uploads)
        self.decoding.fill_blank(decodes, uploads)
        self._has_prompts = bool(tokens)
        if tokens:
            size, pages = min(tokens, HALF_PAGE), min(tokens // PAGE, self.layout.held_pages)
            count = min(tokens // HALF_PAGE + SHORT_PROMPTS, tokens)
            self.passes[0].stores.fill([], uploads, count + min(pages, SHORT_PROMPTS))
            self.passes[0].attends.fill([Segment(0, size, 0, 0, 0)], uploads, count)
            keys = min(pages_for(self.layout.hot_length), 64) * PAGE  # enough for attention to be split
            self.on_hot.fill([SealedSegment(0, size, keys, 0, 0)], uploads, count)
            self.from_held.fill([], uploads, pages)

    def _hot(self, layer: int) -> tuple[HotPages, HotCode]:
        return self.hot, self.hot_codes[layer]

    def _attend_sealed(self, layer: int, q: Tensor, into: PartialAttention) -> None:
        ops = self.ops
        self._seal(layer, self.staging, 0)
        if self.layout.held_pages:
            ops.encode_hot(self.hot, self.from_held, self.hot_codes[layer], self.exact, layer)
        if self.attends_records:
            self.coder.rebuild(layer)
            ops.attend_records(q, self.records[layer], self.on_records, self.codes[layer], into)
        if self.hot_codes:
            ops.attend_hot(q, self.hot, self.on_hot, self.hot_codes[layer], into)

    def finish(self) -> None:
        if len(self.from_tails):
            self.ops.encode_hot_layers(self.hot, self.from_tails, self.hot_codes, self.exact)
        else:
            self._seal_tails()
        while self._newly_held or self._unheld:
            self.ops.copy_blocks(self.arena, self.to_held)
            self.held.add(self._newly_held)
            self._newly_held, uploads = [], Uploads()
            if self._unheld:
                self._plan_holding(uploads)
                uploads.send()
        self.held.tick()

    def _seal_tails(self) -> None:
        for batch in self._batches(self._full_tails):
            uploads, slots = Uploads(), enumerate(batch, self.layout.shared_slots)
            self._plan_seals([page._replace(slot=slot) for slot, page in slots], uploads)
            uploads.send()
            for layer in range(self.layers):
                self._seal(layer, self.exact, layer)

    def _batches(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        return (items[start : start + self.batch] for start in range(0, len(items), self.batch))

    def _plan_seals(self, pages: Sequence[_PageToSeal], uploads: Uploads, *, attended: bool = False) -> None:
        encodes = [PageToEncode(p.entry, p.page, p.record, p.slot, p.sinks) for p in pages]
        self.coder.plan_encodes(encodes, uploads, reads_slots=attended or self.via_records)
        hot_encodes = [
            HotEncodeItem(p.entry, p.page, p.hot, -1 if self.codes else p.sinks) for p in pages if p.hot is not None
        ]
        if self.via_records:
            self.expands.fill(
                [ExpandItem(p.slot, p.page, i) for i, p in enumerate(p for p in pages if p.hot is not None)], uploads
            )
            hot_encodes = [item._replace(entry=i) for i, item in enumerate(hot_encodes)]
        self.hot_encodes.fill(hot_encodes, uploads)

    def _seal(self, layer: int, source: ExactPages, depth: int) -> None:
        if self.codes:
            self.coder.encode(layer, source, depth)
        if self.via_records:
            self._copy_from_scratch(layer)
        elif self.hot_codes:
            self.ops.encode_hot(self.hot, self.hot_encodes, self.hot_codes[layer], source, depth)

    def _copy_from_scratch(self, layer: int) -> None:
        self.ops.expand(self.records[layer], self.expands, self.codes[layer], self.staging)
        self.ops.encode_hot(self.hot, self.hot_encodes, self.hot_codes[layer], self.staging, 0)

    def rebuild(self, pages: Sequence[PageAddress]) -> None:
        """Makes the hot copies of these pages from their records."""
        self.held.settle()
        for batch in self._batches(pages):
            uploads, slots = Uploads(), list(enumerate(batch, self.layout.shared_slots))
            uploads.add(self.hot.table, [page.copy for page in batch])
            parts = range(self.blocks.record)
            self.coder.plan_rebuilds(
                [[RebuildItem(page.blocks[i], slot) for slot, page in slots] for i in parts], uploads
            )
            self.expands.fill([ExpandItem(slot, page.number, i) for i, (slot, page) in enumerate(slots)], uploads)
            self.hot_encodes.fill([HotEncodeItem(i, page.number, i, -1) for i, page in enumerate(batch)], uploads)
            uploads.send()
            for layer in range(self.layers):
                self.coder.rebuild(layer)
                self._copy_from_scratch(layer)
