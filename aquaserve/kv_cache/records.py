"""Plans and launches the encoding and decoding of one group's records, on a worker that has all the heads."""

from collections.abc import Sequence
from typing import NamedTuple

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import ExactPages, LayerCode, Records
from aquaserve.kernels.transfer import Uploads
from aquaserve.kernels.worklist import EncodeItem, RebuildItem, Worklist


class PageToEncode(NamedTuple):
    """An EncodeItem with all of its record's blocks."""

    entry: int
    page: int
    record: Sequence[int]
    slot: int
    sinks: int


class RecordCoder:
    """Takes pages between their exact form, their records and their scratch slots, layer by layer."""

    def __init__(
        self,
        ops: Backend,
        records: Sequence[Records],
        codes: Sequence[LayerCode],
        parts: Sequence[int],
        encodes: int,
        rebuilds: int = 0,
    ) -> None:
        """`parts` says which of a record's blocks holds each layer. The counts are the most pages in a plan."""
        self._ops, self._records, self._codes, self._parts = ops, records, codes, parts
        blocks = range(max(parts, default=-1) + 1)
        self._encodes = [Worklist(EncodeItem, encodes, ops.device) for _ in blocks]
        self._rebuilds = [Worklist(RebuildItem, rebuilds, ops.device) for _ in blocks]

    def plan_encodes(self, pages: Sequence[PageToEncode], uploads: Uploads, *, reads_slots: bool = False) -> None:
        """`reads_slots` says that the pages' reconstructions will be read from their slots."""
        for part, work in enumerate(self._encodes):
            work.fill([EncodeItem(p.entry, p.page, p.record[part], p.slot, p.sinks) for p in pages], uploads)

    def plan_rebuilds(self, pages: Sequence[Sequence[tuple[int, int]]], uploads: Uploads) -> None:
        """`pages` has a list of RebuildItems for each of a record's blocks."""
        for work, rows in zip(self._rebuilds, pages, strict=True):
            work.fill(rows, uploads)

    def encode(self, layer: int, source: ExactPages, depth: int) -> None:
        self._ops.encode(self._records[layer], self._encodes[self._parts[layer]], self._codes[layer], source, depth)

    def rebuild(self, layer: int) -> None:
        self._ops.rebuild(self._records[layer], self._rebuilds[self._parts[layer]], self._codes[layer])

    def begin_pages(self, source: ExactPages) -> None:
        """Comes before `encode_pages`, in the order of the steps."""

    def encode_pages(self, source: ExactPages) -> None:
        """Encodes every layer of pages that have them all. It may be captured, and may run beside the steps."""
        for layer in range(len(self._codes)):
            self.encode(layer, source, layer)

    def end_pages(self) -> None:
        """Comes after `encode_pages`, in the order of the steps."""
