"""Which part of a model one of several workers has. No torch."""

from typing import NamedTuple

_UNITS = (128, 64, 32, 16, 8, 4, 2, 1)
_EVEN_ENOUGH = 8  # units in a share, with which no worker has much more than another


class Share(NamedTuple):
    """Worker `rank` of so many. Worker 0 is the *leader*."""

    rank: int = 0
    workers: int = 1

    def everyones(self) -> list["Share"]:
        return [Share(rank, self.workers) for rank in range(self.workers)]

    def run(self, total: int, least_unit: int = 1) -> range:
        """Its share of so many things. It starts at a round number, which suits kernels and groups of weights."""
        units = (unit for unit in _UNITS if unit >= least_unit)
        fair = (u for u in units if total % (u * self.workers) == 0 or total >= _EVEN_ENOUGH * u * self.workers)
        unit = next(fair, least_unit)
        count = -(-total // unit)
        return range(*(min(count * rank // self.workers * unit, total) for rank in (self.rank, self.rank + 1)))

    def divides(self, queries: int, keys: int) -> bool:
        """Whether so many heads, in groups that share so many heads of keys, can be split."""
        return queries % self.workers == 0 and (keys % self.workers == 0 or self.workers % keys == 0)

    def heads(self, total: int) -> range:
        """Its share of so many heads. If there are fewer than workers, each is repeated on consecutive ones."""
        first = self.rank * total // self.workers
        return range(first, first + max(total // self.workers, 1))

    def repeats(self, heads: int) -> int:
        """How many workers have each of so many heads."""
        return max(self.workers // heads, 1)


WHOLE = Share()
