"""Which blocks of the arena a sequence holds. No torch."""

from dataclasses import dataclass
from typing import NamedTuple

from aquaserve.paging import PAGE, pages_for


@dataclass(frozen=True)
class Geometry:
    """How a budget is spent. Each page takes one block: its exact values, or its record.

    With records, a sequence also holds `tail_blocks` for its unfinished page and one for its sinks. A page takes its
    record's block when it opens, so sealing it never waits for memory.
    """

    block_bytes: int
    blocks: int
    max_length: int  # of a sequence, in tokens
    tail_blocks: int = 0  # this and the rest are 0 for the exact form
    scratch_pages: int = 0  # how many records one step can rebuild or encode
    staging_pages: int = 0  # how many pages one step can encode straight from a prompt
    side_bytes: int = 0  # scratch and staging

    @property
    def seals(self) -> bool:
        return self.tail_blocks > 0

    @property
    def fixed_blocks(self) -> int:
        return self.tail_blocks + self.seals

    @property
    def pages(self) -> int:
        """How many fit, in one sequence."""
        return self.blocks - self.fixed_blocks

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes + self.side_bytes

    def blocks_for(self, tokens: int) -> int:
        return self.fixed_blocks + pages_for(tokens)

    def slots_for(self, start: int, end: int) -> int:
        """The scratch slots that computing these positions takes: the records before them, and the pages they fill."""
        return (start if start % PAGE else end) // PAGE if self.seals else 0


class Span(NamedTuple):
    """Positions `start` to `end` of a sequence, to be computed in one step.

    With records, a span that starts inside a page ends inside it, or at its end. Whole pages are encoded within the
    step, and the rest goes to the tail.
    """

    start: int
    end: int
    blocks: tuple[int, ...]  # the tail's, the sinks', and then one a page
    seal_tail: bool  # the tail holds the whole page before `start`, which must be sealed first


class BlockPool:
    """The last block freed is the next one used, so that memory which was never needed is never touched."""

    def __init__(self, blocks: int) -> None:
        self._free = list(reversed(range(blocks)))

    def __len__(self) -> int:
        return len(self._free)

    def take(self, count: int) -> tuple[int, ...]:
        return tuple(self._free.pop() for _ in range(count))

    def give(self, blocks: tuple[int, ...]) -> None:
        self._free.extend(reversed(blocks))
