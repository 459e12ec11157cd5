"""Decides what each step computes. It never touches a tensor.

Requests are admitted in order, with blocks for every token that they have so far. When the running ones outgrow the
cache, the youngest gives up its blocks and is computed again later, so the oldest always finishes.
"""

from collections import OrderedDict
from typing import NamedTuple

from aquaserve.engine.sequence import Sequence
from aquaserve.kv_cache.pages import BlockPool, Geometry, Span
from aquaserve.paging import PAGE


class Chunk(NamedTuple):
    sequence: Sequence
    span: Span
    completes: bool  # it reaches the sequence's last token


Plan = tuple[Chunk, ...]


class Scheduler:
    def __init__(self, geometry: Geometry, step_tokens: int, max_seqs: int) -> None:
        self.geometry, self.step_tokens, self.max_seqs = geometry, step_tokens, min(max_seqs, step_tokens)
        self.pool = BlockPool(geometry.blocks)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.steps = self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def remove(self, id: int) -> None:
        if sequence := self.running.pop(id, None) or self.waiting.pop(id, None):
            self.pool.give(sequence.blocks)
            sequence.blocks, sequence.computed, sequence.tail_full = (), 0, False

    def schedule(self) -> Plan:
        """Not empty while there is a request."""
        self.steps += 1
        self._grow()
        plan: list[Chunk] = []
        slots = self.geometry.scratch_pages
        tokens = self.step_tokens - len(self.running)  # each running sequence has one, and prompts share the rest

        def offer(sequence: Sequence) -> bool:
            """Schedules as much of it as fits, and says whether any of its prompt is left for a later step."""
            nonlocal slots, tokens
            start, end = sequence.computed, self._end(sequence, 1 + tokens)
            if (need := self.geometry.slots_for(start, end)) > slots:
                return sequence.remaining > 1
            span = Span(start, end, sequence.blocks, sequence.tail_full)
            plan.append(Chunk(sequence, span, end == len(sequence.tokens)))
            slots, tokens = slots - need, tokens - (end - start - 1)
            return end < len(sequence.tokens)

        # When scratch can't take them all, whoever has waited longest goes first.
        unfinished = [offer(sequence) for sequence in sorted(self.running.values(), key=lambda s: s.last_step)]
        if not any(unfinished):
            while tokens and (sequence := self._admit()):
                tokens -= 1
                if offer(sequence):
                    break
        return tuple(plan)

    def commit(self, plan: Plan) -> None:
        for sequence, span, _ in plan:
            sequence.computed, sequence.last_step = span.end, self.steps
            sequence.tail_full = self.geometry.seals and span.end % PAGE == 0 and span.start % PAGE != 0

    def _end(self, sequence: Sequence, tokens: int) -> int:
        start, end = sequence.computed, min(len(sequence.tokens), sequence.computed + tokens)
        if not self.geometry.seals:
            return end
        if start % PAGE:
            return min(end, start - start % PAGE + PAGE)
        # Whole pages are encoded in passing, which is cheaper than through the tail.
        return end - end % PAGE if end < len(sequence.tokens) and end - start >= PAGE else end

    def _lacking(self, sequence: Sequence) -> int:
        return self.geometry.blocks_for(len(sequence.tokens)) - len(sequence.blocks)

    def _grow(self) -> None:
        for sequence in [sequence for sequence in self.running.values() if self._lacking(sequence)]:
            while sequence.id in self.running and self._lacking(sequence) > len(self.pool):
                youngest = self.running[next(reversed(self.running))]
                self.remove(youngest.id)
                self.add(youngest)
                self.waiting.move_to_end(youngest.id, last=False)
                self.preemptions += 1
            if sequence.id in self.running:
                sequence.blocks += self.pool.take(self._lacking(sequence))

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_seqs:
            return None
        sequence = next(iter(self.waiting.values()))
        # Room for every running sequence to open one more page keeps a newcomer from being preempted at once.
        if self._lacking(sequence) + len(self.running) > len(self.pool):
            return None
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        sequence.blocks = self.pool.take(self._lacking(sequence))
        return sequence
