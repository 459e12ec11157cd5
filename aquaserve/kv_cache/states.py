"""The states of a model's recurrent layers. They lie in the arena as pages do, and stay exact in every mode."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import RecurrentWeights, States
from aquaserve.kernels.transfer import Uploads
from aquaserve.kernels.worklist import StateSegment, Worklist
from aquaserve.kv_cache.group import SHORT_PROMPTS, Batch
from aquaserve.kv_cache.layout import PageAddress
from aquaserve.kv_cache.spec import RecurrentGroup

Bytes = TypeVar("Bytes", Tensor, np.ndarray)


class RecurrentStates:
    """Takes each sequence's state through a step, from a snapshot and to one where its span says so."""

    def __init__(self, ops: Backend, arena: Tensor, group: RecurrentGroup, seqs: int) -> None:
        self.ops, self.group = ops, group
        table = torch.zeros(3 * seqs, group.blocks(arena.shape[1]), dtype=torch.int32, device=ops.device)
        self._states = States(group.shape, arena, table)
        self._segments = Worklist(StateSegment, seqs + SHORT_PROMPTS, ops.device)
        self._depths = {layer: depth for depth, layer in enumerate(group.layers)}

    def prepare(self, batch: Batch, uploads: Uploads) -> None:
        table: list[bytes] = []
        segments = []

        def entry(blocks: bytes) -> int:
            table.append(blocks)
            return len(table) - 1

        for row, (start, end, _, _, state, drafts) in zip(batch.rows, batch.spans, strict=False):
            assert state
            own = entry(state.own)
            source = entry(state.source) if state.source else own if start else -1
            snapshot = (entry(state.snapshot), state.snapshot_at - start) if state.snapshot else (-1, 0)
            # A state can't be taken back, so it is kept as it was before any drafts.
            writes = (-1, own, end - start - len(drafts)) if drafts else (own, *snapshot)
            segments.append(StateSegment(row, end - start, source, *writes))
        uploads.add(self._states.table, b"".join(table))
        self._segments.fill(segments, uploads)

    def prepare_largest(self, decodes: int, tokens: int, uploads: Uploads) -> None:
        prompts = [StateSegment(0, tokens, -1, -1, -1, 0)] * bool(tokens)  # which reads and writes no state
        self._segments.fill(prompts, uploads, decodes + min(tokens, SHORT_PROMPTS))

    def recurrence(self, layer: int, x: Tensor, gates: Tensor, weights: RecurrentWeights) -> Tensor:
        work = weights, self._states, self._segments, self._depths[layer]
        return self.ops.scan(self.ops.convolve(x, *work), gates, *work)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Has the prepared step write no state, so that it can be run again."""
        segments = self._segments.rows()
        self._segments.fill([segment._replace(target=-1, snapshot=-1) for segment in segments])
        yield
        self._segments.fill(segments)

    def stored_parts(self, state: PageAddress, blocks: Mapping[int, Bytes]) -> list[Bytes]:
        """Views of `blocks` that, joined, are a state's tiles in order."""
        each, size = self._states.tiles_per_block * self.group.shape.tile_bytes, self.group.state_bytes
        return [blocks[block][: min(each, size - i * each)] for i, block in enumerate(state.blocks)]
