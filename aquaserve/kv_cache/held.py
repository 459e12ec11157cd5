"""Full pages that wait, still exact, until their records are encoded in a batch beside the steps.

Encoding is a chain of small kernels through all the layers, which takes about as long for one page as for many. A
running sequence reads only hot copies, so it need not wait. Whatever would read a record that is still to come, or
write over its blocks, must first `settle`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend, Step, SupportsGraphs
from aquaserve.kernels.layout import ExactPages, Records
from aquaserve.kernels.transfer import Uploads
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.records import PageToEncode, RecordCoder

PATIENCE = 64  # steps after which a batch starts, however small
DURATION = 3  # steps that a batch runs beside, before the next waits for its end


class HeldPage(NamedTuple):
    """A page whose record is still to be encoded."""

    place: int  # which of the held pages it is in
    page: int
    record: Sequence[int]  # its blocks
    sinks: int


class HeldPages:
    """The held pages of one group, and the queue of their records."""

    def __init__(self, ops: Backend, layout: CacheLayout, records: Records, coder: RecordCoder, group: int) -> None:
        self._ops, self._scratch, self._coder = ops, records.scratch, coder
        self._batch, self._first_slot = layout.encoding_batch, layout.shared_slots - layout.encoding_batch
        shape = layout.held_pages, layout.groups[group].tail
        first = layout.blocks + layout.held_pages * sum(sizes.tail for sizes in layout.groups[:group])
        self.blocks = first + np.arange(math.prod(shape), dtype=np.int32).reshape(shape)  # of each held page
        self._pages = ExactPages(records.heads, records.arena, torch.from_numpy(self.blocks).to(ops.device))
        self._record_blocks = layout.groups[group].record
        self.replays: list[Step] = []  # for each size of batch, if captured
        self._queued: list[HeldPage] = []
        self._running: list[HeldPage] = []
        self._await_running: Callable[[], None] | None = None
        self._waited = self._ran = 0  # steps

    def coming_blocks(self) -> set[int]:
        """The blocks that records which are still to come will be written to."""
        pages = *self._queued, *self._running
        return {block for one in pages for block in one.record} | {one.sinks for one in pages if not one.page}

    def free_places(self, count: int, besides: Sequence[HeldPage] = ()) -> list[int]:
        """So many held pages that can be written now, and are none of these."""
        while True:
            used = {one.place for one in (*self._queued, *self._running, *besides)}
            if len(free := [place for place in range(len(self.blocks)) if place not in used]) >= count:
                return free[:count]
            self._advance()

    def add(self, pages: Iterable[HeldPage]) -> None:
        """Queues pages that have been written. In a mode with no records they are free again at once."""
        self._queued += pages if self._batch else ()

    def tick(self) -> None:
        """Ends a batch that has had its time, and starts one that is due. Call it after each step."""
        self._waited, self._ran = self._waited + 1 if self._queued else 0, self._ran + 1
        if self._running and self._ran >= DURATION:
            self._advance()
        if self._queued and not self._running and (len(self._queued) >= self._batch or self._waited >= PATIENCE):
            self._advance()

    def settle(self) -> None:
        """Has all that follows on the device wait until every record is written."""
        while self._queued or self._running:
            self._advance()

    def capture(self, ops: SupportsGraphs) -> None:
        """Makes a batch of any size one launch. It writes to the cache, which must hold nothing yet."""

        def batches() -> Iterator[Step]:
            for size in range(1, self._batch + 1):
                self._prepare([HeldPage(0, 0, [0] * self._record_blocks, 0)] * size)
                yield self._encode

        self.replays = ops.capture(batches(), None)

    def _advance(self) -> None:
        """Awaits the running batch, or if there is none starts the next."""
        if self._await_running:
            self._await_running()
            self._coder.end_pages()
            self._running, self._await_running = [], None
            return
        batch = self._queued[: self._batch]
        self._prepare(batch)
        self._coder.begin_pages(self._pages)
        self._await_running = self._ops.run_beside(self.replays[len(batch) - 1] if self.replays else self._encode)
        self._running, self._queued, self._waited, self._ran = batch, self._queued[len(batch) :], 0, 0

    def _prepare(self, batch: Sequence[HeldPage]) -> None:
        uploads, slots = Uploads(), enumerate(batch, self._first_slot)
        self._coder.plan_encodes([PageToEncode(p.place, p.page, p.record, slot, p.sinks) for slot, p in slots], uploads)
        uploads.send()

    def _encode(self) -> Tensor:
        self._coder.encode_pages(self._pages)
        return self._scratch
