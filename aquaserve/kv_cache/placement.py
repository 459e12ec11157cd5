"""Cuts records and hot copies into blocks of one size, so that they share an arena and can't fragment it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import Heads, HotCode, LayerCode
from aquaserve.kv_cache.bundle import HALVES, Bundle

MOST_RECORD_BLOCKS = 4  # each needs work lists of its own


@dataclass(frozen=True)
class Placement:
    block_bytes: int
    codes: tuple[LayerCode, ...] = ()  # with offsets from the start of their own block
    parts: tuple[int, ...] = ()  # which of a record's blocks holds each layer
    hot: tuple[HotCode, ...] = ()
    hot_blocks: int = 0

    @property
    def code_bytes(self) -> int:
        parts = [getattr(code, half) for code in (*self.codes, *self.hot) for half in HALVES]
        return sum(t.nbytes for part in parts for t in vars(part).values() if isinstance(t, torch.Tensor))

    @property
    def record_blocks(self) -> int:
        return max(self.parts, default=-1) + 1


def bits_per_value(page_bytes: int, heads: Heads, layers: int) -> float:
    return 8 * page_bytes / (PAGE * layers * 2 * heads.width)


def _first_fit(sizes: Sequence[int], block: int) -> list[tuple[int, int]]:
    """The largest first, each into the first block with room."""
    places, used = [(0, 0)] * len(sizes), [0] * len(sizes)
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        part = next(part for part, taken in enumerate(used) if taken + sizes[item] <= block)
        places[item] = part, used[part]
        used[part] += sizes[item]
    return places


def _tightest_fit(sizes: Sequence[int], block: int) -> list[tuple[int, int]]:
    """Each block in turn takes the subset that fills it most."""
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


def _fewest(sizes: Sequence[int], block: int) -> int:
    return -(-sum(sizes) // block)


def _pack(sizes: Sequence[int], block: int) -> list[tuple[int, int]]:
    """A (block, offset) for each size."""
    places = _first_fit(sizes, block)
    if _fewest(sizes, block) < _count(places):
        return min(places, _tightest_fit(sizes, block), key=_count)
    return places


def _blocks(sizes: Sequence[int], block: int) -> int:
    return _count(_pack(sizes, block))


def _best_block(kinds: list[list[int]], least: int) -> int:
    """The size that wastes the smallest shares of each kind of page. Larger ones win ties."""
    if len(kinds) == 1:
        return -(-max(least, sum(kinds[0])) // 256) * 256
    even = [sum(kinds[0]) / parts for parts in range(1, MOST_RECORD_BLOCKS + 1)]
    sizes = {-(-max(least, int(size * (1 + slack / 200))) // 256) * 256 for size in even for slack in range(40)}

    def waste(size: int, blocks: Callable[[Sequence[int], int], int]) -> tuple[float, int]:
        return sum(blocks(kind, size) * size / sum(kind) for kind in kinds), -size

    best = math.inf, 0
    for size in sorted(sizes, key=lambda size: waste(size, _fewest)):
        if waste(size, _fewest) >= best:  # packing is slow, and none of the rest could win
            break
        best = min(best, waste(size, _blocks))
    return -best[1]


def place(form: str, heads: Heads, layers: int, bundle: Bundle | None) -> Placement:
    if bundle is None or form == "exact":
        return Placement(layers * heads.kv * heads.slab_bytes)
    codes, hot = () if form == "direct" else bundle.codes, () if form == "aqua" else bundle.hot
    records = [code.keys.nbytes + code.values.nbytes for code in codes]
    slabs = [code.slab_bytes for code in hot for _ in range(heads.kv)]
    least = max(heads.slab_bytes, layers * heads.sink_bytes, *records, *slabs)  # a block takes a tail's slab, or sinks
    block = _best_block([kind for kind in (records, slabs) if kind], least)

    places = _pack(records, block)
    codes = tuple(
        LayerCode(code.layer, replace(code.keys, offset=at), replace(code.values, offset=at + code.keys.nbytes))
        for code, (_, at) in zip(codes, places, strict=True)
    )
    where = torch.tensor(_pack(slabs, block), dtype=torch.int32).view(len(hot), heads.kv, 2)
    hot = tuple(replace(code, places=own) for code, own in zip(hot, where, strict=True))
    return Placement(block, codes, tuple(part for part, _ in places), hot, _blocks(slabs, block))
