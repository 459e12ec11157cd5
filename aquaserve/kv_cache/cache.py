"""The cache's memory, and attention to it. A step is `prepare`, the decoder's calls of `attention`, and `finish`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import ExactPages, Heads, Partial, Segment, Worklist
from aquaserve.kernels.optional import Fusing
from aquaserve.kernels.transfer import upload
from aquaserve.kv_cache.block_pool import Span
from aquaserve.kv_cache.layout import CacheLayout


def pieces(span: Span, row: int) -> Iterator[tuple[int, int, int]]:
    """The (row, size, position) of a span's share of each page."""
    for page in range(span.start // PAGE, pages_for(span.end)):
        begin, end = max(span.start, page * PAGE), min(span.end, (page + 1) * PAGE)
        yield row + begin - span.start, end - begin, begin


class Cache(ABC):
    def __init__(self, ops: Backend, heads: Heads, geometry: CacheLayout, rope: Tensor, tokens: int, seqs: int) -> None:
        """A step has at most this many `tokens`, of this many sequences."""
        self.ops, self.heads, self.geometry, self.rope = ops, heads, geometry, rope
        self._fusing = ops if isinstance(ops, Fusing) else None
        self.arena = ops.arena(geometry.blocks, geometry.block_bytes)
        self.positions = self._integers(tokens)
        self.segments = Worklist(Segment, tokens, ops.device)
        self.entries = seqs * pages_for(geometry.max_length)  # sequences may share pages, so this can pass the arena's

    def _integers(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.ops.device)

    def prepare(self, spans: Sequence[Span]) -> None:
        """The step's rows are the spans' positions, in order."""
        if not self._fusing:
            upload(self.positions, [position for span in spans for position in range(span.start, span.end)])

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ops, fusing, qkv = self.ops, self._fusing, (q, k, v)
        q, k = (ops.like(q), k) if fusing else (ops.rotate(x, self.positions, self.rope) for x in (q, k))
        into = ops.partial(q, self.heads)
        for pages, segments, depth in self._exact(layer):
            if fusing:
                fusing.rotate_and_store(qkv, self.rope, pages, segments, depth, q)
            else:
                ops.store(k, v, pages, segments, depth)
            ops.attend_exact(q, pages, segments, depth, into)
        self._attend_sealed(layer, q, into)
        return into.out.to(q.dtype)

    def finish(self) -> None:  # noqa: B027
        """Seals the tails that the step filled."""

    @abstractmethod
    def _exact(self, layer: int) -> list[tuple[ExactPages, Worklist, int]]:
        """Where the step's keys and values go, with the layer that they are there. Each row is in one of the lists."""

    def _attend_sealed(self, layer: int, q: Tensor, into: Partial) -> None:  # noqa: B027
        """Seals the step's whole pages, and merges in attention to all sealed ones."""


class ExactCache(Cache):
    def __init__(self, ops: Backend, heads: Heads, geometry: CacheLayout, rope: Tensor, tokens: int, seqs: int) -> None:
        super().__init__(ops, heads, geometry, rope, tokens, seqs)
        self.pages = ExactPages(heads, self.arena, self._integers(self.entries, 1))

    def prepare(self, spans: Sequence[Span]) -> None:
        super().prepare(spans)
        segments, row, entry = [], 0, 0
        for span in spans:
            segments += [Segment(*piece, 0, entry) for piece in pieces(span, row)]
            row += span.end - span.start
            entry += len(span.kept) // 4
        upload(self.pages.table, b"".join(span.kept for span in spans))
        self.segments.fill(segments)

    def _exact(self, layer: int) -> list[tuple[ExactPages, Worklist, int]]:
        return [(self.pages, self.segments, layer)]
