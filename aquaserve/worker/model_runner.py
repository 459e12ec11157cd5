"""Launches a plan: its moves between forms and tiers, the forward pass, and the logits that its requests need."""

from collections.abc import Callable

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.transfer import on_device, upload
from aquaserve.kv_cache.cache import Cache
from aquaserve.kv_cache.sealed import SealedCache
from aquaserve.kv_cache.tiers import TierManager
from aquaserve.models.decoder import Decoder
from aquaserve.scheduler.scheduler import Chunk, Plan
from aquaserve.worker import sampler
from aquaserve.worker.graphs import DecodeGraphs
from aquaserve.worker.pending_step import PendingStep, take_rows
from aquaserve.worker.request import Logprob

LOGIT_ROWS = 64  # of a prompt at a time, which bounds their memory


class ModelRunner:
    def __init__(self, decoder: Decoder, cache: Cache, step_tokens: int, *, overlap: bool = False) -> None:
        """With `overlap`, tokens are drawn on the device, and a step can take its inputs from there."""
        self.decoder, self.cache, self.overlap = decoder, cache, overlap
        self.graphs: DecodeGraphs | None = None
        self.tiers: TierManager | None = None
        self.ids = torch.zeros(step_tokens, dtype=torch.int32, device=decoder.ops.device)
        self.forward = decoder.ops.record(lambda ids: decoder.forward(ids, cache.attention), self.ids)
        self.observer: Callable[[Chunk, Tensor], None] | None = None  # shown each chunk's last residual stream

    def launch(self, plan: Plan, before: PendingStep | None = None) -> PendingStep:
        """`before` is the last step, if its results have not been read."""
        if self.tiers:
            for page, record in (item for arrival in plan.arrivals for item in arrival.records):
                self.tiers.install(page, record)
        if plan.rebuilds and isinstance(self.cache, SealedCache):
            self.cache.rebuild([(index, page) for page, (index, _) in plan.rebuilds.items()])
        flight = PendingStep(plan)
        if plan.chunks:
            self._read(flight, self._compute(plan.chunks, before))
        if plan.slow and self.ids.is_cuda:  # its time is what the other requests are owed, so it must be the real one
            torch.cuda.current_stream(self.ids.device).synchronize()
        return flight

    def _compute(self, chunks: list[Chunk], before: PendingStep | None) -> Tensor:
        ids: list[int] = []
        rows, places = [], []  # of the tokens that only the device has
        for sequence, span, _ in chunks:
            ids += sequence.tokens[span.start : span.end]
            if before and span.end > len(sequence.tokens):
                rows.append(len(ids))
                places.append(before.places[sequence])
                ids.append(0)
        upload(self.ids, ids)
        if rows and before and before.drawn is not None:
            target, source = on_device([rows, places], self.ids.device)
            # A failed draw is −1. Its request ends before this step's result is read.
            self.ids.index_copy_(0, target, before.drawn.index_select(0, source).clamp_(min=0))
        spans = [chunk.span for chunk in chunks]
        self.cache.prepare(spans)
        states = (self.graphs if self.graphs and self.graphs.takes(spans) else self.forward)(len(ids))
        self.cache.finish()
        return states

    def _read(self, flight: PendingStep, states: Tensor) -> None:
        sums, due, last_rows, row = {}, [], [], 0
        for index, chunk in enumerate(flight.plan.chunks):
            first, row = row, row + chunk.span.end - chunk.span.start
            if self.observer:
                self.observer(chunk, states[first:row])
            if scored := chunk.sequence.params.prompt_logprobs is not None:
                flight.scored[index] = self._score_prompt(chunk, states[first:row])
            # Sealing would turn an overflow into plausible numbers, which others would then share.
            if scored or chunk.span.end // PAGE > chunk.span.start // PAGE:
                sums[index] = states[first:row].sum(dtype=torch.float32)
            if chunk.completes and chunk.sequence.params.max_tokens:
                due.append(index)
                last_rows.append(row - 1)
        flight.check(sums)
        if due:
            flight.draw(self.decoder.logits(take_rows(states, last_rows)), due, leave=self.overlap)

    def _score_prompt(self, chunk: Chunk, states: Tensor) -> list[Logprob]:
        """Position p scores token p + 1. What was scored before a preemption is not scored again."""
        sequence, span, _ = chunk
        found: list[Logprob] = []
        end = min(span.end, len(sequence.prompt) - 1)
        for start in range(max(span.start, len(sequence.prompt_logprobs)), end, LOGIT_ROWS):
            tokens = sequence.prompt[start + 1 : min(start + LOGIT_ROWS, end) + 1]
            logits = self.decoder.logits(states[start - span.start :][: len(tokens)])
            found += sampler.logprobs(logits, tokens, [sequence.params.prompt_logprobs or 0] * len(tokens))
        return found
