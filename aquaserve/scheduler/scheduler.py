"""Decides what each step does, with one budget of work. It never touches a tensor."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aquaserve.config.paging import PAGE
from aquaserve.kv_cache.block_pool import Page, Span
from aquaserve.scheduler.kv_cache_manager import FETCH_PAGES, KVCacheManager
from aquaserve.scheduler.sequence import Sequence

PAGE_TOKENS = 12  # what sealing a tail or rebuilding a hot copy costs, in tokens of prefill


class Chunk(NamedTuple):
    sequence: Sequence
    span: Span
    completes: bool  # it reaches the sequence's last token


class Arrival(NamedTuple):
    """Records from a lower tier, for the pages after those that the sequence has."""

    sequence: Sequence
    records: list[tuple[Page, Any]]


@dataclass(frozen=True)
class Plan:
    slow: bool  # its sequences attend to records, and the others sit it out
    chunks: list[Chunk] = field(default_factory=list)
    rebuilds: dict[Page, tuple[int, Sequence]] = field(default_factory=dict)  # with its index, and who waits for it
    arrivals: list[Arrival] = field(default_factory=list)
    sealed: list[Page] = field(default_factory=list)  # filled in as it is committed

    def sequences(self) -> set[Sequence]:
        waiting = [arrival.sequence for arrival in self.arrivals] + [s for _, s in self.rebuilds.values()]
        return {chunk.sequence for chunk in self.chunks}.union(waiting)


class Scheduler:
    def __init__(self, roster: KVCacheManager, step_tokens: int) -> None:
        assert roster.max_seqs <= step_tokens, "every running sequence has a token in each step"
        self.roster, self.geometry, self.step_tokens = roster, roster.geometry, step_tokens
        self.steps = self.rebuilds = self.prefix_queries = self.prefix_hits = 0
        self._debt = 0.0  # seconds that slow steps have taken, and that the others are owed

    def schedule(self) -> Plan:
        """It has work, unless every running sequence is waiting for a lower tier or for its last token."""
        roster = self.roster
        roster.grow()
        arrivals = self._collect()
        for sequence in roster.admit(self.step_tokens):
            sequence.last_step = self.steps
        self.steps += 1

        arriving = {arrival.sequence for arrival in arrivals}
        ready = [s for s in roster.running.values() if not s.fetch and s not in arriving]
        ready = [s for s in ready if s.computed < roster.length(s)]
        fast, slow = [s for s in ready if not roster.is_slow(s)], [s for s in ready if roster.is_slow(s)]
        if not fast:
            self._debt = 0
        plan = Plan(slow=bool(slow) and self._debt <= 0, arrivals=arrivals)
        if plan.slow or self.geometry.form == "aqua":
            # Scratch may not hold all their records, so whoever has waited longest goes first.
            self._fill(plan, sorted(slow or fast, key=lambda sequence: sequence.last_step))
        else:
            self._fill(plan, fast)
        return plan

    def _collect(self) -> list[Arrival]:
        arrivals = []
        for sequence in self.roster.running.values():
            if sequence.fetch and (records := sequence.fetch()) is not None:
                sequence.fetch, pages = None, sequence.lease.pages[sequence.computed // PAGE :]
                arrivals += [Arrival(sequence, list(zip(pages, records, strict=False)))] if records else []
        return arrivals

    def _fill(self, plan: Plan, sequences: list[Sequence]) -> None:
        geometry, slots, sealing = self.geometry, self.geometry.scratch_pages, False
        tokens = everything = self.step_tokens - len(sequences)  # each has one token, and they share the rest
        for sequence in sequences:
            lease, start = sequence.lease, sequence.computed
            if sequence.cold:
                sequence.cold = [i for i in sequence.cold if not lease.pages[i].copy_ready]
                due = [i for i in sequence.cold if lease.pages[i] not in plan.rebuilds]
                due = due[: max(tokens // PAGE_TOKENS, tokens == everything and not plan.rebuilds)]
                plan.rebuilds.update({lease.pages[i]: (i, sequence) for i in due})
                tokens = max(tokens - len(due) * PAGE_TOKENS, 0)
                if sequence.cold:
                    continue
            length = self.roster.length(sequence)
            end = self._end(start, length, 1 + tokens)
            completes, need = end == length, geometry.slots_for(start, end, sequence.hot)
            fills_tail = geometry.seals and start % PAGE > 0 and end % PAGE == 0
            # Part of a page from what another prompt left over would cost this one a whole step later.
            crumb = geometry.seals and not completes and end % PAGE and tokens < everything
            if need > slots or crumb or (fills_tail and sealing and tokens < PAGE_TOKENS):
                continue
            kept = lease.table.tobytes()
            hot = (lease.copy_table.tobytes() or kept) if sequence.hot else b""
            span = Span(start, end, kept, hot, lease.tail, lease.pages[0].sinks)
            plan.chunks.append(Chunk(sequence, span, completes))
            slots, sealing = slots - need, sealing or fills_tail
            tokens = max(tokens - (end - start - 1) - fills_tail * PAGE_TOKENS, 0)

    def _end(self, start: int, length: int, tokens: int) -> int:
        end = min(length, start + tokens)
        if not self.geometry.seals:
            return end
        if start % PAGE:
            return min(end, start - start % PAGE + PAGE)
        # Whole pages are sealed in passing, which is cheaper than through the tail.
        return end - end % PAGE if end < length and end - start >= PAGE else end

    def commit(self, plan: Plan) -> None:
        """Takes note that the plan was launched. The next one can be made at once."""
        roster = self.roster
        roster.promised = {}
        for page, (_, sequence) in plan.rebuilds.items():
            page.copy_ready, sequence.last_step = True, self.steps
        self.rebuilds += len(plan.rebuilds)
        for sequence, records in plan.arrivals:
            first = sequence.computed // PAGE
            for index, (page, _) in enumerate(records, first):
                roster.pool.publish(page, sequence.key(index))
            roster.advance(sequence, first + len(records), fetch=len(records) == FETCH_PAGES)
        for sequence, span, completes in plan.chunks:
            if completes and span.end + 1 < len(sequence.prompt) + sequence.params.max_tokens:  # the last is no input
                roster.promised[sequence] = span.end + 1
            if sequence.cached is None:
                sequence.cached = span.start
                self.prefix_queries += len(sequence.prompt) * roster.caching
                self.prefix_hits += span.start
            sequence.computed, sequence.last_step = span.end, self.steps
            for index in range(span.start // PAGE, span.end // PAGE):
                page = sequence.lease.pages[index]
                page.copy_ready = bool(page.copy)
                if roster.caching:
                    roster.sealed[page] = sequence, index
                    plan.sealed.append(page)

    def publish(self, plan: Plan) -> list[tuple[bytes, Page]]:
        """Lets others find the pages that a committed plan sealed, and returns them.

        Call it once the plan's results are in and the sequences that it spoiled are removed. Until now a page was its
        own sequence's alone, so if that has ended or been preempted, the page has no users and its blocks are gone.
        """
        published = []
        for page in plan.sealed:
            sequence, index = self.roster.sealed.pop(page)
            if page.users and self.roster.pool.publish(page, sequence.key(index)):
                published.append((sequence.key(index), page))
        return published

    def charge(self, plan: Plan, seconds: float) -> None:
        self._debt = self._debt + seconds if plan.slow else max(self._debt - seconds, 0)
