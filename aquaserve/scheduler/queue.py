"""The order in which sequences are served: by priority, then with each request's share first, then by arrival.

A request may have a thousand choices. So many of them at a time are its *share*, and stand in line like any other
request. The rest are *surplus*: they take only room that nobody else wants, and give it up when somebody does. When a
choice ends, the next joins the share, at the back of the line. So a large request neither holds up others nor starves.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import count

from aquaserve.scheduler.sequence import Rank, Sequence

SHARE = 8  # choices of one request


class Ranks:
    """Gives each sequence its rank."""

    def __init__(self, share: int) -> None:
        self._share, self._arrivals = share, count()
        self._surplus: dict[int, OrderedDict[Sequence, None]] = {}  # by the request that they belong to
        self._sizes: dict[int, int] = {}

    def enter(self, sequence: Sequence) -> Rank:
        group = sequence.group
        self._sizes[group] = self._sizes.get(group, 0) + 1
        if surplus := self._sizes[group] > self._share:
            self._surplus.setdefault(group, OrderedDict())[sequence] = None
        return Rank(sequence.params.priority, surplus, next(self._arrivals))

    def leave(self, sequence: Sequence) -> tuple[Sequence, Rank] | None:
        """Forgets an ended sequence. Returns the one that takes its place in the share, with its new rank."""
        group, heir = sequence.group, None
        if sequence.rank.surplus:
            del self._surplus[group][sequence]
        elif surplus := self._surplus.get(group):
            heir, _ = surplus.popitem(last=False)
        self._sizes[group] -= 1
        if not self._sizes[group]:
            del self._sizes[group]
            self._surplus.pop(group, None)
        return (heir, Rank(heir.params.priority, False, next(self._arrivals))) if heir else None


class WaitingQueue(Mapping[int, Sequence]):
    """Sequences by id, in the order of their ranks."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Sequence, int]] = {}
        self._by_rank: list[tuple[Rank, int]] = []
        self._by_work: list[tuple[tuple[int, bool], int, Rank, int]] = []

    def __getitem__(self, id: int) -> Sequence:
        return self._entries[id][0]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[int]:
        return (id for _, id in self._by_rank)

    def youngest_first(self) -> Iterator[Sequence]:
        return (self[id] for _, id in reversed(self._by_rank))

    def shortest(self) -> tuple[Sequence, int]:
        """Of the sequences that have the first one's precedence, that with the fewest tokens to compute, and those."""
        return self._entries[self._by_work[0][-1]]

    def add(self, sequence: Sequence, work: int) -> None:
        """`work` is how many of its tokens are not cached. Its rank must not change while it waits."""
        self._entries[sequence.id] = sequence, work
        insort(self._by_rank, (sequence.rank, sequence.id))
        insort(self._by_work, (sequence.rank.precedence, work, sequence.rank, sequence.id))

    def remove(self, sequence: Sequence) -> int:
        """Returns its work."""
        rank, (_, work) = sequence.rank, self._entries.pop(sequence.id)
        del self._by_rank[bisect_left(self._by_rank, (rank, sequence.id))]
        del self._by_work[bisect_left(self._by_work, (rank.precedence, work, rank, sequence.id))]
        return work
