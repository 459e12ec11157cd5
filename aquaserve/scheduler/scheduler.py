"""The queues, and one budget of work for each step.

Sequences start in the order of their ranks, which queue.py gives. When the running ones outgrow the cache, the last is
preempted. What fits, and what a step's work costs, is for the KVCacheManager to say. A request that is too long for the
cache is deferred until a larger one replaces it, and holds up no other.

A prompt that is far shorter than what is left of another's goes ahead of it. That starves no long one: after a step in
which shorter ones had more of the budget than it did, the next is in order of rank.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from aquaserve.config.paging import PAGE
from aquaserve.kv_cache.layout import Span
from aquaserve.scheduler.kv_cache_manager import KVCacheManager, StepBudget
from aquaserve.scheduler.prefix import PrefixHit
from aquaserve.scheduler.queue import SHARE, Ranks, WaitingQueue
from aquaserve.scheduler.sequence import Rank, Sequence
from aquaserve.system.errors import context_overflow
from aquaserve.worker.plan import ScheduledChunk, SchedulerOutput, StepResults
from aquaserve.worker.request import EngineOutput, Logprob

FAR_SHORTER = 2  # times
MOST_OVERTAKEN = 16  # prompts that may start ahead of one which waits for memory, and delay it by taking some
_by_rank = attrgetter("rank")
_OVERFLOW = "The model's activations are not finite. If it runs in float16, try --dtype bfloat16."


class _OpenStep(NamedTuple):
    """What the scheduler remembers of a plan until its results are in."""

    sequences: list[Sequence]  # of each chunk, and then of each redraw
    moving: set[Sequence]  # those that wait for its cache operations
    budget: StepBudget


class Scheduler:
    """Plans each step, and turns its results into outputs. A step is `schedule`, `mark_launched` and `update`."""

    def __init__(self, cache: KVCacheManager, step_tokens: int, max_num_seqs: int) -> None:
        assert max_num_seqs <= step_tokens, "every running sequence has a token in each step"
        self.cache, self.step_tokens, self.max_num_seqs = cache, step_tokens, max_num_seqs
        self.waiting, self.deferred = WaitingQueue(), WaitingQueue()
        self.running: dict[int, Sequence] = {}  # in the order of their ranks
        self._ranks = Ranks(max(1, min(SHARE, max_num_seqs // 2)))
        self._in_order = False  # no prompt may go ahead of another in the next step
        self.steps = self.preemptions = self.prefix_queries = self.prefix_hits = 0
        self._open: dict[int, _OpenStep] = {}
        self._ended_ids: list[int] = []
        self._debt = 0.0  # seconds that slow steps have taken, and that the others are owed

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.cache.has_writes)

    def find(self, id: int) -> Sequence | None:
        return self.running.get(id) or self.waiting.get(id) or self.deferred.get(id)

    def add(self, sequence: Sequence) -> None:
        sequence.rank = self._ranks.enter(sequence)
        self.cache.add(sequence)
        self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        queue = self.waiting if self.cache.could_hold(sequence) else self.deferred
        queue.add(sequence, self.cache.num_uncached(sequence))

    def _queue_of(self, sequence: Sequence) -> WaitingQueue:
        return self.waiting if sequence.id in self.waiting else self.deferred

    def remove(self, id: int) -> None:
        """Ends a request, whether it has finished or is aborted. An unknown id is ignored."""
        if not (sequence := self.find(id)):
            return
        if not self.running.pop(id, None):
            self._queue_of(sequence).remove(sequence)
        self.cache.free(sequence)
        sequence.ended = True
        self._ended_ids.append(id)
        if promoted := self._ranks.leave(sequence):
            self._promote(*promoted)

    def _promote(self, sequence: Sequence, rank: Rank) -> None:
        if sequence.id in self.running:
            del self.running[sequence.id]
            sequence.rank = rank
            self._run(sequence)
        else:
            work = (queue := self._queue_of(sequence)).remove(sequence)
            sequence.rank = rank
            queue.add(sequence, work)

    def _run(self, sequence: Sequence) -> None:
        """Puts a sequence among the running ones, in its place."""
        running, later = self.running, []
        while running and running[next(reversed(running))].rank > sequence.rank:
            later.append(running.popitem())
        running.update([(sequence.id, sequence), *reversed(later)])

    def replace_cache(self, cache: KVCacheManager) -> list[EngineOutput]:
        """Moves every request to a new, empty cache, in which its tokens so far are computed again.

        No step may be open. Each request now ends at the new cache's longest length. Returns those that end there.
        """
        assert not self._open
        sequences = [*self.running.values(), *self.deferred.values(), *self.waiting.values()]
        self.cache, self.running, self.deferred, self.waiting = cache, {}, WaitingQueue(), WaitingQueue()
        for sequence in sequences:
            cache.add(sequence)
            self._enqueue(sequence)
        ended = [sequence for sequence in sequences if not sequence.limit_to(cache.layout.max_length)]
        for sequence in ended:
            self.remove(sequence.id)
        return [_too_long(sequence, cache.layout.max_length) for sequence in ended]

    def schedule(self, fetched: Mapping[int, int], drafts: Mapping[Sequence, tuple[int, ...]] = {}) -> SchedulerOutput:
        """Plans the next step. `fetched` has the number of pages that each newly finished fetch found.

        `drafts` are guesses at running sequences' next tokens. They get what the budget has left, and need every
        earlier step's results to be in.
        """
        cache = self.cache
        cache.slide_windows()
        self._grow()
        cache.take_fetched(self.running.values(), fetched)
        self.admit(self.step_tokens)
        self.steps += 1

        ready = [s for s in self.running.values() if s.fetch_id is None and s.num_computed < s.length]
        redraws = [s for s in self.running.values() if s.postponed and s.num_computed >= s.length]
        slow = [s for s in ready if not s.hot and cache.is_slow(s)]
        fast = [s for s in ready if s.hot] if slow else ready
        if not fast:
            self._debt = 0
        is_slow = bool(slow) and self._debt <= 0
        chosen = cache.in_turn(slow if is_slow else fast)
        shared = self.step_tokens - len(chosen)  # each has one token, and they share the rest
        budget = StepBudget(shared, shared, cache.scratch_slots(is_slow))
        spans = self._plan_spans(chosen, budget)
        if drafts:
            spans = [(one, cache.add_drafts(one, span, drafts.get(one, ()), budget)) for one, span in spans]

        operations, moving = cache.take_operations(budget)
        redraws.sort(key=attrgetter("last_step"))
        self._open[self.steps] = _OpenStep([sequence for sequence, _ in spans] + redraws, moving, budget)
        chunks = tuple([ScheduledChunk(sequence.id, span, span.end >= sequence.length) for sequence, span in spans])
        new = [sequence for sequence, _ in spans if sequence.num_cached is None]
        for sequence in new:
            sequence.started = time.monotonic()
        ended, self._ended_ids = tuple(self._ended_ids), []
        requests, ids = tuple(one.request for one in new), tuple(one.id for one in redraws)
        return SchedulerOutput(self.steps, chunks, requests, ended, operations, cache.take_new_blocks(), is_slow, ids)

    def _plan_spans(self, chosen: list[Sequence], budget: StepBudget) -> list[tuple[Sequence, Span]]:
        """Spends the budget on these sequences, in their order, but first on prompts that may go ahead."""
        prompts, short = [one for one in chosen if one.length - one.num_computed > 1], []
        if len(prompts) > 1 and not self._in_order:
            long = next((one for one in prompts if one.num_uncomputed > budget.tokens // 2), prompts[0])
            peers = (one for one in prompts if one.rank.precedence <= prompts[0].rank.precedence)
            short = [one for one in peers if FAR_SHORTER * one.num_uncomputed < long.num_uncomputed]
            short.sort(key=attrgetter("num_uncomputed"))
        order = dict.fromkeys(short + chosen) if short else chosen
        spans = [(sequence, span) for sequence in order if (span := self.cache.plan_span(sequence, budget))]
        sizes = {one: span.end - span.start for one, span in spans} if short else {}
        self._in_order = bool(short) and sum(sizes.get(one, 0) for one in short) > sizes.get(long, 0)
        return spans

    def _grow(self) -> None:
        """Gives running sequences the pages that their new tokens open, and preempts the last until they fit."""
        for sequence in [one for one in self.running.values() if one.length > one.room]:
            if sequence.id in self.running and self.cache.must_restart(sequence):
                self._preempt(sequence)
            while sequence.id in self.running and not self.cache.grow(sequence):
                if len(self.running) > 1:
                    self._preempt(self.running[next(reversed(self.running))])
                elif not self.cache.drop_snapshots(sequence):
                    self.cache.drop_a_record(self.waiting.youngest_first(), sparing=sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.cache.preempt(sequence)
        self._enqueue(self.running.pop(sequence.id))
        self.preemptions += 1

    def admit(self, tokens: int) -> None:
        """Starts waiting sequences, in order, until the running ones have this many tokens to compute.

        Then it starts those that are short enough to go ahead.
        """
        if not (self.waiting and self._has_slot_for(next(iter(self.waiting.values())))):
            return
        in_progress, blocked = self.cache.keys_in_progress(self.running.values()), None
        precedence, backlog = None, 0
        fetching = sum(sequence.fetch_id is not None for sequence in self.running.values())
        for sequence in list(islice(self.waiting.values(), self.max_num_seqs)):
            if precedence != (precedence := sequence.rank.precedence):
                backlog = sum(self._backlogs(sequence))
            if backlog >= tokens or not self._has_slot_for(sequence):
                break
            if (hit := self.cache.find_prefix(sequence, in_progress, fetching)) is None:
                continue
            if not self._start(sequence, hit, in_progress):
                blocked = sequence
                break
            backlog, fetching = backlog + self._backlog(sequence), fetching + (sequence.fetch_id is not None)
        self._admit_short(tokens, blocked, in_progress, fetching)

    def _admit_short(self, tokens: int, blocked: Sequence | None, in_progress: set[bytes], fetching: int) -> None:
        """Starts prompts that are far shorter than a running one, or than the one for which memory is `blocked`."""
        while self.waiting and not (blocked and blocked.overtaken >= MOST_OVERTAKEN):
            sequence, work = self.waiting.shortest()
            backlogs = list(self._backlogs(sequence))
            longest = max([*backlogs, blocked.num_uncomputed if blocked else 0])
            ahead = sum(one for one in backlogs if one <= FAR_SHORTER * work)
            if sequence is blocked or FAR_SHORTER * work >= longest or ahead >= tokens // 2:
                return
            hit = self.cache.find_prefix(sequence, in_progress, fetching) if self._has_slot_for(sequence) else None
            if hit is None or not self._start(sequence, hit, in_progress):
                return
            fetching += sequence.fetch_id is not None
            if blocked:
                blocked.overtaken += 1

    def _victim(self, sequence: Sequence) -> Sequence | None:
        """The running sequence that has to make way for this waiting one, if any."""
        last = self.running[next(reversed(self.running))]
        outranked = last.rank.precedence > sequence.rank.precedence
        return (
            last
            if outranked and (last.group != sequence.group or last.rank.priority > sequence.rank.priority)
            else None
        )

    def _has_slot_for(self, sequence: Sequence) -> bool:
        return len(self.running) < self.max_num_seqs or bool(self._victim(sequence))

    def _start(self, sequence: Sequence, hit: PrefixHit, in_progress: set[bytes]) -> bool:
        """Admits a sequence, if need be by preempting those that it outranks. Returns False if it doesn't fit."""
        while len(self.running) >= self.max_num_seqs or not self.cache.admit(sequence, hit, self.running.values()):
            if not self.running:
                self.cache.drop_a_record(self.waiting.youngest_first(), sparing=sequence)
            elif victim := self._victim(sequence):
                self._preempt(victim)
            else:
                return False
            hit = self.cache.cached_prefix(sequence)  # what was let go of may have been a part of it
        self.waiting.remove(sequence)
        self._run(sequence)
        sequence.last_step, sequence.overtaken = self.steps, 0
        in_progress |= self.cache.next_keys(sequence)
        return True

    def _backlogs(self, waiting: Sequence) -> Iterable[int]:
        """The tokens left to compute of each running sequence that this one doesn't outrank."""
        precedence = waiting.rank.precedence
        ahead = (one for one in self.running.values() if one.fetch_id is None and one.rank.precedence <= precedence)
        return map(self._backlog, ahead)

    def _backlog(self, sequence: Sequence) -> int:
        return 0 if self.cache.is_slow(sequence) else len(sequence.tokens) - sequence.num_computed

    def mark_launched(self, plan: SchedulerOutput) -> None:
        """Notes that a plan was launched. The next one can be made at once, before this one's results are in."""
        sequences, _, budget = self._open[plan.step]
        for sequence, (_, span, completes) in zip(sequences, plan.chunks, strict=False):
            sequence.last_step, sequence.postponed = plan.step, False
            if completes and sequence.length + 1 < sequence.max_length:  # the last token is no input
                sequence.length += 1
            if sequence.num_cached is None:
                sequence.num_cached = span.filled.start * PAGE
                self.prefix_queries += len(sequence.prompt) if self.cache.enable_prefix_caching else 0
                self.prefix_hits += sequence.num_cached
        for sequence in sequences[len(plan.chunks) :]:
            sequence.postponed = False
            sequence.length += sequence.length + 1 < sequence.max_length
        spans = [chunk.span for chunk in plan.chunks]
        self.cache.mark_launched(plan.step, budget, zip(sequences, spans, strict=False))

    def postpone(self, plan: SchedulerOutput, indices: Set[int]) -> None:
        """Notes the draws that a launched plan did not make. Call it before the next, once earlier results are in."""
        for sequence in map(self._open[plan.step].sequences.__getitem__, indices):
            sequence.length, sequence.postponed = len(sequence.tokens), True

    def update(self, plan: SchedulerOutput, results: StepResults) -> list[EngineOutput]:
        """Takes a launched plan's results, and returns an output for each request that has news."""
        sequences, outputs = self._open[plan.step].sequences, []
        for index in sorted(results.overflowed):
            if not (sequence := sequences[index]).ended:
                self.remove(sequence.id)
                outputs.append(EngineOutput(sequence.id, finish="error", error=_OVERFLOW))
        for index, scored in results.prompt_logprobs.items():
            sequences[index].prompt_logprobs += scored
        for index, states in results.hidden_states.items():
            sequences[index].hidden_states.append(states)
        self.cache.publish_sealed(plan.step)
        del self._open[plan.step]
        chunks, postponed = plan.chunks, results.postponed
        for index, sequence in enumerate(sequences):
            if sequence.ended or index in postponed:  # it may have ended while the step ran
                continue
            if index >= len(chunks) or chunks[index].completes:
                outputs.append(self._advance(sequence, index, results))
            elif sequence.params.reports_progress and not sequence.num_generated:
                done = chunks[index].span.end
                outputs.append(EngineOutput(sequence.id, cached_tokens=sequence.num_cached or 0, progress=done))
        for index, later in results.after_drafts.items():
            outputs += self._advance_further(sequences[index], later)
        return outputs

    def _advance_further(self, sequence: Sequence, later: list[tuple[int, Logprob | None]]) -> Iterator[EngineOutput]:
        """Adds the token that follows each accepted draft."""
        for token, logprob in later:
            if sequence.ended:
                return
            self.cache.accept_drafts(sequence, 1)
            if finish := sequence.append(token):
                self.remove(sequence.id)
            yield EngineOutput(sequence.id, token, logprob, None, finish)

    def _advance(self, sequence: Sequence, index: int, results: StepResults) -> EngineOutput:
        if index in results.grammar_failed:
            self.remove(sequence.id)
            return EngineOutput(sequence.id, finish="error", error="Its grammar is too complex.", error_code="grammar")
        first = len(sequence.tokens) == len(sequence.prompt)
        token, logprob = results.tokens.get(index), results.logprobs.get(index)
        if finish := ("length" if token is None else sequence.append(token)):
            self.remove(sequence.id)
        if not (first or sequence.hidden_states):
            return EngineOutput(sequence.id, token, logprob, None, finish)
        hidden, sequence.hidden_states = tuple(sequence.hidden_states), []
        scored = tuple(sequence.prompt_logprobs) if first and sequence.params.prompt_logprobs is not None else None
        cached = (sequence.num_cached or 0) if first else 0
        return EngineOutput(sequence.id, token, logprob, scored, finish, None, None, cached, hidden, sequence.started)

    def fail_open_steps(self) -> list[int]:
        """Ends every request that has work in a step whose results will never come, and returns their ids."""
        steps, self._open = self._open, {}
        failed = {s.id for step in steps.values() for s in (*step.sequences, *step.moving) if not s.ended}
        for id in failed:
            self.remove(id)
        for number in steps:
            self.cache.publish_sealed(number)  # which only forgets them, since they have no users now
        return sorted(failed)

    def charge(self, plan: SchedulerOutput, seconds: float) -> None:
        """Notes how long a step took, so that slow steps get at most half of the time."""
        self._debt = self._debt + seconds if plan.slow else max(self._debt - seconds, 0)


def _too_long(sequence: Sequence, longest: int) -> EngineOutput:
    if sequence.num_generated:
        return EngineOutput(sequence.id, finish="length")
    error = context_overflow(longest, f"the prompt has {len(sequence.prompt)}", "prompt")
    return EngineOutput(sequence.id, finish="error", error=str(error), error_code=error.code)
