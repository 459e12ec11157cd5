"""Finds the longest cached prefix that a sequence can go on from.

That takes every page of a group that attends to all, the last window's pages of a group that has one, and a snapshot
of the recurrent state at its end, if the model has one.
"""

from typing import NamedTuple

from aquaserve.kv_cache.block_pool import ABSENT, BlockPool, Page
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.scheduler.sequence import Sequence


class PrefixHit(NamedTuple):
    """What the cache has of the pages that follow a sequence's own."""

    pages: list[list[Page]]  # for each group, as many
    snapshot: list[Page]  # the one that follows them, if the model needs one
    matched: int = 0  # how many there would be, with no need for windows or snapshots


def longest_prefix(pool: BlockPool, layout: CacheLayout, sequence: Sequence, wanted: range) -> PrefixHit:
    """With windows or a recurrent state a waiting sequence has no pages of its own, so `wanted` starts at 0."""
    hot, groups = sequence.length <= layout.hot_length, range(len(layout.groups))
    windowed = [group for group, window in enumerate(layout.windows) if window]
    found = {g: pool.match(g, map(sequence.key, wanted), hot) for g in groups if g not in windowed}
    matched = min(map(len, found.values()), default=len(wanted))
    found |= {g: [pool.find(g, sequence.key(number), hot) for number in range(matched)] for g in windowed}

    def snapshot(pages: int) -> list[Page]:
        return [pool.find(len(groups), sequence.key(pages - 1))] if layout.state and pages else []

    def usable(pages: int) -> bool:
        needed = (found[g][n] for g in windowed for n in reversed(range(layout.first_needed(g, pages), pages)))
        return ABSENT not in snapshot(pages) and ABSENT not in needed

    count = next(filter(usable, range(matched, -1, -1)))
    firsts = [layout.first_needed(group, count) for group in groups]
    pages = [[ABSENT] * first + found[group][first:count] for group, first in enumerate(firsts)]
    return PrefixHit(pages, snapshot(count), matched)
