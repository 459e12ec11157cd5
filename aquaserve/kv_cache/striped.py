"""Encodes and decodes records when workers split the heads.

A record is coded across all of a layer's heads, whatever the number of workers, so that one bundle and one disk cache
serve any. Pages are dealt out by their scratch slots, and one worker does all the arithmetic of each:

    encoding    every worker's heads → the page's coder → a *stripe* of the record's bytes to every worker
    decoding    every worker's stripe → the page's coder → every worker's heads, in its own scratch slot

Stripes fill all the workers' arenas alike, so one pool of blocks serves them, and the scheduler knows of no worker.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import ExactPages, LayerCode, Records
from aquaserve.kernels.transfer import Uploads, on_device
from aquaserve.kernels.worklist import EncodeItem
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import GroupPlacement
from aquaserve.kv_cache.records import PageToEncode, RecordCoder

_WORD = torch.int64  # bytes are moved as these, since indexing costs the same for an element of any size


class _Deal(NamedTuple):
    """Some pages, in the order of their coders. The tensors are on the device."""

    counts: list[int]  # that each worker codes
    own: int
    blocks: Tensor  # [pages, blocks in a record]
    slots: Tensor
    own_slots: Tensor  # in the scratch that has all the heads
    entries: Tensor


class WholeLayers(NamedTuple):
    """What the coders of one group share on a worker: the codes of all the heads, and the scratch for them."""

    codes: Sequence[LayerCode]  # for each slice of each layer
    scratch: Tensor


def coded_slots(slots: int, workers: int) -> int:
    """The most of so many consecutive slots that are dealt to one worker."""
    return -(-slots // workers)


def coding_bytes(ops: Backend, layout: CacheLayout, placement: GroupPlacement, workers: int) -> int:
    """What a worker needs for a group's StripedCoders beside the layout's bytes, with what passes through them."""
    if not (stripes := placement.stripes):
        return 0
    heads, sizes = stripes.heads, [workers * (end - start) for start, end in placement.extents]
    slot, layer = ops.scratch(1, heads, torch.device("meta")).nbytes, stripes.slices * heads.kv * heads.slab_bytes
    own, held = (coded_slots(count, workers) for count in (layout.scratch_pages, layout.encoding_batch))
    passing = 3 * own * slot * stripes.slices + 2 * max(layout.staging_pages, held * len(sizes)) * layer
    return own * (slot + max(sizes)) + layout.staging_pages * layer + held * (len(sizes) * layer + sum(sizes)) + passing


class StripedCoder(RecordCoder):
    """A RecordCoder on one of several workers, which must all make the same calls."""

    def __init__(
        self,
        ops: Backend,
        records: Sequence[Records],
        placement: GroupPlacement,
        whole: WholeLayers,
        encodes: int,
        rebuilds: int = 0,
        *,
        all_layers: bool = False,
    ) -> None:
        """The counts are the most pages that this worker codes. It has room for one of their layers, or for all."""
        assert placement.stripes
        super().__init__(ops, records, whole.codes, [0], encodes, rebuilds)
        self._peers, self._scratch, self._parts = ops.peers, whole.scratch, placement.parts
        self._extents, self._slices, heads = placement.extents, placement.stripes.slices, placement.stripes.heads
        sizes = [ops.peers.workers * (end - start) for start, end in self._extents]
        starts = accumulate(sizes, initial=0) if all_layers else [0] * len(sizes)
        buffer = ops.empty(
            max(encodes, rebuilds, 1), sum(sizes) if all_layers else max(sizes), dtype=torch.uint8
        ).zero_()
        self._whole_records = [
            Records(heads, buffer[:, start : start + size], whole.scratch, own.rope)
            for start, size, own in zip(starts, sizes, records, strict=False)
        ]
        slabs = (len(sizes) if all_layers else 1) * self._slices * heads.kv
        table = torch.arange(encodes, dtype=torch.int32, device=ops.device)[:, None]
        self._pages = ExactPages(heads, ops.empty(encodes, slabs * heads.slab_bytes, dtype=torch.uint8), table)
        self._to_encode: _Deal | None = None
        self._to_rebuild: _Deal | None = None
        self._first_pages: list[tuple[int, int]] = []  # their places in the deal, and their sinks' blocks
        self._reads_slots = False

    def _deal(self, blocks: np.ndarray, slots: np.ndarray, entries: np.ndarray) -> tuple[_Deal, np.ndarray, np.ndarray]:
        """Also returns the pages' order, and this worker's among them."""
        own_slots, coders = np.divmod(slots, self._peers.workers)
        order, own = coders.argsort(kind="stable"), np.flatnonzero(coders == self._peers.rank)
        sent = on_device(self._ops.device, blocks[order], slots[order], own_slots[own], entries[order])
        return _Deal(np.bincount(coders, minlength=self._peers.workers).tolist(), len(own), *sent), order, own

    def plan_encodes(self, pages: Sequence[PageToEncode], uploads: Uploads, *, reads_slots: bool = False) -> None:
        self._to_encode, self._reads_slots = None, reads_slots
        if not pages:
            return
        entries, _, blocks, slots, _ = (np.array(column, np.int64) for column in zip(*pages, strict=True))
        self._to_encode, order, own = self._deal(blocks, slots, entries)
        self._first_pages = [(place, pages[i].sinks) for place, i in enumerate(order) if not pages[i].page]
        items = [EncodeItem(row, pages[i].page, row, slots[i] // self._peers.workers, -1) for row, i in enumerate(own)]
        self._encodes[0].fill(items, uploads)

    def plan_rebuilds(self, pages: Sequence[Sequence[tuple[int, int]]], uploads: Uploads) -> None:
        self._to_rebuild = None
        if not pages[0]:
            return
        items = np.array(pages, np.int64)
        slots = items[0, :, 1]
        self._to_rebuild, _, own = self._deal(items[:, :, 0].T, slots, slots)
        self._rebuilds[0].fill(np.column_stack([np.arange(len(own)), slots[own] // self._peers.workers]), uploads)

    def encode(self, layer: int, source: ExactPages, depth: int) -> None:
        def encode() -> None:
            if deal := self._to_encode:
                self._gather_heads(deal, source, range(depth, depth + 1), layer)
                states: list[Tensor] = []
                for index in range(self._slices):
                    self._encode_slice(layer, index, 0)
                    states += self._state(deal, layer, index) if self._reads_slots else ()
                self._scatter_stripes(deal, range(layer, layer + 1))
                if states:
                    self._scatter_heads(deal, layer, states)

        self._ops.call(encode)

    def rebuild(self, layer: int) -> None:
        def rebuild() -> None:
            if deal := self._to_rebuild:
                self._gather_stripes(deal, layer)
                states: list[Tensor] = []
                for index in range(self._slices):
                    code = self._codes[layer * self._slices + index]
                    self._ops.rebuild(self._whole_records[layer], self._rebuilds[0], code)
                    states += self._state(deal, layer, index)
                self._scatter_heads(deal, layer, states)

        self._ops.call(rebuild)

    def begin_pages(self, source: ExactPages) -> None:
        assert self._to_encode
        self._gather_heads(self._to_encode, source, range(len(self._extents)), 0)

    def encode_pages(self, source: ExactPages) -> None:
        for layer in range(len(self._extents)):
            for index in range(self._slices):
                self._encode_slice(layer, index, layer)

    def end_pages(self) -> None:
        assert self._to_encode
        self._scatter_stripes(self._to_encode, range(len(self._extents)))

    def _encode_slice(self, layer: int, index: int, depth: int) -> None:
        code, source_layer = self._codes[layer * self._slices + index], depth * self._slices + index
        self._ops.encode(self._whole_records[layer], self._encodes[0], code, self._pages, source_layer)

    def _to_coders(self, deal: _Deal, x: Tensor) -> Tensor:
        """From a row for each page, to [workers, this worker's pages, …]."""
        workers = self._peers.workers
        return self._peers.all_to_all(x, deal.counts, [deal.own] * workers).unflatten(0, (workers, deal.own))

    def _from_coders(self, deal: _Deal, x: Tensor) -> Tensor:
        """The other way."""
        return self._peers.all_to_all(x.flatten(0, 1), [deal.own] * self._peers.workers, deal.counts)

    def _gather_heads(self, deal: _Deal, source: ExactPages, depths: range, first_layer: int) -> None:
        """Brings some layers of exact pages to their coders. Each worker keeps its own heads' sinks."""
        heads, each = source.heads, source.slabs_per_block
        numbers = torch.arange(depths.start * heads.kv, depths.stop * heads.kv, device=self._ops.device)
        blocks = source.arena[:, : each * heads.slab_bytes].view(_WORD).unflatten(1, (each, -1))
        slabs = blocks[source.table[deal.entries][:, numbers // each], numbers % each].unflatten(1, (len(depths), -1))
        for place, block in self._first_pages:
            keys, values = slabs[place].view(heads.dtype).chunk(2, 2)
            keys = keys.unflatten(2, (heads.size, PAGE)).permute(0, 3, 1, 2)
            values = values.unflatten(2, (PAGE, heads.size)).transpose(1, 2)
            start = first_layer * heads.sink_bytes
            kept = self._records[0].arena[block, start : start + len(depths) * heads.sink_bytes]
            kept.copy_(torch.stack([keys[:, :SINKS], values[:, :SINKS]], 1).flatten().view(torch.uint8))
        repeats = self._peers.share.repeats(self._slices * self._pages.heads.kv)
        arrived = self._to_coders(deal, slabs)[::repeats].movedim(0, 2)
        self._pages.arena[: deal.own].view(_WORD).view(arrived.shape).copy_(arrived)

    def _stripes(self, deal: _Deal, layer: int) -> Tensor:
        """A view of this worker's records of one layer, [workers, pages, words in a stripe]."""
        whole = self._whole_records[layer].arena.view(_WORD)
        return whole.unflatten(1, (self._peers.workers, -1))[: deal.own].transpose(0, 1)

    def _in_arena(self, first: int, last: int) -> Tensor:
        """A view of where each block would hold the stripes from one layer to another."""
        return self._records[0].arena[:, self._extents[first][0] : self._extents[last][1]].view(_WORD)

    def _scatter_stripes(self, deal: _Deal, layers: range) -> None:
        in_order = sorted(layers, key=lambda layer: (self._parts[layer], self._extents[layer]))
        for part, run in groupby(in_order, self._parts.__getitem__):
            own = list(run)
            stripes = torch.cat([self._stripes(deal, layer) for layer in own], 2)
            self._in_arena(own[0], own[-1])[deal.blocks[:, part]] = self._from_coders(deal, stripes)

    def _gather_stripes(self, deal: _Deal, layer: int) -> None:
        own = self._in_arena(layer, layer)[deal.blocks[:, self._parts[layer]]]
        self._stripes(deal, layer).copy_(self._to_coders(deal, own))

    def _state(self, deal: _Deal, layer: int, index: int) -> list[Tensor]:
        """Copies of the keys and the values of a slice that was just coded, since the next overwrites them."""
        return [half[deal.own_slots] for half in self._ops.states(self._scratch, layer * self._slices + index)]

    def _scatter_heads(self, deal: _Deal, layer: int, states: Sequence[Tensor]) -> None:
        """Puts each worker's heads of the slices' `states` in its own slots, as if it had decoded them."""
        targets = self._ops.states(self._records[layer].scratch, layer)
        both = torch.cat([*states[::2], *states[1::2]], 1).unflatten(1, (2, -1, targets[0].shape[1])).movedim(2, 0)
        repeats = self._peers.workers // len(both)
        arrived = self._from_coders(deal, both[:, None].expand(-1, repeats, *both.shape[1:]).flatten(0, 1))
        for target, half in zip(targets, arrived.unbind(1), strict=True):
            target[deal.slots] = half
