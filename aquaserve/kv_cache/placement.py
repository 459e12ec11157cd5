"""Cuts records and hot copies into blocks of one size, so that they share an arena and can't fragment it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import Code, Heads, HotBasis, HotCode, LayerCode
from aquaserve.kv_cache.bundle import HALVES, Bundle, unplaced_hot_code
from aquaserve.kv_cache.layout import PageBlocks
from aquaserve.kv_cache.spec import CacheGroup, RecurrentGroup
from aquaserve.parallel.share import WHOLE, Share

MOST_RECORD_BLOCKS = 4  # each needs work lists of its own
STRIPE_UNIT = 16  # bytes. It divides each part of a record, and so each stripe.


class Stripes(NamedTuple):
    """How a group's records are coded when several workers each hold a stripe of them."""

    heads: Heads  # of one slice of a whole layer
    slices: int
    codes: tuple[LayerCode, ...]  # of each slice, with offsets from the start of their layer's part of a record


class GroupPlacement(NamedTuple):
    """Where each layer of one group lies within a page's blocks. Codes are numbered by their place in the group."""

    group: CacheGroup
    blocks: PageBlocks
    codes: tuple[LayerCode, ...] = ()  # with offsets from the start of their own block. With stripes, only means.
    parts: tuple[int, ...] = ()  # which of a record's blocks holds each layer
    extents: tuple[tuple[int, int], ...] = ()  # and from which byte to which
    record_sizes: tuple[int, ...] = ()  # the bytes of each layer's record, on all workers
    hot: tuple[HotCode, ...] = ()
    slices: int = 1  # how many of the group's layers make one of the model's
    stripes: Stripes | None = None


class Placement(NamedTuple):
    """The block size that a mode uses, and how one worker's share of each group's pages is cut into such blocks."""

    mode: str
    block_bytes: int
    groups: tuple[GroupPlacement, ...]
    recent: int = 0  # as in Bundle
    whole_recurrent: RecurrentGroup | None = None
    share: Share = WHOLE
    repeats: int = 1  # how many workers have each head of keys and values

    @property
    def recurrent(self) -> RecurrentGroup | None:
        whole = self.whole_recurrent
        return whole and whole._replace(shape=whole.shape.shared(self.share))

    @property
    def code_bytes(self) -> int:
        codes = [code for one in self.groups for code in (*(one.stripes or one).codes, *one.hot)]
        parts = [getattr(code, half) for code in codes for half in HALVES]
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
        return 8 * blocks * self.block_bytes * self.repeats / (PAGE * self.values_per_token)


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


def _at(code: LayerCode, offset: int) -> LayerCode:
    return LayerCode(
        code.layer, replace(code.keys, offset=offset), replace(code.values, offset=offset + code.keys.nbytes)
    )


def _own_heads(slices: Sequence[Tensor], heads: int, share: Share) -> Tensor:
    """One worker's part of tensors that run over the heads, given slice by slice."""
    own = share.heads(heads)
    return torch.cat(list(slices)).unflatten(0, (heads, -1))[own.start : own.stop].flatten(0, 1).clone()


def _own_hot_code(layer: int, slices: Sequence[HotCode], heads: int, share: Share) -> HotCode:
    keys, values = (
        HotBasis(
            *(_own_heads(parts, heads, share) for parts in zip(*(vars(basis).values() for basis in bases), strict=True))
        )
        for bases in ([code.keys for code in slices], [code.values for code in slices])
    )
    mean = _own_heads([code.mean for code in slices], heads, share)
    return unplaced_hot_code(layer, keys, values, mean, slices[0].reach)


def _own_means(layer: int, slices: Sequence[LayerCode], heads: int, share: Share) -> LayerCode:
    """A code with no components, which is all that it takes to read a slot that another worker has decoded."""

    def only_mean(parts: Sequence[Code]) -> Code:
        mean = _own_heads([part.mean for part in parts], heads, share)
        none = mean.new_empty(0, len(mean), dtype=torch.float16)
        return Code(mean, none, none.T, none, torch.zeros(0, dtype=torch.int32), parts[0].grids, 0)

    return LayerCode(layer, only_mean([code.keys for code in slices]), only_mean([code.values for code in slices]))


class _Coded(NamedTuple):
    """One worker's codes for a group, in the forms that the mode has, before they have places."""

    group: CacheGroup
    codes: list[LayerCode]
    hot: list[HotCode]
    record_sizes: list[int]
    held: list[int]  # the bytes that a worker holds of each of those
    slabs: list[list[int]]  # the bytes of each worker's hot slabs
    stripes: Stripes | None = None


def _coded(mode: str, group: CacheGroup, own: range, bundle: Bundle, share: Share) -> _Coded:
    """`own` are the group's places among the bundle's codes."""
    codes = [replace(bundle.codes[index], layer=i) for i, index in enumerate(own) if mode != "direct"]
    hot = [replace(bundle.hot[index], layer=i) for i, index in enumerate(own) if mode != "aqua"]
    sizes, slabs = [code.keys.nbytes + code.values.nbytes for code in codes], [code.slab_bytes() for code in hot]
    if share.workers == 1:
        return _Coded(group.sliced(bundle.slices), codes, hot, sizes, sizes, [[*chain(*slabs)]])

    heads, layers = group.attention.heads, [slice(i, i + bundle.slices) for i in range(0, len(own), bundle.slices)]
    stripes = None
    if codes:
        offsets = [offset for layer in layers for offset in accumulate(sizes[layer][:-1], initial=0)]
        stripes = Stripes(heads.sliced(bundle.slices), bundle.slices, tuple(map(_at, codes, offsets)))
        codes = [_own_means(i, codes[layer], heads.kv, share) for i, layer in enumerate(layers)]
        sizes = [sum(sizes[layer]) for layer in layers]
    if hot:
        hot = [_own_hot_code(i, hot[layer], heads.kv, share) for i, layer in enumerate(layers)]
        slabs = [[*chain(*slabs[layer])] for layer in layers]
    held = [-(-size // (share.workers * STRIPE_UNIT)) * STRIPE_UNIT for size in sizes]
    everyones = [[layer[head] for layer in slabs for head in one.heads(heads.kv)] for one in share.everyones()]
    return _Coded(group.shared(share), codes, hot, sizes, held, everyones, stripes)


def _placed(coded: _Coded, block: int, slices: int, rank: int) -> GroupPlacement:
    """Every worker's hot copy takes as many blocks as that of the one whose heads are the widest."""
    group, records, slabs = coded.group, _pack(coded.held, block), [_pack(own, block) for own in coded.slabs]
    where = torch.tensor(slabs[rank], dtype=torch.int32).view(len(coded.hot), group.attention.heads.kv, 2)
    return GroupPlacement(
        group,
        PageBlocks(0, _count(records), max(map(_count, slabs)), _exact_blocks(group, block), sinks=1),
        tuple(_at(code, start) for code, (_, start) in zip(coded.codes, records, strict=True)),
        tuple(part for part, _ in records),
        tuple((start, start + size) for (_, start), size in zip(records, coded.held, strict=True)),
        tuple(coded.record_sizes),
        tuple(replace(code, places=own) for code, own in zip(coded.hot, where, strict=True)),
        slices,
        coded.stripes,
    )


def place(
    mode: str,
    groups: Sequence[CacheGroup],
    bundle: Bundle | None,
    recurrent: RecurrentGroup | None = None,
    share: Share = WHOLE,
) -> Placement:
    """Chooses the block size and packs each group's pages. With no bundle the mode is exact, whatever is asked.

    The block size and the numbers of blocks are the same for every worker's `share`.
    """
    heads = [group.attention.heads for group in groups]
    least = max(recurrent.shape.tile_bytes if recurrent else 0, *(one.slab_bytes for one in heads))
    workers = recurrent, share, share.repeats(heads[0].kv)
    if bundle is None or mode == "exact":
        groups = [group.shared(share) for group in groups]
        pages = (len(group.layers) * group.attention.heads.kv * group.attention.heads.slab_bytes for group in groups)
        block = max(least, math.gcd(*pages))
        exact = tuple(GroupPlacement(group, PageBlocks(_exact_blocks(group, block))) for group in groups)
        return Placement("exact", block, exact, 0, *workers)

    ends = pairwise(accumulate((len(group.layers) * bundle.slices for group in groups), initial=0))
    coded = [_coded(mode, group, range(*own), bundle, share) for group, own in zip(groups, ends, strict=True)]
    kinds = [sizes for one in coded for sizes in (one.held, max(one.slabs, key=sum)) if sizes]
    sinks = (len(one.group.layers) * one.group.attention.heads.sink_bytes for one in coded)
    block = _best_block(kinds, max(least, *(size for one in coded for size in chain(one.held, *one.slabs)), *sinks))
    slices = bundle.slices if share.workers == 1 else 1
    return Placement(
        mode, block, tuple(_placed(one, block, slices, share.rank) for one in coded), bundle.recent, *workers
    )
