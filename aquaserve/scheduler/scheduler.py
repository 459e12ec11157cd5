"""The queues, and one budget of work for each step.

Requests start in the order of their arrival. When the running ones outgrow the cache, the youngest is preempted. What
fits, and what a step's work costs, is for the KVCacheManager to say. A request that is too long for the cache is
deferred until a larger one replaces it, and holds up no other.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from aquaserve.config.paging import PAGE
from aquaserve.scheduler.kv_cache_manager import KVCacheManager, StepBudget
from aquaserve.scheduler.sequence import Sequence
from aquaserve.system.errors import context_overflow
from aquaserve.worker.plan import ScheduledChunk, SchedulerOutput, StepResults
from aquaserve.worker.request import EngineOutput, Logprob

_OVERFLOW = "The model's activations are not finite. If it runs in float16, try --dtype bfloat16."


class _OpenStep(NamedTuple):
    """What the scheduler remembers of a plan until its results are in."""

    sequences: list[Sequence]  # of each chunk
    moving: set[Sequence]  # those that wait for its cache operations
    budget: StepBudget


class Scheduler:
    """Plans each step, and turns its results into outputs. A step is `schedule`, `mark_launched` and `update`."""

    def __init__(self, cache: KVCacheManager, step_tokens: int, max_num_seqs: int) -> None:
        assert max_num_seqs <= step_tokens, "every running sequence has a token in each step"
        self.cache, self.step_tokens, self.max_num_seqs = cache, step_tokens, max_num_seqs
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.deferred: OrderedDict[int, Sequence] = OrderedDict()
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
        self.cache.add(sequence)
        self._queue_for(sequence)[sequence.id] = sequence

    def _queue_for(self, sequence: Sequence) -> OrderedDict[int, Sequence]:
        return self.waiting if self.cache.could_hold(sequence) else self.deferred

    def remove(self, id: int) -> None:
        """Ends a request, whether it has finished or is aborted. An unknown id is ignored."""
        if sequence := self.running.pop(id, None) or self.waiting.pop(id, None) or self.deferred.pop(id, None):
            self.cache.free(sequence)
            sequence.ended = True
            self._ended_ids.append(id)

    def replace_cache(self, cache: KVCacheManager) -> list[EngineOutput]:
        """Moves every request to a new, empty cache, in which its tokens so far are computed again.

        No step may be open. Each request now ends at the new cache's longest length. Returns those that end there.
        """
        assert not self._open
        sequences, longest = (self.running | self.deferred | self.waiting).values(), cache.layout.max_length
        self.cache, self.running, self.deferred, self.waiting = cache, {}, OrderedDict(), OrderedDict()
        outputs = []
        for sequence in sequences:
            self.add(sequence)
            if not sequence.limit_to(longest):
                self.remove(sequence.id)
                outputs.append(_too_long(sequence, longest))
        return outputs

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
        slow = [s for s in ready if not s.hot and cache.is_slow(s)]
        fast = [s for s in ready if s.hot] if slow else ready
        if not fast:
            self._debt = 0
        is_slow = bool(slow) and self._debt <= 0
        chosen = cache.in_turn(slow if is_slow else fast)
        shared = self.step_tokens - len(chosen)  # each has one token, and they share the rest
        budget = StepBudget(shared, shared, cache.scratch_slots(is_slow))
        spans = [(sequence, span) for sequence in chosen if (span := cache.plan_span(sequence, budget))]
        if drafts:
            spans = [(one, cache.add_drafts(one, span, drafts.get(one, ()), budget)) for one, span in spans]

        operations, moving = cache.take_operations(budget)
        self._open[self.steps] = _OpenStep([sequence for sequence, _ in spans], moving, budget)
        chunks = tuple([ScheduledChunk(sequence.id, span, span.end >= sequence.length) for sequence, span in spans])
        new = tuple([sequence.request for sequence, _ in spans if sequence.num_cached is None])
        ended, self._ended_ids = tuple(self._ended_ids), []
        return SchedulerOutput(self.steps, chunks, new, ended, operations, cache.take_new_blocks(), is_slow)

    def _grow(self) -> None:
        """Gives running sequences the pages that their new tokens open, and preempts the youngest until they fit."""
        for sequence in [one for one in self.running.values() if one.length > one.room]:
            if sequence.id in self.running and self.cache.must_restart(sequence):
                self._preempt(sequence)
            while sequence.id in self.running and not self.cache.grow(sequence):
                if len(self.running) > 1:
                    self._preempt(self.running[next(reversed(self.running))])
                elif not self.cache.drop_snapshots(sequence):
                    self.cache.drop_a_record(reversed(self.waiting.values()), sparing=sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.cache.preempt(sequence)
        queue = self._queue_for(sequence)
        queue[sequence.id] = self.running.pop(sequence.id)
        queue.move_to_end(sequence.id, last=False)
        self.preemptions += 1

    def admit(self, tokens: int) -> None:
        """Starts waiting sequences, in order, until the running ones have this many tokens to compute."""
        cache, running = self.cache, self.running
        if not self.waiting or len(running) >= self.max_num_seqs:
            return
        backlog = sum(self._backlog(sequence) for sequence in running.values() if sequence.fetch_id is None)
        fetching = sum(sequence.fetch_id is not None for sequence in running.values())
        in_progress = cache.keys_in_progress(running.values())
        for sequence in list(islice(self.waiting.values(), self.max_num_seqs)):
            if backlog >= tokens or len(running) >= self.max_num_seqs:
                return
            if (hit := cache.find_prefix(sequence, in_progress, fetching)) is None:
                continue
            while not cache.admit(sequence, hit, running.values()):
                if running:
                    return
                cache.drop_a_record(reversed(self.waiting.values()), sparing=sequence)
            running[sequence.id], sequence.last_step = self.waiting.pop(sequence.id), self.steps
            in_progress |= cache.next_keys(sequence)
            backlog, fetching = backlog + self._backlog(sequence), fetching + (sequence.fetch_id is not None)

    def _backlog(self, sequence: Sequence) -> int:
        return 0 if self.cache.is_slow(sequence) else len(sequence.tokens) - sequence.num_computed

    def mark_launched(self, plan: SchedulerOutput) -> None:
        """Notes that a plan was launched. The next one can be made at once, before this one's results are in."""
        sequences, _, budget = self._open[plan.step]
        for sequence, (_, span, completes) in zip(sequences, plan.chunks, strict=True):
            sequence.last_step = plan.step
            if completes and sequence.length + 1 < sequence.max_length:  # the last token is no input
                sequence.length += 1
            if sequence.num_cached is None:
                sequence.num_cached = span.filled.start * PAGE
                self.prefix_queries += len(sequence.prompt) if self.cache.enable_prefix_caching else 0
                self.prefix_hits += sequence.num_cached
        self.cache.mark_launched(plan.step, budget, zip(sequences, [chunk.span for chunk in plan.chunks], strict=True))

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
        outputs += [
            self._advance(sequence, index, results)
            for index, (sequence, chunk) in enumerate(zip(sequences, plan.chunks, strict=True))
            if chunk.completes and not sequence.ended  # it may have ended while the step ran
        ]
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
        return EngineOutput(sequence.id, token, logprob, scored, finish, None, None, cached, hidden)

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
