"""Decides which requests hold memory. It never touches a tensor.

Requests are admitted in order, with blocks for every token that they have so far. When the running ones outgrow the
cache, the youngest is preempted: it lets go of its hot copies and its unfinished page, and keeps its records. Records
are taken from it only if the oldest request can't go on otherwise, so the oldest always finishes.

A request is admitted only if every running one could then open another page. So after any admission each of them
makes a page of progress before the next preemption, and no mix of requests thrashes.

A step may be planned while the one before it still runs. A token that that one is drawing then counts in its sequence's
length, though it is not among its tokens yet, and the pages that it seals can't be found until it proves sound.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kv_cache.block_pool import BlockPool, Page
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.scheduler.sequence import Fetch, Sequence

FETCH_PAGES = 32  # read from a lower tier at a time, by each of at most
FETCHERS = 4  # sequences, which bounds the memory of the copies

Fetcher = Callable[[list[bytes], int], Fetch]  # takes the keys, and the index of their first page


class KVCacheManager:
    def __init__(self, geometry: CacheLayout, max_seqs: int, caching: bool, fetcher: Fetcher | None = None) -> None:
        self.geometry, self.max_seqs, self.caching, self.fetcher = geometry, max_seqs, caching, fetcher
        self.pool = BlockPool(geometry)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.preemptions = 0
        self.promised: dict[Sequence, int] = {}  # lengths, once the last step's tokens arrive
        self.sealed: dict[Page, tuple[Sequence, int]] = {}  # and not yet published, with each one's index

    def length(self, sequence: Sequence) -> int:
        return max(len(sequence.tokens), self.promised.get(sequence, 0))

    def holds(self, sequence: Sequence) -> bool:
        """An id may be taken again once its request has ended."""
        return (self.running.get(sequence.id) or self.waiting.get(sequence.id)) is sequence

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def remove(self, id: int) -> Sequence | None:
        if sequence := self.running.pop(id, None) or self.waiting.pop(id, None):
            self.pool.release(sequence.lease)
        return sequence

    def is_slow(self, sequence: Sequence) -> bool:
        """Whether it attends to records where others need not."""
        return bool(self.geometry.hot_blocks) and not sequence.hot

    def grow(self) -> None:
        """Gives running sequences the pages that their new tokens open."""
        for sequence in list(self.running.values()):
            lease, length = sequence.lease, self.length(sequence)
            if len(lease.pages) * PAGE >= length or sequence.id not in self.running:
                continue
            if sequence.hot and length > self.geometry.hot_length:
                sequence.hot, sequence.cold = False, []
                self.pool.cool(lease)
            while sequence.id in self.running and self._cost(sequence, []) > self.pool.available:
                if len(self.running) > 1:
                    self._preempt(self.running[next(reversed(self.running))])
                else:
                    self._take_a_record(sparing=sequence)
            if sequence.id in self.running:
                self.pool.extend(lease, [], pages_for(length), sequence.hot)

    def admit(self, step_tokens: int) -> list[Sequence]:
        """Starts waiting sequences until there is a step's worth of work, and returns them."""
        if not self.waiting or len(self.running) >= self.max_seqs:
            return []
        backlog = sum(s.remaining for s in self.running.values() if not s.fetch and not self.is_slow(s))
        claimed = {self._next_key(sequence) for sequence in self.running.values()}
        claimed.update(sequence.key(index) for page, (sequence, index) in self.sealed.items() if page.users)
        fetching, admitted = sum(bool(sequence.fetch) for sequence in self.running.values()), []
        for sequence in list(islice(self.waiting.values(), self.max_seqs)):
            if backlog >= step_tokens or len(self.running) >= self.max_seqs:
                break
            reusable, held = sequence.reusable_pages * self.caching, len(sequence.lease.pages)
            hits = self.pool.match(map(sequence.key, range(held, reusable)))
            missing = held + len(hits)
            if missing < reusable and (sequence.key(missing) in claimed or fetching >= FETCHERS):
                continue  # another is computing its next page, as one request's choices do, or the tiers are busy
            if not self._start(sequence, hits):
                break
            admitted.append(sequence)
            claimed.add(self._next_key(sequence))
            fetching += bool(sequence.fetch)
            backlog += 0 if self.is_slow(sequence) else sequence.remaining
        return admitted

    def advance(self, sequence: Sequence, pages: int, *, fetch: bool) -> None:
        """Its first `pages` pages came from a cache. If `fetch`, a lower tier may have the next ones."""
        sequence.computed = pages * PAGE
        if sequence.hot and self.geometry.copy_blocks:
            sequence.cold = [i for i, page in enumerate(sequence.lease.pages[:pages]) if not page.copy_ready]
        wanted = range(pages, min(sequence.reusable_pages, pages + FETCH_PAGES))
        sequence.fetch = (
            self.fetcher([*map(sequence.key, wanted)], pages) if fetch and self.fetcher and wanted else None
        )

    def _next_key(self, sequence: Sequence) -> bytes | None:
        page = sequence.computed // PAGE
        return sequence.key(page) if self.caching and (page + 1) * PAGE <= len(sequence.tokens) else None

    def _cost(self, sequence: Sequence, hits: list[Page]) -> int:
        return self.pool.cost(sequence.lease, hits, pages_for(self.length(sequence)), sequence.hot)

    def _start(self, sequence: Sequence, hits: list[Page]) -> bool:
        geometry, lease = self.geometry, sequence.lease
        sequence.hot = self.length(sequence) <= geometry.hot_length
        headroom = (len(self.running) + 1) * (geometry.kept_blocks + geometry.copy_blocks) if self.running else 0
        while self._cost(sequence, hits) + headroom > self.pool.available:
            if self.running:
                return False
            self._take_a_record(sparing=sequence)
        cached = len(lease.pages) + len(hits)
        self.pool.extend(lease, hits, pages_for(self.length(sequence)), sequence.hot)
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        self.advance(sequence, cached, fetch=True)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._rewind(sequence, sequence.computed // PAGE if self.geometry.record_blocks else 0)
        self.add(self.running.pop(sequence.id))
        self.waiting.move_to_end(sequence.id, last=False)
        self.preemptions += 1

    def _take_a_record(self, sparing: Sequence) -> None:
        """From the end of the last sequence in the queue that has any."""
        holder = next(s for s in reversed(self.waiting.values()) if s.lease.pages and s is not sparing)
        self._rewind(holder, len(holder.lease.pages) - 1)

    def _rewind(self, sequence: Sequence, pages: int) -> None:
        self.pool.release(sequence.lease, keep=pages)
        sequence.computed, sequence.cold, sequence.fetch = pages * PAGE, [], None
