"""The cache's memory, and attention to it. `prepare` describes a step, and then the decoder calls `attention`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import (
    ExactPages,
    Heads,
    LayerCode,
    Partial,
    Rebuild,
    Records,
    RecordSegment,
    Seal,
    Segment,
    Worklist,
)
from aquaserve.kv_cache.pages import Geometry, Span
from aquaserve.paging import PAGE, pages_for


def _pieces(span: Span, row: int) -> Iterator[tuple[int, int, int]]:
    """The (row, size, position) of a span's share of each page."""
    for page in range(span.start // PAGE, pages_for(span.end)):
        begin, end = max(span.start, page * PAGE), min(span.end, (page + 1) * PAGE)
        yield row + begin - span.start, end - begin, begin


def _upload(target: Tensor, rows: Sequence[object]) -> None:
    if len(rows):
        target[: len(rows)] = torch.from_numpy(np.array(rows, np.int32)).view(len(rows), *target.shape[1:])


class Cache(ABC):
    def __init__(self, ops: Backend, heads: Heads, geometry: Geometry, rope: Tensor, step_tokens: int) -> None:
        self.ops, self.heads, self.geometry, self.rope = ops, heads, geometry, rope
        self.arena = torch.empty(geometry.blocks, geometry.block_bytes, dtype=torch.uint8, device=ops.device)
        self.positions = self._integers(step_tokens)
        self.segments = Worklist(Segment, step_tokens, ops.device)

    def _integers(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.ops.device)

    def prepare(self, spans: Sequence[Span]) -> None:
        """The step's rows are the spans' positions, in order."""
        _upload(self.positions, [position for span in spans for position in range(span.start, span.end)])

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = (self.ops.rotate(x, self.positions, self.rope) for x in (q, k))
        into = self.ops.partial(q, self.heads)
        self._attend(layer, q, k, v, into)
        return into.out.to(q.dtype)

    @abstractmethod
    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, into: Partial) -> None: ...


class ExactCache(Cache):
    def __init__(self, ops: Backend, heads: Heads, geometry: Geometry, rope: Tensor, step_tokens: int) -> None:
        super().__init__(ops, heads, geometry, rope, step_tokens)
        self.pages = ExactPages(heads, self.arena, self._integers(geometry.blocks, 1))

    def prepare(self, spans: Sequence[Span]) -> None:
        super().prepare(spans)
        table: list[int] = []
        segments, row = [], 0
        for span in spans:
            segments += [Segment(*piece, 0, len(table)) for piece in _pieces(span, row)]
            table += span.blocks
            row += span.end - span.start
        _upload(self.pages.table, table)
        self.segments.fill(segments)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, into: Partial) -> None:
        self.ops.store(k, v, self.pages, self.segments, layer)
        self.ops.attend_exact(q, self.pages, self.segments, layer, into)


class RecordCache(Cache):
    """A query sees its own page and the sinks exactly, and every earlier page as its record.

    A prompt's whole pages pass through a staging area one layer deep, and are encoded as each layer is computed. So
    later pages of the same step already see them as records, and they never exist whole at full precision.
    """

    def __init__(
        self, ops: Backend, heads: Heads, geometry: Geometry, rope: Tensor, step_tokens: int, codes: Sequence[LayerCode]
    ) -> None:
        super().__init__(ops, heads, geometry, rope, step_tokens)
        device, staged = ops.device, geometry.staging_pages
        self.codes = [ops.load(code) for code in codes]
        self.records = Records(heads, self.arena, ops.scratch(geometry.scratch_pages, heads, device), rope)
        self.tails = ExactPages(heads, self.arena, self._integers(step_tokens, geometry.tail_blocks))
        staging = torch.empty(staged, heads.kv * heads.slab_bytes, dtype=torch.uint8, device=device)
        self.staging = ExactPages(heads, staging, torch.arange(staged, dtype=torch.int32, device=device)[:, None])
        self.staged = Worklist(Segment, staged, device)
        self.earlier = Worklist(RecordSegment, step_tokens, device)
        self.rebuilds = Worklist(Rebuild, geometry.scratch_pages, device)
        self.seals = Worklist(Seal, geometry.scratch_pages, device)

    def prepare(self, spans: Sequence[Span]) -> None:
        super().prepare(spans)
        tail = self.geometry.tail_blocks
        _upload(self.tails.table, [span.blocks[:tail] for span in spans])
        segments, earlier, rebuilds, full_tails = [], [], [], []
        staged: list[Segment] = []
        seals: list[Seal] = []
        row = slot = 0
        for entry, span in enumerate(spans):
            sinks, records, sealed = span.blocks[tail], span.blocks[tail + 1 :], span.start // PAGE
            if span.seal_tail:
                full_tails.append(Seal(entry, sealed - 1, records[sealed - 1], len(full_tails), sinks))
            rebuilds += zip(records, range(slot, slot + sealed), strict=False)
            for at, size, position in _pieces(span, row):
                page = position // PAGE
                if size == PAGE:
                    seals.append(Seal(len(staged), page, records[page], slot + page, sinks))
                    staged.append(Segment(at, size, position, page, len(staged)))
                else:
                    segments.append(Segment(at, size, position, page, entry))
                if page:
                    earlier.append(RecordSegment(at, size, page, slot, sinks))
            row += span.end - span.start
            slot += self.geometry.slots_for(span.start, span.end)

        if full_tails:  # before the step writes over them
            self.seals.fill(full_tails)
            for code in self.codes:
                self.ops.encode(self.records, self.seals, code, self.tails, code.layer)
        self.segments.fill(segments)
        self.staged.fill(staged)
        self.earlier.fill(earlier)
        self.rebuilds.fill(rebuilds)
        self.seals.fill(seals)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, into: Partial) -> None:
        ops, code = self.ops, self.codes[layer]
        for pages, segments, depth in ((self.tails, self.segments, layer), (self.staging, self.staged, 0)):
            ops.store(k, v, pages, segments, depth)
            ops.attend_exact(q, pages, segments, depth, into)
        ops.rebuild(self.records, self.rebuilds, code)
        ops.encode(self.records, self.seals, code, self.staging, 0)
        ops.attend_records(q, self.records, self.earlier, code, into)
