"""Allocates the arena's blocks to pages, counts their users, and caches unused pages by prefix. No torch."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from aquaserve.kv_cache.layout import BlockTable, CacheLayout, PageAddress, PageBlocks


def first_key(salt: str) -> bytes:
    """The key that starts a sequence's hash chain, made from its cache salt."""
    return hashlib.sha256(b"salt " + salt.encode(errors="surrogatepass")).digest()


def next_key(key: bytes, tokens: Sequence[int]) -> bytes:
    """A page's key, which covers its tokens and, through the key before it, its whole prefix and the salt."""
    return hashlib.sha256(b"page " + key + array("i", tokens).tobytes()).digest()


@dataclass(eq=False, slots=True)
class Page:
    """128 tokens in one group of layers. Sequences with a common prefix share its pages."""

    group: int
    blocks: tuple[int, ...]  # its kept form; none if that is a record which only the host tier still has
    sinks: tuple[int, ...]  # one block, for page 0 in a mode that seals
    key: bytes | None = None  # set once it is whole and others can find it. It is never written again.
    users: int = 0
    copy: tuple[int, ...] = ()  # its droppable hot copy
    copy_ready: bool = False
    copy_users: int = 0
    on_host: bool = False  # its record was sent to the host tier

    def address(self, number: int) -> PageAddress:
        return PageAddress(self.group, number, self.blocks, self.sinks, self.copy)


ABSENT = Page(-1, (), ())  # in place of a page that has left a sequence's window


@dataclass(slots=True)
class RequestPages:
    """The pages, hot copies and tail that one sequence holds in one group."""

    group: int
    pages: list[Page] = field(default_factory=list)
    copies: int = 0  # it holds the hot copies of this many of them: none, or all
    tail: tuple[int, ...] = ()
    first: int = 0  # those before it are ABSENT
    # The pages' blocks end to end, so that a step copies them rather than walks them.
    table: "array[int]" = field(default_factory=lambda: array("i"))
    copy_table: "array[int]" = field(default_factory=lambda: array("i"))

    def block_table(self, hot: bool) -> BlockTable:
        kept, tail = self.table.tobytes(), array("i", self.tail).tobytes()
        return BlockTable(kept, (self.copy_table.tobytes() or kept) if hot else b"", tail, sum(self.pages[0].sinks))


class BlockPool:
    """Hands out the arena's blocks as pages, and finds cached pages by their keys.

    Unused pages stay cached until their blocks are needed. The *demoted* ones are evicted first, then hot copies, and
    then pages, least recently used first. Last go the *spare* records: those that the host has, of pages being read as
    copies.

    Recurrent states are one more group, after the layout's. Its pages are snapshots, and its tail is the live state.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.groups = (*layout.groups, PageBlocks(exact=layout.state, tail=layout.state))
        self.pages, self.copies = [0] * len(self.groups), [0] * len(self.groups)  # kept forms and copies, by group
        self._free = list(reversed(range(layout.blocks)))  # last in, first out, so unneeded memory is never touched
        self._index: dict[tuple[int, bytes], Page] = {}
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._idle_copies: OrderedDict[Page, None] = OrderedDict()
        self._demoted: OrderedDict[Page, None] = OrderedDict()  # some of the idle ones
        self._spare: dict[Page, None] = {}
        self._idle_blocks = 0  # of the idle and the spare
        self._shared = range(layout.blocks - layout.shared_blocks, layout.blocks)
        self.taken: list[int] = []  # the blocks handed out since this was last emptied

    @property
    def available(self) -> int:
        """The number of blocks that are free or evictable."""
        return len(self._free) + self._idle_blocks

    def match(self, group: int, keys: Iterable[bytes], hot: bool = True) -> list[Page]:
        """The group's pages with these keys, as far as the first that is missing. Unless `hot`, a copy won't do."""
        return list(takewhile(lambda page: page is not ABSENT, (self.find(group, key, hot) for key in keys)))

    def find(self, group: int, key: bytes, hot: bool = True) -> Page:
        """The group's page with this key, or ABSENT."""
        page = self._index.get((group, key), ABSENT)
        return page if hot or page.blocks else ABSENT

    def mark_copied(self, page: Page) -> None:
        """Notes that a page's hot copy, if it has one, is written."""
        page.copy_ready = bool(page.copy)
        self._review(page)

    def mark_on_host(self, page: Page) -> None:
        page.on_host = True
        self._review(page)

    def publish(self, page: Page, key: bytes) -> bool:
        """Adds a page to the prefix cache, unless its key has one in use. Returns whether the page is in it."""
        if (
            twin := self.find(page.group, key)
        ) in self._idle:  # it would be evicted while the pages after it are in use
            self._leave_idle(twin)
            self._drop(twin)
        if self._index.setdefault((page.group, key), page) is page:
            page.key = key
        return page.key is not None

    def cost(self, held: RequestPages, hits: Sequence[Page], count: int, hot: bool) -> int:
        """The number of blocks that `share` and then `extend` would take from `available`."""
        sizes, known = self.groups[held.group], len(held.pages) + len(hits)
        blocks = (count - known) * sizes.kept + (0 if known else sizes.sinks)
        hits = [page for page in hits if page is not ABSENT]
        blocks += sum(len(page.blocks) + len(page.sinks) for page in hits if not page.users)
        blocks += sum(len(page.blocks) for page in hits if page in self._spare)
        if hot and sizes.copy:
            unheld = sum(not page.copy_users for page in (*held.pages[max(held.copies, held.first) :], *hits))
            blocks += (unheld + count - known) * sizes.copy
        return blocks + sizes.tail - len(held.tail)

    def share(self, held: RequestPages, hits: Sequence[Page], hot: bool) -> None:
        """Adds cached pages to a sequence's. Every group does so before any is extended, which could evict them."""
        for page in hits:
            held.pages.append(page)
            held.table.extend(page.blocks or (0,) * self.groups[held.group].kept)
            if page is ABSENT:
                held.first += 1
                continue
            if not page.users:
                self._leave_idle(page)
            page.users += 1
            self._review(page)
        for page in held.pages[held.copies :] if hot else ():
            self._leave_idle_copies(page)

    def extend(self, held: RequestPages, count: int, hot: bool) -> None:
        """Adds new pages, to `count` in all, with a tail and, if `hot`, hot copies."""
        sizes = self.groups[held.group]
        while len(held.pages) < count:
            sinks = self._take(0 if held.pages else sizes.sinks)
            held.pages.append(Page(held.group, self._take(sizes.kept), sinks, users=1))
            held.table.extend(held.pages[-1].blocks)
            self.pages[held.group] += 1
        if hot and sizes.copy:
            held.copy_table.extend((0,) * (max(held.first - held.copies, 0) * sizes.copy))
            for page in held.pages[max(held.copies, held.first) :]:
                if not page.copy:
                    page.copy = self._take(sizes.copy)
                    self.copies[held.group] += 1
                page.copy_users += 1
                held.copy_table.extend(page.copy)
                self._review(page)
            held.copies = count
        held.tail = held.tail or self._take(sizes.tail)

    def release_copies(self, held: RequestPages) -> None:
        for page in reversed(held.pages[held.first : held.copies]):
            self._release_copy(page)
        held.copies = 0
        del held.copy_table[:]

    def release(self, held: RequestPages, keep: int = 0) -> None:
        """Releases all but a sequence's first `keep` pages. Later pages go idle first, so they are evicted first."""
        self.release_copies(held)
        self._free += held.tail
        for page in reversed(held.pages[max(keep, held.first) :]):
            self._release_page(page)
        held.tail, held.first = (), min(held.first, keep)
        del held.pages[keep:], held.table[keep * self.groups[held.group].kept :]

    def release_before(self, held: RequestPages, first: int) -> list[tuple[int, Page]]:
        """Releases a sequence's pages before this one, and returns them with their numbers."""
        left = list(enumerate(held.pages[held.first : first], held.first))
        for number, page in left:
            if number < held.copies:
                self._release_copy(page)
            self._release_page(page)
            held.pages[number] = ABSENT
        held.first += len(left)
        return left

    def demote(self, page: Page) -> None:
        """Has a page evicted before others, if it is idle."""
        if page in self._idle:
            self._demoted[page] = None

    def _release_copy(self, page: Page) -> None:
        page.copy_users -= 1
        if not page.copy_users and page.copy_ready:
            self._idle_copies[page] = None
            self._idle_blocks += len(page.copy)
        elif not page.copy_users:
            self._drop_copy(page)
        self._review(page)

    def _release_page(self, page: Page) -> None:
        page.users -= 1
        if not page.users and page.key:
            self._idle[page] = None
            self._idle_blocks += len(page.blocks) + len(page.sinks)
        elif not page.users:
            self._drop(page)
        self._review(page)

    def lend_to_scratch(self, holders: Sequence[RequestPages]) -> dict[int, int]:
        """Takes the shared blocks out of `available`, and returns where the contents of each one in use must go."""
        self._evict(len(self._shared))
        free, self._free = set(self._free), [block for block in self._free if block not in self._shared]
        moves = {block: self._free.pop() for block in self._shared if block not in free}

        def moved(blocks: Iterable[int]) -> tuple[int, ...]:
            return tuple(moves.get(block, block) for block in blocks)

        for page in {*self._idle, *(page for held in holders for page in held.pages)}:
            page.blocks, page.sinks, page.copy = map(moved, (page.blocks, page.sinks, page.copy))
        for held in holders:
            held.tail = moved(held.tail)
            held.table, held.copy_table = array("i", moved(held.table)), array("i", moved(held.copy_table))
        return moves

    def reclaim_from_scratch(self) -> None:
        self._free[:0] = reversed(self._shared)

    def _take(self, count: int) -> tuple[int, ...]:
        self._evict(count)
        blocks = tuple(self._free.pop() for _ in range(count))
        self.taken += blocks
        return blocks

    def _evict(self, count: int) -> None:
        """Drops what is cached, until so many blocks are free."""
        while len(self._free) < count:
            if (page := next(iter(self._demoted or self._idle_copies or self._idle), None)) is None:
                self._drop_kept(next(reversed(self._spare)))  # the newest, so that a prefix's first records stay
            elif page.copy and page.blocks and not self._demoted:
                self._drop_copy(page)
            else:
                self._leave_idle(page)
                self._drop(page)

    def _review(self, page: Page) -> None:
        """Keeps `_spare` true, after a change to a page."""
        spare = page.on_host and page.copy_ready and bool(page.blocks) and 0 < page.users == page.copy_users
        if spare and page not in self._spare:
            self._spare[page] = None
            self._idle_blocks += len(page.blocks)
        elif page in self._spare and not spare:
            del self._spare[page]
            self._idle_blocks -= len(page.blocks)

    def _drop_kept(self, page: Page) -> None:
        page.on_host = False
        self._review(page)
        self._free += page.blocks
        self.pages[page.group] -= bool(page.blocks)
        page.blocks = ()

    def _leave_idle(self, page: Page) -> None:
        del self._idle[page]
        self._demoted.pop(page, None)
        self._idle_blocks -= len(page.blocks) + len(page.sinks)

    def _leave_idle_copies(self, page: Page) -> None:
        if page in self._idle_copies:
            del self._idle_copies[page]
            self._idle_blocks -= len(page.copy)

    def _drop_copy(self, page: Page) -> None:
        self._leave_idle_copies(page)
        self._free += page.copy
        self.copies[page.group] -= bool(page.copy)
        page.copy, page.copy_ready = (), False

    def _drop(self, page: Page) -> None:
        self._drop_copy(page)
        self._drop_kept(page)
        self._free += page.sinks
        if page.key:
            del self._index[page.group, page.key]
