"""Cuts records and hot copies into blocks of one size, so that they share an arena and can't fragment it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import HotCode, LayerCode
from aquaserve.kv_cache.bundle import HALVES, Bundle
from aquaserve.kv_cache.layout import PageBlocks
from aquaserve.kv_cache.spec import CacheGroup, RecurrentGroup

MOST_RECORD_BLOCKS = 4  # each needs work lists of its own


class GroupPlacement(NamedTuple):
    """Where each layer of one group lies within a page's blocks. Codes are numbered by their place in the group."""

    group: CacheGroup
    blocks: PageBlocks
    codes: tuple[LayerCode, ...] = ()  # with offsets from the start of their own block
    parts: tuple[int, ...] = ()  # which of a record's blocks holds each layer
    hot: tuple[HotCode, ...] = ()
    slices: int = 1  # how many of the group's layers make one of the model's


class Placement(NamedTuple):
    """The block size that a mode uses, and how each group's pages are cut into such blocks."""

    mode: str
    block_bytes: int
    groups: tuple[GroupPlacement, ...]
    recent: int = 0  # as in Bundle
    recurrent: RecurrentGroup | None = None

    @property
    def code_bytes(self) -> int:
        parts = [getattr(code, half) for one in self.groups for code in (*one.codes, *one.hot) for half in HALVES]
        return sum(t.nbytes for part in parts for t in vars(part).values() if isinstance(t, torch.Tensor))

    @property
    def values_per_token(self) -> int:
        return sum(one.group.values_per_token for one in self.groups)

    @property
    def state_blocks(self) -> int:
        return self.recurrent.blocks(self.block_bytes) if self.recurrent else 0

    def bits_per_value(self, form: str) -> float:
        """The bits per value that a form really takes, padding included. `form` is an attribute of PageBlocks."""
        blocks = sum(getattr(one.blocks, form) for one in self.groups)
        return 8 * blocks * self.block_bytes / (PAGE * self.values_per_token)


def _first_fit(sizes: Sequence[int], block: int) -> list[tuple[int, int]]:
    """Places the largest size first, and each into the first block with room."""
    places, used = [(0, 0)] * len(sizes), [0] * len(sizes)
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        part = next(part for part, taken in enumerate(used) if taken + sizes[item] <= block)
        places[item] = part, used[part]
        used[part] += sizes[item]
    return places


def _tightest_fit(sizes: Sequence[int], block: int) -> list[tuple[int, int]]:
    """Gives each block in turn the subset of the sizes that fills it most."""
    places, unit, part = [(0, 0)] * len(sizes), math.gcd(*sizes), 0
    left = sorted(range(len(sizes)), key=lambda item: -sizes[item])
    while left:
        totals, fitting = [1], (2 << block // unit) - 1  # bit t of totals[n]: some of the first n add up to t units
        for item in left:
            totals.append((totals[-1] | totals[-1] << sizes[item] // unit) & fitting)
        end = (totals[-1].bit_length() - 1) * unit
        for n in reversed(range(len(left))):
            if not totals[n] >> end // unit & 1:
                item = left.pop(n)
                end -= sizes[item]
                places[item] = part, end
        part += 1
    return places


def _count(places: Sequence[tuple[int, int]]) -> int:
    return max((part + 1 for part, _ in places), default=0)


def _min_blocks(sizes: Sequence[int], block: int) -> int:
    return -(-sum(sizes) // block)


def _pack(sizes: Sequence[int], block: int) -> list[tuple[int, int]]:
    """Packs items of these sizes into few blocks, and returns each one's (block, offset)."""
    places = _first_fit(sizes, block)
    if _min_blocks(sizes, block) < _count(places):
        return min(places, _tightest_fit(sizes, block), key=_count)
    return places


def _blocks(sizes: Sequence[int], block: int) -> int:
    return _count(_pack(sizes, block))


def _best_block(kinds: list[list[int]], least: int) -> int:
    """The block size that wastes the smallest shares of each kind of page. Larger ones win ties."""
    if len(kinds) == 1:
        return -(-max(least, sum(kinds[0])) // 256) * 256
    even = [sum(kinds[0]) / parts for parts in range(1, MOST_RECORD_BLOCKS + 1)]
    sizes = {-(-max(least, int(size * (1 + slack / 200))) // 256) * 256 for size in even for slack in range(40)}

    def waste(size: int, blocks: Callable[[Sequence[int], int], int]) -> tuple[float, int]:
        return sum(blocks(kind, size) * size / sum(kind) for kind in kinds), -size

    best = math.inf, 0
    for size in sorted(sizes, key=lambda size: waste(size, _min_blocks)):
        if waste(size, _min_blocks) >= best:  # packing is slow, and none of the rest could win
            break
        best = min(best, waste(size, _blocks))
    return -best[1]


def _exact_blocks(group: CacheGroup, block: int) -> int:
    return -(-len(group.layers) * group.attention.heads.kv // (block // group.attention.heads.slab_bytes))


def _codes(mode: str, own: range, bundle: Bundle) -> tuple[list[LayerCode], list[HotCode], list[int], list[int]]:
    """These codes, in the forms that the mode has, and the bytes of each layer's record and of each hot slab."""
    codes = [replace(bundle.codes[index], layer=i) for i, index in enumerate(own) if mode != "direct"]
    hot = [replace(bundle.hot[index], layer=i) for i, index in enumerate(own) if mode != "aqua"]
    slabs = [size for code in hot for size in code.slab_bytes()]
    return codes, hot, [code.keys.nbytes + code.values.nbytes for code in codes], slabs


def place(
    mode: str, groups: Sequence[CacheGroup], bundle: Bundle | None, recurrent: RecurrentGroup | None = None
) -> Placement:
    """Chooses the block size and packs each group's pages. With no bundle the mode is exact, whatever is asked."""
    if bundle and mode != "exact":
        groups = [group.sliced(bundle.slices) for group in groups]
    shapes = [(len(group.layers), group.attention.heads) for group in groups]
    least = max(recurrent.shape.tile_bytes if recurrent else 0, *(heads.slab_bytes for _, heads in shapes))
    if bundle is None or mode == "exact":
        block = max(least, math.gcd(*(layers * heads.kv * heads.slab_bytes for layers, heads in shapes)))
        exact = tuple(GroupPlacement(group, PageBlocks(_exact_blocks(group, block))) for group in groups)
        return Placement("exact", block, exact, recurrent=recurrent)

    starts = accumulate((layers for layers, _ in shapes), initial=0)
    coded = [_codes(mode, range(*ends), bundle) for ends in pairwise(starts)]
    kinds = [sizes for _, _, records, slabs in coded for sizes in (records, slabs) if sizes]
    block = _best_block(kinds, max(least, *map(max, kinds), *(layers * heads.sink_bytes for layers, heads in shapes)))
    placed = []
    for group, (codes, hot, records, slabs) in zip(groups, coded, strict=True):
        record_places, slab_places = _pack(records, block), _pack(slabs, block)
        codes = [
            LayerCode(code.layer, replace(code.keys, offset=at), replace(code.values, offset=at + code.keys.nbytes))
            for code, (_, at) in zip(codes, record_places, strict=True)
        ]
        where = torch.tensor(slab_places, dtype=torch.int32).view(len(hot), group.attention.heads.kv, 2)
        hot = [replace(code, places=own) for code, own in zip(hot, where, strict=True)]
        blocks = PageBlocks(0, _count(record_places), _count(slab_places), _exact_blocks(group, block), sinks=1)
        parts = tuple(part for part, _ in record_places)
        placed.append(GroupPlacement(group, blocks, tuple(codes), parts, tuple(hot), bundle.slices))
    return Placement(mode, block, tuple(placed), bundle.recent, recurrent)
