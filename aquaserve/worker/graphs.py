"""Decode steps as graphs, one for each of a ladder of batch sizes. A batch is padded to the next size."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kernels.backend import RecordedStep, Step, SupportsGraphs
from aquaserve.kernels.check.result import rounding_limit
from aquaserve.kernels.transfer import upload
from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.layout import BlockTable, CacheLayout, Span
from aquaserve.worker.request import Request, SamplingParams

MOST_ROWS = 512  # a larger batch keeps the device busy for longer than its launches take


class GraphMismatch(Exception):
    """A replayed step gave another result than the same step, launched eagerly."""


def batch_sizes(sequences: int) -> list[int]:
    most = min(sequences, MOST_ROWS)
    return [size for size in (1, 2, 4, *range(8, 128, 8), *range(128, most, 16)) if size < most] + [most]


def trial(sizes: list[int], vocab: int, longest: int) -> list[Request]:
    """Requests that end a step apart, so that their batch passes through each size with the most padding."""
    least = [1] + [size + 1 for size in sizes[:-1]]
    steps = (min(sum(row < rows for rows in least), longest - 1) for row in range(least[-1]))
    return [Request(row, (row % vocab,), SamplingParams(count, 0, ignore_eos=True)) for row, count in enumerate(steps)]


def longest_decode(layout: CacheLayout) -> int:
    """The longest context whose decode can be replayed. Attention to records rebuilds them, which can't be."""
    return layout.hot_length if layout.seals else layout.max_length


def _dummy(layout: CacheLayout, length: int) -> Span:
    """The last token of a sequence that lies wholly in block 0."""
    row = bytes(4 * pages_for(length))
    tables = (BlockTable(row * blocks.kept, row * blocks.hot, (0,) * blocks.tail, (0,)) for blocks in layout.groups)
    return Span(length - 1, length, tuple(tables))


class DecodeGraphs:
    """Captured decode steps, which replay with one launch."""

    def __init__(self, ops: SupportsGraphs, forward: RecordedStep, cache: KVCache, sequences: int) -> None:
        """Capturing runs steps that write to the cache, so it must hold nothing yet."""
        self.sizes = batch_sizes(sequences)
        self.checking = False  # holds each replay to the same step, launched eagerly
        self._forward, self._seals = forward, cache.layout.seals
        self._rows = torch.ones(1, dtype=torch.int32, device=cache.ops.device)
        self._replays = ops.capture(self._steps(cache), self._rows)[::-1]

    def _steps(self, cache: KVCache) -> Iterator[Step]:
        """Prepares and yields a step of each size: the largest first, so that the others fit in its memory."""
        # A launch is sized by the rows of its work list and by the longest of them, so these are the most of both.
        longest = longest_decode(cache.layout)
        long, short = (_dummy(cache.layout, length) for length in (longest, min(longest, PAGE + 1)))
        for size in reversed(self.sizes):
            cache.prepare([long, *[short] * (size - 1)])
            yield partial(self._forward, size)

    def takes(self, spans: list[Span]) -> bool:
        """Whether this step only decodes, and attends to no records."""
        plain = (s.end - s.start == 1 and (s.tables[0].hot or not self._seals) for s in spans)
        return len(spans) <= self.sizes[-1] and all(plain)

    def __call__(self, rows: int) -> Tensor:
        """Replays the forward pass of a step that it `takes`."""
        index = bisect_left(self.sizes, rows)
        upload(self._rows, [rows])
        states = self._replays[index]()[:rows]
        if self.checking:
            # At the padded size, so that cuBLAS rounds alike. A decode step can be repeated: it stores the same values.
            got, want = (x.float().nan_to_num(0, 0, 0) for x in (states, self._forward(self.sizes[index])[:rows]))
            if not bool(((got - want).norm(dim=1) <= rounding_limit(states.dtype) * want.norm(dim=1)).all()):
                raise GraphMismatch(f"a replay of {rows} in a batch of {self.sizes[index]} differs from the eager step")
        return states
