"""Executes a plan: its moves between forms and tiers, the forward pass, and the logits that its requests need."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.engine import sampler
from aquaserve.engine.request import Logprob
from aquaserve.engine.scheduler import Chunk, Plan
from aquaserve.kv_cache.cache import Cache, upload
from aquaserve.kv_cache.sealed import SealedCache
from aquaserve.kv_cache.tiers import Tiers
from aquaserve.models.decoder import Decoder
from aquaserve.paging import PAGE

LOGIT_ROWS = 64  # of a prompt at a time, which bounds their memory


class Result(NamedTuple):
    """For one chunk."""

    prompt_logprobs: list[Logprob]
    token: int | None = None  # None if none was due
    logprob: Logprob | None = None
    finite: bool = True


class Runner:
    def __init__(self, decoder: Decoder, cache: Cache, step_tokens: int) -> None:
        self.decoder, self.cache = decoder, cache
        self.tiers: Tiers | None = None
        self.ids = torch.zeros(step_tokens, dtype=torch.int32, device=decoder.ops.device)
        self.forward = decoder.ops.record(lambda ids: decoder.forward(ids, cache.attention), self.ids)
        self.observer: Callable[[Chunk, Tensor], None] | None = None  # shown each chunk's last residual stream

    def run(self, plan: Plan) -> list[Result]:
        if self.tiers:
            for page, record in (item for arrival in plan.arrivals for item in arrival.records):
                self.tiers.install(page, record)
        if plan.rebuilds and isinstance(self.cache, SealedCache):
            self.cache.rebuild([(index, page) for page, (index, _) in plan.rebuilds.items()])
        results = self._compute(plan.chunks) if plan.chunks else []
        if plan.slow and self.ids.is_cuda:  # its time is what the other requests are owed, so it must be the real one
            torch.cuda.current_stream(self.ids.device).synchronize()
        return results

    def _compute(self, chunks: list[Chunk]) -> list[Result]:
        ids = [token for sequence, span, _ in chunks for token in sequence.tokens[span.start : span.end]]
        upload(self.ids, ids)
        self.cache.prepare([chunk.span for chunk in chunks])
        states = self.forward(len(ids))
        self.cache.finish()

        results, due, last_rows, row = [], [], [], 0
        for index, chunk in enumerate(chunks):
            first, row = row, row + chunk.span.end - chunk.span.start
            if self.observer:
                self.observer(chunk, states[first:row])
            scored = chunk.sequence.params.prompt_logprobs is not None
            # Sealing would turn an overflow into plausible numbers, which others would then share.
            shared = chunk.span.end // PAGE > chunk.span.start // PAGE
            finite = not (scored or shared) or bool(states[first:row].sum(dtype=torch.float32).isfinite())
            results.append(Result(self._score_prompt(chunk, states[first:row]) if scored else [], finite=finite))
            if finite and chunk.completes and chunk.sequence.params.max_tokens:
                due.append(index)
                last_rows.append(row - 1)
        if not due:
            return results

        sequences = [chunks[index].sequence for index in due]
        logits = self.decoder.logits(states if len(due) == len(states) else states[last_rows])
        tokens = sampler.sample(logits, sequences)
        asking = [i for i, sequence in enumerate(sequences) if sequence.params.logprobs is not None]
        tops = [sequences[i].params.logprobs or 0 for i in asking]
        found = sampler.logprobs(logits[asking], [tokens[i] or 0 for i in asking], tops) if asking else []
        logprobs = dict(zip(asking, found, strict=True))
        for i, index in enumerate(due):
            results[index] = Result(results[index].prompt_logprobs, tokens[i], logprobs.get(i), tokens[i] is not None)
        return results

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
