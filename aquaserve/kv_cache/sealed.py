"""The compressed forms. A query sees its own page and the sinks exactly, and every earlier page sealed.

A prompt's whole pages pass through a staging area one layer deep, and are sealed as each layer is computed. So later
pages of the same step already see them compressed, and they never exist whole at full precision.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import (
    ExactPages,
    Expand,
    Heads,
    Heat,
    HotPages,
    HotSegment,
    Partial,
    Rebuild,
    Records,
    RecordSegment,
    Seal,
    Segment,
    Worklist,
)
from aquaserve.kernels.transfer import upload
from aquaserve.kv_cache.block_pool import Page, Span
from aquaserve.kv_cache.cache import Cache, pieces
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import Placement

T = TypeVar("T")


class _Whole(NamedTuple):
    """A page to seal."""

    entry: int  # where its exact values are
    page: int
    record: Sequence[int]  # its blocks
    slot: int
    hot: int | None  # its row in the hot copies' table
    sinks: int


class SealedCache(Cache):
    def __init__(
        self,
        ops: Backend,
        heads: Heads,
        geometry: CacheLayout,
        rope: Tensor,
        tokens: int,
        seqs: int,
        *,
        placement: Placement,
        via_records: bool = False,
    ) -> None:
        """With `via_records` every hot copy is made from its record, as a rebuilt one is. It is for measuring."""
        super().__init__(ops, heads, geometry, rope, tokens, seqs)
        device, staged, slots = ops.device, geometry.staging_pages, geometry.scratch_pages
        self.via_records, self.parts = via_records, placement.parts
        self.codes = [ops.load(code) for code in placement.codes]
        self.hot_codes = [ops.load_hot(code) for code in placement.hot]
        self._extents = [(c.keys.offset, c.values.offset + c.values.nbytes) for c in placement.codes]
        self.layers = len(self.codes or self.hot_codes)
        self.attends_records = geometry.hot_length < geometry.max_length
        self.batch = min(staged, slots or staged)  # pages that can be sealed or rebuilt at once, between steps

        self.records = Records(heads, self.arena, ops.scratch(slots, heads, device), rope)
        self.hot = HotPages(heads, self.arena, self._integers(self.entries, geometry.hot_blocks))
        self.tails = ExactPages(heads, self.arena, self._integers(seqs, geometry.tail_blocks))
        staging = torch.empty(staged, heads.kv * heads.slab_bytes, dtype=torch.uint8, device=device)
        self.staging = ExactPages(heads, staging, torch.arange(staged, dtype=torch.int32, device=device)[:, None])

        self.staged, self.expands, self.heats = (Worklist(kind, staged, device) for kind in (Segment, Expand, Heat))
        self.on_records, self.on_hot = (Worklist(kind, tokens, device) for kind in (RecordSegment, HotSegment))
        self.rebuilds = [
            Worklist(Rebuild, slots, device) for _ in range(geometry.record_blocks)
        ]  # by block of a record
        self.seals = [Worklist(Seal, staged, device) for _ in range(geometry.record_blocks)]
        self._full_tails: list[_Whole] = []

    def prepare(self, spans: Sequence[Span]) -> None:
        super().prepare(spans)
        width = self.geometry.record_blocks
        segments, on_records, on_hot = [], [], []
        staged: list[Segment] = []
        whole: list[_Whole] = []
        rebuilds: list[list[tuple[int, int]]] = [[] for _ in range(width)]
        self._full_tails = []
        row = slot = entry = 0
        for tail, span in enumerate(spans):
            kept, (sinks,), sealed = memoryview(span.kept).cast("i"), span.sinks, span.start // PAGE
            first_slot = slot - sealed if span.hot else slot  # where page 0 would be
            if not span.hot:
                for part, rows in enumerate(rebuilds):
                    rows += zip(kept[part : sealed * width : width], range(slot, slot + sealed), strict=True)
            for at, size, position in pieces(span, row):
                page = position // PAGE
                if (position + size) % PAGE == 0:
                    record, hot = kept[page * width : (page + 1) * width], entry + page if span.hot else None
                    found = _Whole(len(staged) if size == PAGE else tail, page, record, first_slot + page, hot, sinks)
                    (whole if size == PAGE else self._full_tails).append(found)
                if size == PAGE:
                    staged.append(Segment(at, size, position, page, len(staged)))
                else:
                    segments.append(Segment(at, size, position, page, tail))
                if page and span.hot:
                    on_hot.append(HotSegment(at, size, page, entry, sinks))
                elif page:
                    on_records.append(RecordSegment(at, size, page, slot, sinks))
            row += span.end - span.start
            slot += self.geometry.slots_for(span.start, span.end, bool(span.hot))
            entry += len(span.hot) // 4 // (self.geometry.hot_blocks or 1)

        upload(self.tails.table, [span.tail for span in spans])
        upload(self.hot.table, b"".join(span.hot for span in spans))
        self.segments.fill(segments)
        self.staged.fill(staged)
        self.on_records.fill(on_records)
        self.on_hot.fill(on_hot)
        for work, rows in zip(self.rebuilds, rebuilds, strict=True):
            work.fill(rows)
        self._plan_seals(whole)

    def _exact(self, layer: int) -> list[tuple[ExactPages, Worklist, int]]:
        return [(self.tails, self.segments, layer), (self.staging, self.staged, 0)]

    def _attend_sealed(self, layer: int, q: Tensor, into: Partial) -> None:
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
                self._seal(layer, self.tails, layer)

    def _batches(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        return (items[start : start + self.batch] for start in range(0, len(items), self.batch))

    def _plan_seals(self, pages: Sequence[_Whole]) -> None:
        for part, work in enumerate(self.seals):
            work.fill([Seal(p.entry, p.page, p.record[part], p.slot, p.sinks) for p in pages])
        heats = [Heat(p.entry, p.page, p.hot, -1 if self.codes else p.sinks) for p in pages if p.hot is not None]
        if self.via_records:
            self.expands.fill([Expand(p.slot, p.page, i) for i, p in enumerate(p for p in pages if p.hot is not None)])
            heats = [heat._replace(entry=i) for i, heat in enumerate(heats)]
        self.heats.fill(heats)

    def _seal(self, layer: int, source: ExactPages, depth: int) -> None:
        if self.codes:
            self.ops.encode(self.records, self.seals[self.parts[layer]], self.codes[layer], source, depth)
        if self.via_records:
            self._heat_from_scratch(layer)
        elif self.hot_codes:
            self.ops.encode_hot(self.hot, self.heats, self.hot_codes[layer], source, depth)

    def _heat_from_scratch(self, layer: int) -> None:
        self.ops.expand(self.records, self.expands, self.codes[layer], self.staging)
        self.ops.encode_hot(self.hot, self.heats, self.hot_codes[layer], self.staging, 0)

    def rebuild(self, pages: Sequence[tuple[int, Page]]) -> None:
        """Makes the hot copies of these pages, each given with its index in its sequence, from their records."""
        for batch in self._batches(pages):
            upload(self.hot.table, [page.copy for _, page in batch])
            for part, work in enumerate(self.rebuilds):
                work.fill([Rebuild(page.blocks[part], i) for i, (_, page) in enumerate(batch)])
            self.expands.fill([Expand(i, index, i) for i, (index, _) in enumerate(batch)])
            self.heats.fill([Heat(i, index, i, -1) for i, (index, _) in enumerate(batch)])
            for layer, code in enumerate(self.codes):
                self.ops.rebuild(self.records, self.rebuilds[self.parts[layer]], code)
                self._heat_from_scratch(layer)

    def stored_sizes(self) -> tuple[int, int]:
        """The bytes of a record outside the arena, and the bytes more that page 0 has."""
        return sum(end - start for start, end in self._extents), self.layers * self.heads.sink_bytes

    def stored_parts(self, page: Page) -> list[Tensor]:
        """Views that, end to end, are a record as other tiers hold it: its layers in order, and then any sinks."""
        blocks = [self.arena[block] for block in page.blocks]
        layers = [blocks[part][start:end] for part, (start, end) in zip(self.parts, self._extents, strict=True)]
        return layers + [self.arena[block, : self.layers * self.heads.sink_bytes] for block in page.sinks]
