"""Steps as graphs: one ladder of sizes for those that only decode, and one for those that also hold short prompts.

A step is padded to the next size. Padding attends to nothing, stores nothing and goes to no expert.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from aquaserve.kernels.backend import Step, SupportsGraphs
from aquaserve.kernels.check.result import rounding_limit
from aquaserve.kernels.transfer import Uploads
from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.group import Batch

MOST_ROWS = 512  # a larger batch keeps the device busy for longer than its launches take


class GraphMismatch(Exception):
    """A replayed step gave another result than the same step, launched eagerly."""


def batch_sizes(sequences: int) -> list[int]:
    most = min(sequences, MOST_ROWS)
    return [size for size in (1, 2, 4, *range(8, 128, 8), *range(128, most, 16)) if size < most] + [most]


def token_counts(most: int) -> list[int]:
    return [size for size in (16, 32, *range(64, 768, 64), *range(768, most, 128)) if size < most] + [most]


class StepGraphs:
    """Captured steps, which replay with one launch."""

    def __init__(
        self, ops: SupportsGraphs, forward: Callable[[int, bool], Tensor], cache: KVCache, tokens: int, seqs: int
    ) -> None:
        """`forward` takes a number of rows, and whether some are prompts'. The cache must hold nothing yet."""
        decodes = batch_sizes(seqs)
        self.sizes = {False: decodes, True: token_counts(min(decodes[-1] + cache.short_tokens, tokens))}
        self.checking = False  # holds each replay to the same step, launched eagerly
        self.mismatch: str | None = None  # what that found. Raising it at once would leave other workers waiting.
        self._forward, self._cache = forward, cache
        self._rows = torch.ones(1, dtype=torch.int32, device=cache.ops.device)
        # The largest go first, so that the others fit in their memory.
        shapes = sorted(((size, prompts) for prompts, sizes in self.sizes.items() for size in sizes), reverse=True)
        self._replays = dict(zip(shapes, ops.capture(self._steps(shapes), self._rows), strict=True))
        for group in cache.sealed:
            group.held.capture(ops)

    def _steps(self, shapes: list[tuple[int, bool]]) -> Iterator[Step]:
        for size, prompts in shapes:
            uploads, tokens = Uploads(), min(size, self._cache.short_tokens) if prompts else 0
            self._cache.prepare_largest(min(size, self.sizes[False][-1]), tokens, uploads)
            uploads.send()
            yield partial(self._forward, size, prompts)

    def takes(self, batch: Batch) -> bool:
        return batch.short and len(batch.decodes) <= self.sizes[False][-1]

    def replay(self, batch: Batch, uploads: Uploads) -> Tensor:
        """Sends the uploads of a step that it `takes`, and replays its forward pass."""
        rows, prompts = batch.rows[-1], bool(batch.prompts)
        size = self.sizes[prompts][bisect_left(self.sizes[prompts], rows)]
        uploads.add(self._rows, [rows])
        uploads.send()
        if not self.checking:
            return self._replays[size, prompts]()[:rows]
        # A short step can be repeated, since it stores the same keys and values. It would advance a state twice.
        with self._cache.states.unchanged() if self._cache.states else nullcontext():
            states = self._replays[size, prompts]()[:rows]
        got, want = states.float(), self._forward(size, prompts)[:rows].float()  # padded, so that cuBLAS rounds alike
        if not bool(((got - want).norm(dim=1) <= rounding_limit(states.dtype) * want.norm(dim=1)).all()):
            self.mismatch = f"a replay of {rows} rows as {size} differs from the eager step, or is not finite"
        return want.to(states.dtype)
