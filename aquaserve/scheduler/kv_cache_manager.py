"""The cache's policy: who is admitted, when a page is sealed or rebuilt, what is dropped, and what goes to a tier.

A request is admitted with blocks for every token that it has so far, and only if every running one could then open
any next page. So after any admission each of them makes a page of progress before the next preemption, and no mix of
requests thrashes. A preempted request lets go of its hot copies and its unfinished page, and keeps its records. Those
are taken from it only if the oldest request can't go on otherwise, so the oldest always finishes.

With a host tier, a running page needs only its hot copy on the device, and its record's blocks go to whoever is short
of them. A request that is preempted then reads those records back.

A sequence that is too long to be hot needs far more scratch than the rest. While one runs, scratch takes the arena's
last blocks, and what was in them moves to others.

A step may be planned while the one before it still runs. The pages that that one seals can't be found until its results
prove sound.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from aquaserve.config.paging import PAGE, first_exact, pages_for
from aquaserve.kv_cache.block_pool import BlockPool, Page, RequestPages
from aquaserve.kv_cache.layout import CacheLayout, Span
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker.plan import CacheOperations, PageInEachGroup

PAGE_TOKENS = 12  # what sealing a tail or rebuilding a hot copy costs, in tokens of prefill
FETCH_PAGES = 32  # read from a lower tier at a time, by each of at most
FETCHERS = 4  # sequences, which bounds the memory of the copies

Hits = list[list[Page]]  # for each group, as many cached pages


@dataclass
class StepBudget:
    """The work that a step can still take on, and the moves of pages that it has taken on."""

    total_tokens: int  # beyond the one that each sequence has
    tokens: int
    scratch_slots: int
    seals_a_tail: bool = False
    rebuilds: dict[Page, tuple[Sequence, int]] = field(default_factory=dict)  # with who waits for it, and its number


class KVCacheManager:
    """Owns the cache's policy. The scheduler asks it, and it never touches a tensor."""

    def __init__(
        self, layout: CacheLayout, enable_prefix_caching: bool = False, has_tiers: bool = False, has_host: bool = False
    ) -> None:
        self.layout, self.enable_prefix_caching = layout, enable_prefix_caching
        self.has_tiers, self.has_host = has_tiers, has_host
        self.pool = BlockPool(layout)
        self.num_rebuilds = 0
        self._fetch_ids = count()
        self._saves: list[tuple[bytes, PageInEachGroup]] = []
        self._moves: list[dict[int, int]] = []
        self._sequences: set[Sequence] = set()
        self._on_records: set[Sequence] = set()  # those running for whose sake scratch has the shared blocks
        self._touches: list[tuple[bytes, ...]] = []
        self._fetches: dict[Sequence, tuple[int, tuple[bytes, ...], int]] = {}
        self._installs: dict[Sequence, tuple[int, range]] = {}  # in the step being planned: a fetch, and its pages
        self._unpublished: dict[int, list[tuple[Sequence, int, list[Page]]]] = {}  # by the step that sealed them

    @property
    def has_writes(self) -> bool:
        """Whether another step is needed to tell the lower tiers of something."""
        return bool(self._saves or self._touches)

    def scratch_slots(self, slow: bool) -> int:
        """The slots that a step may use."""
        return self.layout.scratch_pages - (0 if slow else self.layout.shared_slots)

    def is_slow(self, sequence: Sequence) -> bool:
        """Whether a sequence attends to records where others need not."""
        return not sequence.hot and bool(self.layout.page.hot)

    # Memory: admitting, growing and dropping

    def add(self, sequence: Sequence) -> None:
        """Takes on a sequence, which has nothing in this cache yet."""
        sequence.held = [RequestPages(group) for group in range(len(self.layout.groups))]
        sequence.num_computed = sequence.exact_from = sequence.room = 0
        self._sequences.add(sequence)

    def could_hold(self, sequence: Sequence) -> bool:
        """Whether a sequence's tokens so far would fit if it had the cache to itself."""
        return sequence.length <= self.layout.max_length

    def must_restart(self, sequence: Sequence) -> bool:
        """Whether a running sequence has outgrown the cache, or outgrown its hot copies and lacks some records."""
        if sequence.hot and sequence.length > self.layout.hot_length and _with_records(sequence) < sequence.num_pages:
            return True
        return not self.could_hold(sequence)

    def keys_in_progress(self, running: Iterable[Sequence]) -> set[bytes | None]:
        """The keys of the pages that are about to be cached, and that nobody else should compute."""
        sealed = (item for items in self._unpublished.values() for item in items)
        return {*map(self.next_key, running), *(one.key(number) for one, number, pages in sealed if pages[0].users)}

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key of the next page that a sequence will compute, if others could share it."""
        page = sequence.num_whole_pages
        return sequence.key(page) if self.enable_prefix_caching and (page + 1) * PAGE <= len(sequence.tokens) else None

    def find_prefix(self, sequence: Sequence, in_progress: Collection[bytes | None], fetching: int) -> Hits | None:
        """The cached pages that follow a waiting sequence's own. None if it had better wait for more of them.

        That is so if another is computing its next page, as one request's choices do, or if the tiers are busy.
        """
        wanted = range(sequence.num_pages, sequence.reusable_pages if self.enable_prefix_caching else 0)
        hot = sequence.length <= self.layout.hot_length
        hits = [self.pool.match(held.group, map(sequence.key, wanted), hot) for held in sequence.held]
        found = min(map(len, hits))
        if found < len(wanted) and (sequence.key(wanted[found]) in in_progress or fetching >= FETCHERS):
            return None
        return [pages[:found] for pages in hits]

    def admit(self, sequence: Sequence, hits: Hits, running: Collection[Sequence]) -> bool:
        """Gives a waiting sequence its cached pages and blocks for the rest. Returns False if they don't fit."""
        sequence.hot = sequence.length <= self.layout.hot_length
        cached = sequence.num_pages + len(hits[0])
        growing = sum(one.may_open_a_page for one in (sequence, *running)) if running else 0
        if not self._allocate(sequence, hits, growing * self.layout.page.running):
            return False
        self._start_from(sequence, cached, fetch=True)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Gives a running sequence the page that its new token opens, if any. Returns False if that doesn't fit."""
        if sequence.num_pages * PAGE >= sequence.length:
            return True
        if sequence.hot and sequence.length > self.layout.hot_length:
            sequence.hot, sequence.cold = False, []
            for held in sequence.held:
                self.pool.release_copies(held)
        return self._allocate(sequence, [[] for _ in sequence.held])

    def preempt(self, sequence: Sequence) -> None:
        self._rewind(sequence, min(sequence.num_whole_pages, _with_records(sequence)) if self.layout.page.record else 0)

    def drop_a_record(self, youngest_first: Iterable[Sequence], sparing: Sequence) -> None:
        """Frees the last record of the first of these waiting sequences that has any."""
        holder = next(sequence for sequence in youngest_first if sequence.num_pages and sequence is not sparing)
        self._rewind(holder, holder.num_pages - 1)

    def free(self, sequence: Sequence) -> None:
        """Lets go of an ended sequence's pages. The whole ones stay cached until their blocks are needed."""
        if self.has_tiers and sequence.num_computed >= PAGE:
            self._touches.append(tuple(map(sequence.key, range(sequence.num_computed // PAGE))))
        self._rewind(sequence, 0)
        self._sequences.remove(sequence)

    def _allocate(self, sequence: Sequence, hits: Hits, headroom: int = 0) -> bool:
        pages, hot, both = pages_for(sequence.length), sequence.hot, list(zip(sequence.held, hits, strict=True))
        lent = 0 if hot or self._on_records else self.layout.shared_blocks
        cost = sum(self.pool.cost(held, found, pages, hot) for held, found in both)
        if cost + lent + headroom > self.pool.available:
            return False
        for held, found in both:
            self.pool.share(held, found, hot)
        if lent:
            self._moves.append(self.pool.lend_to_scratch([held for one in self._sequences for held in one.held]))
        for held in sequence.held:
            self.pool.extend(held, pages, hot)
        if not hot:
            self._on_records.add(sequence)
        sequence.room = min(pages * PAGE, self.layout.hot_length if hot else self.layout.max_length)
        for one in [one for one in self._sequences if one.room] if lent else [sequence]:
            one.tables = tuple(held.block_table(one.hot) for held in one.held)
        return True

    def _rewind(self, sequence: Sequence, pages: int) -> None:
        for held in sequence.held:
            self.pool.release(held, keep=pages)
        sequence.num_computed = sequence.exact_from = pages * PAGE
        sequence.cold, sequence.fetch_id, sequence.room = [], None, 0
        if self._on_records == {sequence}:
            self.pool.reclaim_from_scratch()
        self._on_records.discard(sequence)

    def _start_from(self, sequence: Sequence, pages: int, *, fetch: bool) -> None:
        """Notes that a sequence's first pages came from a cache. If `fetch`, a lower tier may have the next ones."""
        sequence.num_computed, sequence.exact_from, sequence.fetch_id = pages * PAGE, pages * PAGE, None
        if sequence.hot and self.layout.page.copy:
            sequence.cold = _without_copies(sequence, range(pages))
        if fetch and self.has_tiers and (wanted := range(pages, min(sequence.reusable_pages, pages + FETCH_PAGES))):
            sequence.fetch_id = next(self._fetch_ids)
            self._fetches[sequence] = sequence.fetch_id, tuple(map(sequence.key, wanted)), pages

    # A step: fetching, rebuilding and sealing

    def take_fetched(self, running: Iterable[Sequence], fetched: Mapping[int, int]) -> None:
        """Plans to install what finished fetches found. Their sequences compute from the step after this one."""
        self._installs = {}
        for sequence in running if fetched else ():
            if sequence.fetch_id is not None and (found := fetched.get(sequence.fetch_id)) is not None:
                first = sequence.num_computed // PAGE
                if found:
                    self._installs[sequence] = sequence.fetch_id, range(first, first + found)
                else:
                    sequence.fetch_id = None

    def in_turn(self, sequences: list[Sequence]) -> list[Sequence]:
        """Orders a step's sequences. Scratch may not hold all their records, so then the longest wait goes first."""
        on_records = self.layout.page.record and not any(sequence.hot for sequence in sequences[:1])
        return sorted(sequences, key=lambda sequence: sequence.last_step) if on_records else sequences

    def plan_span(self, sequence: Sequence, budget: StepBudget) -> Span | None:
        """The positions that a running sequence computes in this step, if any. Their cost comes off the budget."""
        if sequence.cold and self._plan_rebuilds(sequence, budget):
            return None
        layout, start, exact_from = self.layout, sequence.num_computed, sequence.exact_from
        if exact_from < start == sequence.length - 1 and sequence.length % PAGE and (sequence.hot or not layout.seals):
            return Span(start, start + 1, sequence.tables, exact_from)  # a decode that fills no page costs nothing more
        if start == exact_from and start % PAGE == 0 and layout.recent:
            # Its tail is empty. If the token that it samples from is to see some cached ones exactly, they come again.
            start = exact_from = min(start, first_exact(sequence.length - 1, layout.recent))
        end = self._span_end(start, min(sequence.length, start + 1 + budget.tokens), sequence.length, exact_from)
        span = Span(start, end, sequence.tables, exact_from)
        slots = layout.slots_for(span, sequence.hot)
        fills_tail = layout.seals and start % PAGE > 0 and bool(span.filled)
        # Part of a page from what another prompt left over would cost this one a whole step later.
        leftover = layout.seals and end < sequence.length and end % PAGE and budget.tokens < budget.total_tokens
        seal_must_wait = fills_tail and budget.seals_a_tail and budget.tokens < PAGE_TOKENS
        if slots > budget.scratch_slots or leftover or seal_must_wait:
            return None
        budget.scratch_slots -= slots
        budget.seals_a_tail |= fills_tail
        budget.tokens = max(budget.tokens - (end - start - 1) - (PAGE_TOKENS if fills_tail else 0), 0)
        return span

    def _plan_rebuilds(self, sequence: Sequence, budget: StepBudget) -> bool:
        """Plans as many of a sequence's missing hot copies as fit, and returns whether any is missing."""
        sequence.cold = _without_copies(sequence, sequence.cold)
        first_of_step = budget.tokens == budget.total_tokens and not budget.rebuilds  # then one always fits
        due = [i for i in sequence.cold if any(_lacks_copy(page, budget) for page in _pages(sequence, i))]
        for number in due[: max(budget.tokens // PAGE_TOKENS, first_of_step)]:
            budget.rebuilds |= {page: (sequence, number) for page in _pages(sequence, number) if not page.copy_ready}
            budget.tokens = max(budget.tokens - PAGE_TOKENS, 0)
        return bool(sequence.cold)

    def _span_end(self, start: int, end: int, length: int, exact_from: int) -> int:
        """Where a span has to end, if the step's budget would let it reach `end`."""
        if not self.layout.seals:
            return end
        if start % PAGE:
            return min(end, (max(start // PAGE, pages_for(exact_from)) + 1) * PAGE)
        # Whole pages are sealed in passing, which is cheaper than through the tail.
        return end - end % PAGE if end < length and end - start >= PAGE else end

    def take_operations(self, budget: StepBudget) -> tuple[CacheOperations, set[Sequence]]:
        """The moves of pages that go into the step being planned, and the sequences that wait for them."""
        installs = [(id, tuple(_addresses(one, i) for i in numbers)) for one, (id, numbers) in self._installs.items()]
        rebuilds = [page.address(number) for page, (_, number) in budget.rebuilds.items()]
        queued: tuple[Any, ...] = self._saves, self._moves, self._touches, self._fetches.values(), installs, rebuilds
        waiting = {*self._fetches, *self._installs, *(sequence for sequence, _ in budget.rebuilds.values())}
        self._saves, self._moves, self._touches, self._fetches = [], [], [], {}
        return CacheOperations(*map(tuple, queued)), waiting

    def take_new_blocks(self) -> tuple[int, ...]:
        taken, self.pool.taken = tuple(self.pool.taken), []
        return taken

    def mark_launched(self, step: int, budget: StepBudget, spans: Iterable[tuple[Sequence, Span]]) -> None:
        """Notes what a launched step writes. Later steps, which run after it, may read that."""
        for page in budget.rebuilds:
            self.pool.mark_copied(page)
        self.num_rebuilds += len(budget.rebuilds)
        for sequence, (_, numbers) in self._installs.items():
            for number in numbers:
                self._publish(sequence, number, _pages(sequence, number))
            self._start_from(sequence, numbers.stop, fetch=len(numbers) == FETCH_PAGES)
        for sequence, span in spans:
            sequence.num_computed, sequence.exact_from = span.end, span.exact_from
            for number in span.filled if span.end // PAGE > span.start // PAGE else ():
                for page in (pages := _pages(sequence, number)):
                    self.pool.mark_copied(page)
                if self.enable_prefix_caching:
                    self._unpublished.setdefault(step, []).append((sequence, number, pages))

    def publish_sealed(self, step: int) -> None:
        """Lets others find the pages that a step sealed, and saves them to the lower tiers.

        Call it once the step's results are in and the sequences that failed in it are freed. Until now a page was its
        own sequence's alone, so if that has ended or been preempted, the page has no users and its blocks are gone.
        """
        for sequence, number, pages in self._unpublished.pop(step, ()):
            if pages[0].users and self._publish(sequence, number, pages) and self.has_tiers:
                self._saves.append((sequence.key(number), tuple(page.address(number) for page in pages)))

    def _publish(self, sequence: Sequence, number: int, pages: list[Page]) -> bool:
        for page in pages if self.has_host else ():  # a plan's saves come before all that could overwrite a record
            self.pool.mark_on_host(page)
        return sum(self.pool.publish(page, sequence.key(number)) for page in pages) > 0


def _pages(sequence: Sequence, number: int) -> list[Page]:
    return [held.pages[number] for held in sequence.held]


def _with_records(sequence: Sequence) -> int:
    """How many of a sequence's first pages have their records on the device."""
    numbers = range(sequence.num_pages)
    return next((i for i in numbers if not all(page.blocks for page in _pages(sequence, i))), len(numbers))


def _addresses(sequence: Sequence, number: int) -> PageInEachGroup:
    return tuple(page.address(number) for page in _pages(sequence, number))


def _lacks_copy(page: Page, budget: StepBudget) -> bool:
    return not page.copy_ready and page not in budget.rebuilds


def _without_copies(sequence: Sequence, numbers: Iterable[int]) -> list[int]:
    return [number for number in numbers if not all(page.copy_ready for page in _pages(sequence, number))]
