"""Work lists: what a step asks of the cache's kernels, as rows of integers.

These tuples are the only statement of the fields' order. Triton derives its offsets, and a test holds C++ to them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from aquaserve.kernels.transfer import upload


class Segment(NamedTuple):
    """Queries at consecutive positions of one page. They attend causally to exact pages, from position `first` on."""

    row: int  # the first query's row in the step
    size: int
    position: int  # the first query's position in its sequence
    first: int  # a multiple of HALF_PAGE
    entry: int  # the page of `first` is row `entry` of the block table, and later pages follow it


class SealedSegment(NamedTuple):
    """Queries that attend to their sequence's first `keys` positions: its sinks, and rebuilt records or hot copies."""

    row: int
    size: int  # at most PAGE
    keys: int  # a multiple of HALF_PAGE, and not 0
    start: int  # page p is in scratch slot `start + p`, or is that row of the hot copies' block table
    sinks: int  # the block that holds the sequence's sinks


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
    sinks: int  # where the sinks go; read only for page 0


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

    Rows past the count are zeros. A segment of size 0 is no work, so a launch that was sized for more rows is harmless.
    """

    def __init__(self, kind: type[tuple[int, ...]], capacity: int, device: torch.device) -> None:
        self.kind: Any = kind
        self.host = np.zeros((capacity, len(kind.__annotations__)), np.int32)
        self.data = torch.from_numpy(self.host).to(device)  # on a CPU this is `host` itself
        self.count = np.zeros(1, np.int32)

    def fill(self, rows: Sequence[tuple[int, ...]]) -> "Worklist":
        n, before = len(rows), len(self)
        if not (n or before):  # as most lists are, in most steps
            return self
        if n:
            self.host[:n] = rows
        if n < before:
            self.host[n:before] = 0
        self.count[0] = n
        if not self.data.is_cpu:
            upload(self.data, self.host[: max(n, before)])
        return self

    def __len__(self) -> int:
        return int(self.count[0])

    def rows(self) -> list[Any]:
        return [self.kind(*row) for row in self.host[: len(self)].tolist()]

    def column(self, field: str) -> np.ndarray:
        return self.host[: len(self), self.kind._fields.index(field)]
