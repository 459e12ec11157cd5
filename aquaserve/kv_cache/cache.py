"""The cache's memory, and attention to it. A step is `prepare`, the decoder's call for each layer, and `finish`."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, zip_longest

import numpy as np
import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import RecurrentWeights
from aquaserve.kernels.transfer import Uploads, on_device
from aquaserve.kernels.worklist import BlockCopy, Worklist
from aquaserve.kv_cache.group import SHORT_PROMPTS, Batch, ExactGroup
from aquaserve.kv_cache.layout import CacheLayout, PageAddress, Span
from aquaserve.kv_cache.placement import Placement
from aquaserve.kv_cache.sealed import SealedGroup
from aquaserve.kv_cache.states import Bytes, RecurrentStates

SHORT_TOKENS = 1024  # of prompts in a step. More keep the device busy for longer than their launches take.
SHORT_SCORES = 1 << 22  # their queries times their past. So do more, and an eager step attends to them faster.


def stored_blocks(pages: Sequence[PageAddress]) -> list[int]:
    """The blocks of these pages that the lower tiers keep."""
    return [block for page in pages for block in (*page.blocks, *page.sinks)]


class KVCache:
    """The KV cache on one device: an arena of blocks, and the groups of layers that keep their pages in it."""

    def __init__(
        self, ops: Backend, layout: CacheLayout, placement: Placement, tokens: int, seqs: int, via_records: bool = False
    ) -> None:
        """`tokens` and `seqs` are the most that one step can have."""
        self.ops, self.layout, self.placement = ops, layout, placement
        heads, meta = [one.group.attention.heads for one in placement.groups], torch.device("meta")
        staging = layout.staging_pages * sum(one.kv * one.slab_bytes for one in heads)
        memory = ops.arena(1, layout.nbytes - layout.coding_bytes - staging)[0]
        blocks = layout.blocks + layout.held_pages * layout.page.tail
        self.arena = memory[: blocks * layout.block_bytes].view(blocks, -1)
        parts = [(ops, self.arena, layout, one, tokens, seqs) for one in placement.groups]
        self.sealed: list[SealedGroup] = []
        for part, one in zip(parts, heads, strict=True) if layout.seals else ():  # scratch ends the memory
            shape = ops.scratch(layout.scratch_pages, one, meta)
            memory, scratch = memory.split([len(memory) - shape.nbytes, shape.nbytes])
            scratch = scratch.view(shape.dtype).view(shape.shape)
            self.sealed.append(SealedGroup(*part, scratch, len(self.sealed), via_records))
        self.groups: Sequence[ExactGroup] = self.sealed or [ExactGroup(*part) for part in parts]
        self._places = {
            layer: (group, depth * one.slices, one.slices)
            for group, one in zip(self.groups, placement.groups, strict=True)
            for depth, layer in enumerate(one.group.layers[:: one.slices])
        }
        self.states = RecurrentStates(ops, self.arena, placement.recurrent, seqs) if placement.recurrent else None
        self._moves = Worklist(BlockCopy, layout.shared_blocks, ops.device)
        most = (layout.held_pages + 1) * PAGE - 1 if layout.seals else SHORT_TOKENS
        self.short_tokens = min(most, SHORT_TOKENS, tokens) if ops.asynchronous else 0  # of prompts in a short step

    def prepare(self, spans: Sequence[Span], uploads: Uploads) -> Batch:
        """Plans a step whose rows are the spans' positions, in order. It can run once `uploads` are sent."""
        sizes, seals = [span.end - span.start for span in spans], self.layout.seals
        fused = self.ops.asynchronous and (bool(spans[0].tables[0].hot) or not seals)  # all are hot, or none is
        prompts = [i for i, size in enumerate(sizes) if size > 1 or not fused]
        decodes = [i for i, size in enumerate(sizes) if size == 1] if fused else []
        few = fused and len(prompts) <= SHORT_PROMPTS and sum(sizes[i] for i in prompts) <= self.short_tokens
        few = few and sum(sizes[i] * spans[i].start for i in prompts) <= SHORT_SCORES
        short = few and not (seals and any(spans[i].start > spans[i].exact_from for i in prompts))
        batch = Batch(spans, [*accumulate(sizes, initial=0)], decodes, prompts, short)
        for index, group in enumerate(self.groups):
            group.prepare(batch, [span.tables[index] for span in spans], uploads)
        if self.states:
            self.states.prepare(batch, uploads)
        return batch

    def prepare_largest(self, decodes: int, tokens: int, uploads: Uploads) -> None:
        """Prepares made-up work, at least as large as a short step's with so many decodes and tokens of prompts."""
        for group in self.groups:
            group.prepare_largest(decodes, tokens, uploads)
        if self.states:
            self.states.prepare_largest(decodes, tokens, uploads)

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sink_bias: Tensor | None = None) -> Tensor:
        group, depth, slices = self._places[layer]
        if slices == 1:
            return group.attention(depth, q, k, v, sink_bias)
        biases = [None] * slices if sink_bias is None else sink_bias.chunk(slices)
        parts = zip(*(x.chunk(slices, 1) for x in (q, k, v)), biases, strict=True)
        return self.ops.concatenate([group.attention(depth + i, *part) for i, part in enumerate(parts)])

    def recurrence(self, layer: int, x: Tensor, gates: Tensor, weights: RecurrentWeights) -> Tensor:
        assert self.states
        return self.states.recurrence(layer, x, gates, weights)

    def finish(self) -> None:
        for group in self.groups:
            group.finish()

    def coming_blocks(self) -> set[int]:
        """The blocks of the records that are still to be encoded."""
        return set().union(*(group.held.coming_blocks() for group in self.sealed))

    def settle(self) -> None:
        """Has all that follows on the device wait until every record is encoded."""
        for group in self.sealed:
            group.held.settle()

    def drop_graphs(self) -> None:
        """Has records encoded by eager launches again."""
        self.settle()
        for group in self.sealed:
            group.held.replays = []

    def move(self, moves: Mapping[int, int]) -> None:
        """Copies blocks to others."""
        self.settle()
        self.ops.copy_blocks(self.arena, self._moves.fill(list(moves.items())))

    def rebuild(self, pages: Sequence[PageAddress]) -> None:
        """Makes the hot copies of these pages from their records."""
        for index, group in enumerate(self.sealed):
            group.rebuild([page for page in pages if page.group == index])

    def copies(self, blocks: np.ndarray) -> Tensor:
        """For the leader, every worker's copy of these blocks, [workers, blocks, bytes]."""
        own, peers = self.arena.index_select(0, *on_device(self.ops.device, blocks))[None], self.ops.peers
        return own if peers.workers == 1 else peers.gather(own, [1] * peers.workers)

    def install(self, pages: Sequence[Sequence[PageAddress]], held: Sequence[Tensor] = ()) -> None:
        """Writes pages of every group, or states. Only the leader is given their bytes, in a row for each worker."""
        for page, data in zip_longest(pages, held):
            parts = self.stored_parts(page, {block: self.arena[block] for block in stored_blocks(page)})
            sizes, peers = [len(part) for part in parts], self.ops.peers
            rows = self.arena.new_empty(0, sum(sizes)) if peers.rank else data
            torch.split_with_sizes_copy(rows[0] if peers.workers == 1 else peers.scatter(rows), sizes, out=parts)

    def stored_parts(self, pages: Sequence[PageAddress], blocks: Mapping[int, Bytes]) -> list[Bytes]:
        """Views of `blocks` that, joined, are one page of every group, or a state, as this worker holds it."""
        if self.states and pages[0].group == len(self.groups):
            return self.states.stored_parts(pages[0], blocks)
        found: list[Bytes] = []
        for page in pages:
            group = self.sealed[page.group]
            for part, (start, end) in zip(group.parts, group.extents, strict=True):
                found.append(blocks[page.blocks[part]][start:end])
            found += (blocks[block][: group.layers * group.heads.sink_bytes] for block in page.sinks)
        return found
