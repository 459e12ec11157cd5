"""The cache's policy: who is admitted, when a page is sealed or rebuilt, what is dropped, and what goes to a tier.

A request is admitted with blocks for every token that it has so far, and only if every running one could then open
any next page. So after any admission each of them makes a page of progress before the next preemption, and no mix of
requests thrashes. A preempted request lets go of its hot copies and its unfinished page, and keeps its records. Those
are taken from it only if the oldest request can't go on otherwise, so the oldest always finishes.

With a host tier, a running page needs only its hot copy on the device, and its record's blocks go to whoever is short
of them. A request that is preempted then reads those records back.

A sequence that is too long to be hot needs far more scratch than the rest. While one runs, scratch takes the arena's
last blocks, and what was in them moves to others.

A group with a sliding window holds only its window's pages, and those of the next two steps. The pages that leave it
stay cached, and are the first to be evicted unless they lead up to a point that others are likely to resume from. With
windows or a recurrent state, a preempted request lets go of everything, and comes back by a prefix hit.

A step may be planned while the one before it still runs. The pages that that one seals can't be found until its results
prove sound.
"""

from array import array
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from aquaserve.config.paging import HALF_PAGE, PAGE, first_exact, pages_for
from aquaserve.kv_cache.block_pool import ABSENT, BlockPool, Page, RequestPages
from aquaserve.kv_cache.layout import CacheLayout, PageAddress, Span, StateTable
from aquaserve.scheduler.prefix import PrefixHit, longest_prefix
from aquaserve.scheduler.sequence import Sequence
from aquaserve.scheduler.snapshots import Snapshots
from aquaserve.worker.plan import CacheOperations, PageInEachGroup

PAGE_TOKENS = 12  # what sealing a tail or rebuilding a hot copy costs, in tokens of prefill
FETCH_PAGES = 32  # read from a lower tier at a time, by each of at most
FETCHERS = 4  # sequences, which bounds the memory of the copies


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
        self._snapshots = Snapshots(self.pool, layout, enable_prefix_caching)
        self._sliding: dict[Sequence, None] = {}  # those that hold pages which have left their windows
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
        sequence.state, sequence.restore, sequence.reply_snapshot = RequestPages(len(sequence.held)), None, 0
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

    def keys_in_progress(self, running: Iterable[Sequence]) -> set[bytes]:
        """The keys of the pages and snapshots that are about to be cached, and that nobody else should compute."""
        sealed = (item for items in self._unpublished.values() for item in items)
        keys = {one.key(number) for one, number, pages in sealed if pages[0].users}
        return keys.union(self._snapshots.keys_in_progress(), *map(self.next_keys, running))

    def next_keys(self, sequence: Sequence) -> set[bytes]:
        """The keys of the next page that a sequence will compute and of its fork, if others could share them."""
        page = sequence.num_whole_pages
        if not self.enable_prefix_caching or (page + 1) * PAGE > len(sequence.tokens):
            return set()
        return {sequence.key(page), sequence.key(max(page, sequence.fork - 1))}

    def find_prefix(self, sequence: Sequence, in_progress: Collection[bytes], fetching: int) -> PrefixHit | None:
        """The cached pages that follow a waiting sequence's own. None if it had better wait for more of them.

        That is so if another is computing its next page, as one request's choices do, or if the tiers are busy.
        """
        wanted, hit = self._wanted(sequence), self.cached_prefix(sequence)
        found = len(hit.pages[0])
        awaited = [wanted[i] for i in (found, hit.matched - 1, hit.matched) if found <= i < len(wanted)]
        if awaited and (fetching >= FETCHERS or any(sequence.key(page) in in_progress for page in awaited)):
            return None
        return hit

    def num_uncached(self, sequence: Sequence) -> int:
        """How many tokens a waiting sequence would have to compute if it started now, with no help from a tier."""
        return sequence.length - (sequence.num_pages + len(self.cached_prefix(sequence).pages[0])) * PAGE

    def cached_prefix(self, sequence: Sequence) -> PrefixHit:
        return longest_prefix(self.pool, self.layout, sequence, self._wanted(sequence))

    def _wanted(self, sequence: Sequence) -> range:
        return range(sequence.num_pages, sequence.reusable_pages if self.enable_prefix_caching else 0)

    def admit(self, sequence: Sequence, hit: PrefixHit, running: Collection[Sequence]) -> bool:
        """Gives a waiting sequence its cached pages and blocks for the rest. Returns False if they don't fit."""
        sequence.hot = sequence.length <= self.layout.hot_length
        found = len(hit.pages[0])
        cached = sequence.num_pages + found
        growing = sum(one.may_open_a_page for one in (sequence, *running)) if running else 0
        if not self._allocate(sequence, hit, growing * self.layout.page.running):
            return False
        sequence.fork = hit.matched if self.layout.windows or self.layout.state else 0
        self._start_from(sequence, cached, fetch=True)
        sequence.restore = next(iter(hit.snapshot), None)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Gives a running sequence the pages that its next tokens open, if any. Returns False if they don't fit."""
        if sequence.num_pages * PAGE < sequence.length:
            if sequence.hot and sequence.length > self.layout.hot_length:
                sequence.hot, sequence.cold = False, []
                for held in sequence.held:
                    self.pool.release_copies(held)
            if not self._allocate(sequence, PrefixHit([[] for _ in sequence.held], [])):
                return False
        if sequence.fetches_more:
            self._start_from(sequence, sequence.num_whole_pages, fetch=True)
        return True

    def slide_windows(self) -> None:
        """Releases the pages that have left running sequences' windows, once they are published."""
        if not self._sliding:
            return
        layout, unpublished = self.layout, dict[Sequence, int]()
        for one, number, _ in (item for items in self._unpublished.values() for item in items):
            unpublished.setdefault(one, number)
        for sequence in self._sliding:
            pages = sequence.num_whole_pages
            for held in sequence.held:
                first = min(layout.first_needed(held.group, pages), unpublished.get(sequence, pages))
                useful = [range(layout.first_needed(held.group, point), point) for point in sequence.resume_points]
                for number, page in self.pool.release_before(held, first):
                    if not any(number in window for window in useful):
                        self.pool.demote(page)
        self._sliding = {sequence: None for sequence in self._sliding if sequence in unpublished}

    def preempt(self, sequence: Sequence) -> None:
        keeps_records = self.layout.page.record and not (self.layout.windows or self.layout.state)
        self._rewind(sequence, min(sequence.num_whole_pages, _with_records(sequence)) if keeps_records else 0)

    def drop_snapshots(self, sequence: Sequence) -> bool:
        """Lets go of the snapshots that a running sequence holds, and returns whether it had any."""
        return bool(self.pool.release_before(sequence.state, len(sequence.state.pages)))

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

    def _allocate(self, sequence: Sequence, hit: PrefixHit, headroom: int = 0) -> bool:
        layout, hot, state, pages = self.layout, sequence.hot, sequence.state, pages_for(sequence.length)
        wants = []  # each holder, the cached pages that it takes, and how many it is to have
        for held, found in zip(sequence.held, hit.pages, strict=True):
            first = held.first + found.count(ABSENT)
            wants.append((held, found, first + layout.most_held(held.group, pages - first)))
        opened = min(total for _, _, total in wants)
        wants += [(state, hit.snapshot, len(state.pages) + len(hit.snapshot))] if layout.state else []
        lent = 0 if hot or self._on_records else layout.shared_blocks
        if sum(self.pool.cost(*want, hot) for want in wants) + lent + headroom > self.pool.available:
            return False
        for held, found, _ in wants:
            self.pool.share(held, found, hot)
        if lent:
            holders = [held for one in self._sequences for held in (*one.held, one.state)]
            self._moves.append(self.pool.lend_to_scratch(holders))
        for held, _, total in wants:
            self.pool.extend(held, total, hot)
        if not hot:
            self._on_records.add(sequence)
        sequence.room = min(opened * PAGE, layout.hot_length if hot else layout.max_length)
        for one in [one for one in self._sequences if one.room] if lent else [sequence]:
            one.tables = tuple(held.block_table(one.hot) for held in one.held)
            one.state_table = array("i", one.state.tail).tobytes()
        return True

    def _rewind(self, sequence: Sequence, pages: int) -> None:
        saves = self._snapshots.release(sequence)  # first, so that they are evicted before the pages that they need
        self._saves += saves if self.has_tiers and not self._moves else ()  # a plan's saves come before its moves
        for held in sequence.held:
            self.pool.release(held, keep=pages)
        sequence.num_computed = sequence.exact_from = pages * PAGE
        sequence.cold, sequence.fetch_id, sequence.fetches_more, sequence.room = [], None, False, 0
        self._sliding.pop(sequence, None)
        self._installs.pop(sequence, None)
        if self._on_records == {sequence}:
            self.pool.reclaim_from_scratch()
        self._on_records.discard(sequence)

    def _start_from(self, sequence: Sequence, pages: int, *, fetch: bool) -> None:
        """Notes that a sequence's first pages came from a cache. If `fetch`, a lower tier may have the next ones."""
        sequence.num_computed = sequence.exact_from = pages * PAGE
        sequence.fetch_id, sequence.fetches_more = None, False
        if sequence.hot and self.layout.page.copy:
            sequence.cold = _without_copies(sequence, range(pages))
        if fetch and self.has_tiers and (wanted := self._to_fetch(sequence, pages)):
            sequence.fetch_id = next(self._fetch_ids)
            self._fetches[sequence] = sequence.fetch_id, tuple(map(sequence.key, wanted)), pages

    def _to_fetch(self, sequence: Sequence, first: int) -> range:
        """The pages of a fetch. One that needs a snapshot asks for all, since any of them may have the only one."""
        end = min(sequence.reusable_pages, sequence.num_pages)
        return range(first, end if self.layout.state else min(end, first + FETCH_PAGES))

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
        if start >= sequence.room:  # its windows wait for the last step's results
            return None
        if exact_from < start == sequence.length - 1 and sequence.length % PAGE and (sequence.hot or not layout.seals):
            # A decode that fills no page costs nothing more.
            state = StateTable(sequence.state_table) if layout.state else None
            return Span(start, start + 1, sequence.tables, exact_from, state)
        if start == exact_from and start % PAGE == 0 and layout.recent and not layout.state:  # a state can't go back
            # Its tail is empty. If the token that it samples from is to see some cached ones exactly, they come again.
            start = exact_from = min(start, first_exact(sequence.length - 1, layout.recent))
        end = self._span_end(
            start, min(sequence.length, sequence.room, start + 1 + budget.tokens), sequence.length, exact_from
        )
        if layout.state and len(due := self._snapshots.due(sequence, start, end)) > 1:
            end = due[0]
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
        if layout.state:
            return self._snapshots.plan(sequence, span, self._sequences)
        return span

    def room_for_drafts(self, sequence: Sequence) -> int:
        """How many guessed tokens may follow a sequence's last in its next span.

        They never fill a page, so a wrong one is never sealed or shared. Nor do they enter the next half of a tail,
        which still holds tokens that the last one's successors may have to see.
        """
        last, part = sequence.length - 1, HALF_PAGE if self.layout.seals else PAGE
        if sequence.cold or not sequence.exact_from < sequence.num_computed >= last - last % PAGE:
            return 0
        return max(min(part - 1 - last % part, PAGE - 2 - last % PAGE), 0)

    def add_drafts(self, sequence: Sequence, span: Span, drafts: tuple[int, ...], budget: StepBudget) -> Span:
        """Extends a planned span by as many of its sequence's drafts as fit."""
        if span.end < sequence.length or (span.state and span.state.snapshot):
            return span
        drafts = drafts[: min(budget.tokens, self.room_for_drafts(sequence))]
        budget.tokens -= len(drafts)
        return span._replace(end=span.end + len(drafts), drafts=drafts)

    def accept_drafts(self, sequence: Sequence, accepted: int) -> None:
        """Keeps the keys and values of the drafts that proved right. A recurrent state takes them in its next span."""
        sequence.num_computed += 0 if self.layout.state else accepted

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
        installs = [(id, _install_places(one, numbers)) for one, (id, numbers) in self._installs.items()]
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
            more, windows = numbers == self._to_fetch(sequence, numbers.start), bool(self.layout.windows)
            # With windows the next fetch may need pages that only sliding them makes room for.
            waits = more and windows and sequence.room < sequence.length
            self._start_from(sequence, numbers.stop, fetch=more and not waits)
            sequence.restore, sequence.fetches_more = None, waits
            if windows:
                self._sliding[sequence] = None
        for sequence, span in spans:
            sequence.num_computed, sequence.exact_from = span.end - len(span.drafts), span.exact_from
            if span.state:
                self._snapshots.mark_launched(step, sequence, span)
            for number in span.filled if span.end // PAGE > span.start // PAGE else ():
                for page in (pages := _pages(sequence, number)):
                    self.pool.mark_copied(page)
                if self.layout.windows:
                    self._sliding[sequence] = None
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
        saves = self._snapshots.publish(step)
        self._saves += saves if self.has_tiers else ()

    def _publish(self, sequence: Sequence, number: int, pages: list[Page]) -> bool:
        for page in pages if self.has_host else ():  # a plan's saves come before all that could overwrite a record
            self.pool.mark_on_host(page)
        return sum(self.pool.publish(page, sequence.key(number)) for page in pages) > 0


def _pages(sequence: Sequence, number: int) -> list[Page]:
    """One of a sequence's pages, in each group that still holds it."""
    return [held.pages[number] for held in sequence.held if number >= held.first]


def _with_records(sequence: Sequence) -> int:
    """How many of a sequence's first pages have their records on the device."""
    numbers = range(sequence.num_pages)
    return next((i for i in numbers if not all(page.blocks for page in _pages(sequence, i))), len(numbers))


def _install_places(sequence: Sequence, numbers: range) -> tuple[PageInEachGroup, ...]:
    """Where fetched pages go, and then the snapshot that comes with them."""
    pages, state = [tuple(page.address(n) for page in _pages(sequence, n)) for n in numbers], sequence.state
    return (*pages, (PageAddress(state.group, numbers[-1], state.tail, (), ()),)) if state.tail else tuple(pages)


def _lacks_copy(page: Page, budget: StepBudget) -> bool:
    return not page.copy_ready and page not in budget.rebuilds


def _without_copies(sequence: Sequence, numbers: Iterable[int]) -> list[int]:
    return [number for number in numbers if not all(page.copy_ready for page in _pages(sequence, number))]
