"""Who holds which blocks, and which prefixes stay cached when nobody does. No torch."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aquaserve.kv_cache.layout import CacheLayout


def first_key(salt: str) -> bytes:
    return hashlib.sha256(b"salt " + salt.encode(errors="surrogatepass")).digest()


def next_key(key: bytes, tokens: Sequence[int]) -> bytes:
    """A page's key covers its tokens and, through the key before it, its whole prefix and the salt."""
    return hashlib.sha256(b"page " + key + array("i", tokens).tobytes()).digest()


@dataclass(eq=False, slots=True)
class Page:
    blocks: tuple[int, ...]  # its kept form
    sinks: tuple[int, ...]  # one block, for page 0 of a form that seals
    key: bytes | None = None  # set once it is whole and others can find it. It is never written again.
    users: int = 0
    copy: tuple[int, ...] = ()  # its droppable hot copy
    copy_ready: bool = False
    copy_users: int = 0


@dataclass(slots=True)
class RequestPages:
    """What one sequence holds."""

    pages: list[Page] = field(default_factory=list)
    copies: int = 0  # it holds the hot copies of this many of them: none, or all
    tail: tuple[int, ...] = ()
    # The pages' blocks end to end, so that a step copies them rather than walks them.
    table: "array[int]" = field(default_factory=lambda: array("i"))
    copy_table: "array[int]" = field(default_factory=lambda: array("i"))


class Span(NamedTuple):
    """Positions `start` to `end` of a sequence, to be computed in one step.

    In a form that seals, a span that starts inside a page ends inside it, or at its end. Whole pages are sealed in
    passing, and the rest goes to the tail, which is sealed after the step if that fills it.
    """

    start: int
    end: int
    kept: bytes  # int32: each page's blocks
    hot: bytes  # the same for hot copies; empty if the span doesn't attend to them
    tail: tuple[int, ...]
    sinks: tuple[int, ...]


class BlockPool:
    """What nobody holds stays until its blocks are needed. Then hot copies go first, and the least recently used."""

    def __init__(self, geometry: CacheLayout) -> None:
        self.geometry = geometry
        self.pages = self.copies = 0  # that exist
        self._free = list(reversed(range(geometry.blocks)))  # last in, first out, so unneeded memory is never touched
        self._index: dict[bytes, Page] = {}
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._idle_copies: OrderedDict[Page, None] = OrderedDict()
        self._idle_blocks = 0

    @property
    def available(self) -> int:
        """Blocks that are free or evictable."""
        return len(self._free) + self._idle_blocks + len(self._idle_copies) * self.geometry.copy_blocks

    def match(self, keys: Iterable[bytes]) -> list[Page]:
        """The pages with these keys, as far as the first that is missing."""
        found = []
        for key in keys:
            if (page := self._index.get(key)) is None:
                break
            found.append(page)
        return found

    def publish(self, page: Page, key: bytes) -> bool:
        """False if the key has a page already. This one then stays private to its sequence."""
        if self._index.setdefault(key, page) is page:
            page.key = key
        return page.key is not None

    def cost(self, lease: RequestPages, hits: Sequence[Page], count: int, hot: bool) -> int:
        """By how much `extend` would lower `available`."""
        geometry, known = self.geometry, len(lease.pages) + len(hits)
        blocks = (count - known) * geometry.kept_blocks + (not known and geometry.seals)
        blocks += sum(len(page.blocks) + len(page.sinks) for page in hits if not page.users)
        if hot and geometry.copy_blocks:
            unheld = sum(not page.copy_users for page in (*lease.pages[lease.copies :], *hits))
            blocks += (unheld + count - known) * geometry.copy_blocks
        return blocks + geometry.tail_blocks - len(lease.tail)

    def extend(self, lease: RequestPages, hits: Sequence[Page], count: int, hot: bool) -> None:
        """Adds `hits` and then new pages, to `count` in all, with a tail and, if `hot`, hot copies."""
        geometry, before, copying = self.geometry, len(lease.pages), hot and self.geometry.copy_blocks > 0
        for page in hits:
            if not page.users:
                del self._idle[page]
                self._idle_blocks -= len(page.blocks) + len(page.sinks)
            page.users += 1
        lease.pages += hits
        if copying:  # before anything is taken, which could evict them
            for page in lease.pages[lease.copies :]:
                self._idle_copies.pop(page, None)
        while len(lease.pages) < count:
            sinks = self._take(not lease.pages and geometry.seals)
            lease.pages.append(Page(self._take(geometry.kept_blocks), sinks, users=1))
            self.pages += 1
        lease.table.extend(block for page in lease.pages[before:] for block in page.blocks)
        if copying:
            for page in lease.pages[lease.copies :]:
                if not page.copy:
                    page.copy = self._take(geometry.copy_blocks)
                    self.copies += 1
                page.copy_users += 1
                lease.copy_table.extend(page.copy)
            lease.copies = count
        lease.tail = lease.tail or self._take(geometry.tail_blocks)

    def cool(self, lease: RequestPages) -> None:
        """Lets go of its hot copies."""
        for page in reversed(lease.pages[: lease.copies]):
            page.copy_users -= 1
            if not page.copy_users and page.copy_ready:
                self._idle_copies[page] = None
            elif not page.copy_users:
                self._drop_copy(page)
        lease.copies = 0
        del lease.copy_table[:]

    def release(self, lease: RequestPages, keep: int = 0) -> None:
        """Lets go of all but its first `keep` pages. Later pages go idle first, so they are evicted first."""
        self.cool(lease)
        self._free += lease.tail
        lease.tail = ()
        del lease.table[keep * self.geometry.kept_blocks :]
        while len(lease.pages) > keep:
            page = lease.pages.pop()
            page.users -= 1
            if not page.users and page.key:
                self._idle[page] = None
                self._idle_blocks += len(page.blocks) + len(page.sinks)
            elif not page.users:
                self._drop(page)

    def _take(self, count: int) -> tuple[int, ...]:
        while len(self._free) < count:
            if self._idle_copies:
                self._drop_copy(next(iter(self._idle_copies)))
            else:
                page, _ = self._idle.popitem(last=False)
                self._idle_blocks -= len(page.blocks) + len(page.sinks)
                self._drop(page)
        return tuple(self._free.pop() for _ in range(count))

    def _drop_copy(self, page: Page) -> None:
        self._idle_copies.pop(page, None)
        self._free += page.copy
        self.copies -= bool(page.copy)
        page.copy, page.copy_ready = (), False

    def _drop(self, page: Page) -> None:
        self._drop_copy(page)
        self._free += page.blocks + page.sinks
        self.pages -= 1
        if page.key:
            del self._index[page.key]
