"""How the cache's bytes are divided, and where a page lies in them. Plain data, with no torch."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from aquaserve.config.paging import PAGE, pages_for


class PageBlocks(NamedTuple):
    """How many of the arena's blocks each part of a page takes. A part that the mode doesn't have takes none."""

    exact: int = 0
    record: int = 0
    hot: int = 0
    tail: int = 0  # a running sequence's unfinished page, which stays exact until it is sealed
    sinks: int = 0  # page 0's first tokens, which always stay exact

    @property
    def kept(self) -> int:
        """The blocks of the form that every page has."""
        return self.exact or self.record or self.hot

    @property
    def copy(self) -> int:
        """The blocks of a hot copy that can be dropped, because the page also has a record."""
        return self.hot if self.record else 0

    @property
    def running(self) -> int:
        """The blocks of a running sequence's page."""
        return self.kept + self.copy

    @property
    def fixed(self) -> int:
        """The blocks that a running sequence needs beside its pages."""
        return self.tail + self.sinks


@dataclass(frozen=True)
class CacheLayout:
    """One arena of equal blocks, on which all groups of layers and all forms of a page draw.

    A page takes its blocks when it opens, so sealing it never waits for memory.
    """

    mode: str
    block_bytes: int
    blocks: int
    max_length: int  # of a sequence, in tokens
    groups: tuple[PageBlocks, ...]
    hot_length: int = 0  # longer sequences attend to records
    scratch_pages: int = 0  # how many records one step can rebuild or encode
    staging_pages: int = 0  # how many pages one step can seal straight from a prompt
    side_bytes: int = 0  # scratch, staging and held pages, but for the shared blocks
    recent: int = 0  # as in Bundle
    held_pages: int = 0  # exact pages past the arena's blocks, in which full pages wait to be encoded
    # Scratch for attending to records is seldom needed, so its first slots lie over the held pages, and over the
    # arena's last blocks. Pages use those until a sequence is too long to be hot.
    shared_slots: int = 0
    shared_blocks: int = 0
    windows: tuple[int, ...] = ()  # each group's, or 0. Empty if no sequence could pass any.
    lookahead: int = 0  # pages of a prompt that a group with a window holds for the steps to come
    state: int = 0  # the blocks of a sequence's recurrent state, or of a snapshot of it
    coding_bytes: int = 0  # with several workers: outside the arena, for coding records across all the heads

    @cached_property
    def page(self) -> PageBlocks:
        """The blocks of one page of each group, together."""
        return PageBlocks(*map(sum, zip(*self.groups, strict=True)))

    @property
    def seals(self) -> bool:
        return self.mode != "exact"

    @property
    def reserved(self) -> int:
        """The blocks that one sequence needs beside its pages, with a snapshot to start from."""
        return self.page.fixed + 2 * self.state

    @property
    def pages(self) -> int:
        """How many pages each group can keep, beside the `reserved` blocks."""
        return (self.blocks - self.reserved) // self.page.kept

    @property
    def hot_pages(self) -> int:
        """How many of those pages can have hot copies at once."""
        return (self.blocks - self.reserved) // self.page.running if self.page.hot else 0

    def first_needed(self, group: int, pages: int) -> int:
        """The first of a group's pages that is read in going on from so many whole ones."""
        window = self.windows and self.windows[group]
        return max(pages * PAGE - self.recent - window + 1, 0) // PAGE if window else 0

    def most_held(self, group: int, pages: int, *, prefilling: bool = True) -> int:
        """How many of its pages a sequence holds at once in a group."""
        window = self.windows and self.windows[group]
        return min(pages, pages_for(window - 1 + self.recent) + 1 + prefilling * self.lookahead) if window else pages

    def blocks_for(self, pages: int, part: str, *, prefilling: bool = True) -> int:
        """The most blocks that a sequence of so many pages holds of a `part`, which is an attribute of PageBlocks."""
        held = (self.most_held(group, pages, prefilling=prefilling) for group in range(len(self.groups)))
        return sum(count * getattr(sizes, part) for count, sizes in zip(held, self.groups, strict=True))

    def longest_within(self, pages: int, nbytes: int, part: str, each: int = 0) -> int:
        """The most pages, up to so many, of a sequence whose `part` fits in `nbytes`, with `each` more for a page."""
        lengths = range(1, pages + 1)
        return bisect_right(lengths, nbytes, key=lambda n: self.blocks_for(n, part) * self.block_bytes + n * each)

    @property
    def encoding_batch(self) -> int:
        """The most held pages whose records are encoded together. The rest fill meanwhile."""
        return -(-self.held_pages // 2) if self.page.record else 0

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes + self.side_bytes + self.coding_bytes

    def slots_for(self, span: "Span", hot: bool) -> int:
        """The scratch slots needed to compute a span: one for each record read or whole page sealed."""
        if not self.page.record:
            return 0
        return (0 if hot else span.filled.start) + (0 if span.start % PAGE else len(span.filled))


class BlockTable(NamedTuple):
    """The blocks that one sequence has in one group."""

    kept: bytes  # int32: each page's blocks
    hot: bytes  # the same for hot copies; empty if the sequence doesn't attend to them
    tail: bytes
    sinks: int  # 0 if the mode has none


class StateTable(NamedTuple):
    """The blocks, as int32, of the recurrent states that one span reads and writes."""

    own: bytes
    source: bytes = b""  # a snapshot to start from, in place of its own
    snapshot: bytes = b""  # to be written with the state
    snapshot_at: int = 0  # before this position


class Span(NamedTuple):
    """Positions `start` to `end` of a sequence, to be computed in one step.

    In a mode that seals, whole pages are sealed in passing. The rest goes to the tail, which is sealed after the step
    if that fills it. So a span that starts inside an unsealed page ends inside it, or at its end.
    """

    start: int
    end: int
    tables: tuple[BlockTable, ...]  # one for each group
    exact_from: int = 0  # earlier positions came from a cache, so the tail never had them
    state: StateTable | None = None
    drafts: tuple[int, ...] = ()  # the guessed tokens at its last positions. With any, it fills no page.

    @property
    def filled(self) -> range:
        """The pages that it completes. Earlier ones are complete, though it may compute the end of the last again."""
        return range(max(self.start // PAGE, pages_for(self.exact_from)), self.end // PAGE)


class PageAddress(NamedTuple):
    """The blocks of the arena that one sealed page occupies. Past the last group, it is a recurrent state."""

    group: int
    number: int  # its place in its sequence
    blocks: tuple[int, ...]
    sinks: tuple[int, ...]
    copy: tuple[int, ...]
