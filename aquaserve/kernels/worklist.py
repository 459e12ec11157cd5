"""Work lists: what a step asks of the cache's kernels, as rows of integers.

These tuples are the only statement of the fields' order. Triton derives its offsets, and a test holds C++ to them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from aquaserve.kernels.transfer import Uploads, upload


class Segment(NamedTuple):
    """Queries at consecutive positions of one page. They attend causally to exact pages, from position `first` on."""

    row: int  # the first query's row in the step
    size: int
    position: int  # the first query's position in its sequence
    first: int  # a multiple of HALF_PAGE
    entry: int  # the page of `first` is row `entry` of the block table, and later pages follow it


class SealedSegment(NamedTuple):
    """Queries that attend to their sequence's first `keys` positions: its sinks, and rebuilt records or hot copies.

    With a window, nothing is read of the pages that lie wholly before the first query's, or of sinks that do.
    """

    row: int
    size: int  # at most PAGE
    keys: int  # a multiple of HALF_PAGE, and not 0
    start: int  # page p is in scratch slot `start + p`, or is that row of the hot copies' block table
    sinks: int  # the block that holds the sequence's sinks
    position: int = 0  # the first query's, which only a window needs


class StateSegment(NamedTuple):
    """A sequence's next tokens in a recurrent layer. States are rows of their block table, or −1 for none."""

    row: int
    size: int
    source: int  # the state before them. With none it is all zeros.
    target: int  # where the state after them goes. It may be the source.
    snapshot: int  # where the state also goes
    snapshot_after: int  # after so many of them


class BlockCopy(NamedTuple):
    """A block of the arena to copy over another."""

    source: int
    target: int


class Decode(NamedTuple):
    """One new token. It attends to one exact page, where it is stored, and through its Splits to all before `first`."""

    row: int
    size: int  # 1, or 0 for no work
    position: int
    first: int  # a multiple of HALF_PAGE. If it is in the page before, the exact page is a ring that still holds it.
    entry: int  # the exact page's row in the block table
    sinks: int  # as in SealedSegment; read only with hot copies
    split: int  # its Splits are the list's rows from this one on
    splits: int


class Split(NamedTuple):
    """A share of the pages that a Decode attends to before its exact one: hot copies, or else other exact pages."""

    row: int
    position: int
    keys: int  # the Decode's `first`
    start: int  # page p is row `start + p` of the block table
    begin: int  # pages
    end: int


class RebuildItem(NamedTuple):
    """A record to decode, and the scratch slot that holds its state from layer to layer."""

    block: int
    slot: int


class EncodeItem(NamedTuple):
    """A full exact page to encode as a record."""

    entry: int  # its row in the block table
    page: int  # its index in its sequence
    block: int  # where the record goes
    slot: int  # where its reconstruction goes
    sinks: int  # where page 0's sinks go, or −1 if they are not to be written


class HotEncodeItem(NamedTuple):
    """A full exact page to make a hot copy of."""

    entry: int  # its row in the exact pages' block table
    page: int  # its index in its sequence
    target: int  # its row in the hot copies' block table
    sinks: int  # where page 0's sinks go, or −1 if they are not to be written


class ExpandItem(NamedTuple):
    """A scratch slot to write out as an exact page."""

    slot: int
    page: int
    entry: int


class Worklist:
    """Rows of one `kind` of tuple, at a fixed address, so that a recorded step can be replayed on new work.

    Rows past the count are blank, and are no work, so a launch that was sized for more rows is harmless.
    """

    def __init__(self, kind: type[tuple[int, ...]], capacity: int, device: torch.device) -> None:
        self.kind: Any = kind
        self._blank = -1 if kind is HotEncodeItem else 0  # a page of −1, or a size of 0
        self.host = np.full((capacity, len(kind.__annotations__)), self._blank, np.int32)
        self.data = torch.from_numpy(self.host).to(device)  # on a CPU this is `host` itself
        self.count = np.zeros(1, np.int32)
        self._length = 0

    def fill(
        self, rows: Sequence[tuple[int, ...]] | np.ndarray, uploads: Uploads | None = None, count: int = 0
    ) -> "Worklist":
        """Replaces the rows, at once or with the `uploads`. Blank ones follow them, up to `count` in all."""
        n, before = len(rows), self._length
        if not (n or before or count):  # as most lists are, in most steps
            return self
        assert count <= len(self.host)
        if n:
            self.host[:n] = rows
        if n < before:
            self.host[n:before] = self._blank
        self.count[0] = self._length = max(n, count)
        if not self.data.is_cpu:
            (uploads.add if uploads else upload)(self.data, self.host[: max(n, before)])
        return self

    def __len__(self) -> int:
        return self._length

    def rows(self) -> list[Any]:
        return [self.kind(*row) for row in self.host[: len(self)].tolist()]

    def column(self, field: str) -> np.ndarray:
        return self.host[: len(self), self.kind._fields.index(field)]
