"""Launches a plan: its moves between forms and tiers, the forward pass, and the sampling that its requests need."""

import torch
from torch import Tensor

from aquaserve.kernels.transfer import Download, on_device, upload
from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.layout import Span
from aquaserve.kv_cache.tiers import TierManager
from aquaserve.models.loading.model import Model
from aquaserve.worker import sampler
from aquaserve.worker.graphs import DecodeGraphs
from aquaserve.worker.pending_step import PendingStep
from aquaserve.worker.plan import CacheOperations, SchedulerOutput
from aquaserve.worker.request import Logprob
from aquaserve.worker.request_state import RequestState

LOGIT_ROWS = 64  # of a prompt at a time, which bounds their memory


def take_rows(x: Tensor, rows: list[int]) -> Tensor:
    """Selects rows, whose numbers ascend."""
    return x if len(rows) == len(x) else x.index_select(0, on_device(rows, x.device))


class ModelRunner:
    """Runs steps on one device. It knows of the scheduler only the plans that it is given."""

    def __init__(self, model: Model, cache: KVCache, step_tokens: int, tiers: TierManager | None = None) -> None:
        decoder = model.decoder
        self.decoder, self.eos_token_ids, self.cache, self.tiers = decoder, model.eos_token_ids, cache, tiers
        self.requests: dict[int, RequestState] = {}
        self.graphs: DecodeGraphs | None = None
        self.ids = torch.zeros(step_tokens, dtype=torch.int32, device=decoder.ops.device)
        self.forward = decoder.ops.record_step(lambda ids: decoder.forward(ids, cache.attention), self.ids)

    def launch(self, plan: SchedulerOutput, previous: PendingStep | None = None) -> PendingStep:
        """Queues a step on the device. `previous` is the last step, if its results have not been read."""
        for id in plan.ended_ids:
            self.requests.pop(id, None)
        self.requests.update((request.id, RequestState(request, self.eos_token_ids)) for request in plan.new_requests)
        self._move_pages(plan.cache_operations)
        step = PendingStep(plan, [self.requests[chunk.request_id] for chunk in plan.chunks])
        if plan.chunks:
            self._read_out(step, self._compute(step, previous))
        if plan.slow and self.ids.is_cuda:  # its time is what the other requests are owed, so it must be the real one
            torch.cuda.current_stream(self.ids.device).synchronize()
        return step

    def _move_pages(self, operations: CacheOperations) -> None:
        if self.tiers:
            for key, page in operations.saves:
                self.tiers.save(key, page)
            for keys in operations.touches:
                self.tiers.touch(keys)
            for id, keys, first_page in operations.fetches:
                self.tiers.fetch(id, keys, first_page)
            for id, pages in operations.installs:
                self.tiers.install(id, pages)
        if operations.rebuilds:
            self.cache.rebuild(operations.rebuilds)

    def _compute(self, step: PendingStep, previous: PendingStep | None) -> Tensor:
        """Runs the forward pass, and returns the last layer's output for each of the step's rows."""
        ids: list[int] = []
        rows, places = [], []  # of the tokens that only the device has
        spans = [chunk.span for chunk in step.plan.chunks]
        for state, span in zip(step.states, spans, strict=True):
            ids += state.tokens[span.start : span.end]
            if previous and span.end > len(state.tokens):
                rows.append(len(ids))
                places.append(previous.places[state])
                ids.append(0)
        upload(self.ids, ids)
        if rows and previous and previous.sampled is not None:
            target, source = on_device([rows, places], self.ids.device)
            # A failed draw is −1. Its request ends before this step's result is read.
            self.ids.index_copy_(0, target, previous.sampled.index_select(0, source).clamp_(min=0))
        self.cache.prepare(spans)
        hidden = (self.graphs if self.graphs and self.graphs.takes(spans) else self.forward)(len(ids))
        self.cache.finish()
        return hidden

    def _read_out(self, step: PendingStep, hidden: Tensor) -> None:
        """Scores prompts, checks for overflow, and samples for the chunks that are due a token."""
        sums, due, last_rows, row = [], [], [], 0
        for index, (state, (_, span, completes)) in enumerate(zip(step.states, step.plan.chunks, strict=True)):
            first, row = row, row + span.end - span.start
            if state.params.hidden_states:
                step.hidden_states[index] = hidden[first:row].clone()
            if scored := state.params.prompt_logprobs is not None:
                step.prompt_logprobs[index] = self._score_prompt(state, span, hidden[first:row])
            # Sealing would turn an overflow into plausible numbers, which others would then share.
            if scored or span.filled:
                step.checked.append(index)
                sums.append(hidden[first:row].sum(dtype=torch.float32))
            if completes and state.params.max_tokens:
                due.append(index)
                last_rows.append(row - 1)
        if sums:
            step.finite = Download(torch.stack(sums).isfinite())
        if due:
            self.sample(step, self.decoder.logits(take_rows(hidden, last_rows)), due)

    def sample(self, step: PendingStep, logits: Tensor, due: list[int]) -> None:
        """Draws a token for each chunk in `due`, from its row of `logits`."""
        states = [step.states[index] for index in due]
        indices = [step.plan.chunks[index].span.end - len(step.states[index].prompt) for index in due]
        step.sampled = tokens = sampler.sample(self.decoder.ops, logits, list(zip(states, indices, strict=True)))
        step.places, step.tokens = {state: row for row, state in enumerate(states)}, Download(tokens)
        if rows := [row for row, state in enumerate(states) if state.params.logprobs is not None]:
            tops = [states[row].params.logprobs or 0 for row in rows]
            values = sampler.logprobs(take_rows(logits, rows), take_rows(tokens, rows).clamp(min=0), tops)
            step.logprobs = dict(zip((due[row] for row in rows), values, strict=True))

    def _score_prompt(self, state: RequestState, span: Span, hidden: Tensor) -> list[Logprob]:
        """Scores the prompt's token p + 1 at each position p, but none that was scored before a preemption."""
        found: list[Logprob] = []
        end = min(span.end, len(state.prompt) - 1)
        for start in range(max(span.start, state.num_scored), end, LOGIT_ROWS):
            tokens = on_device(state.prompt[start + 1 : min(start + LOGIT_ROWS, end) + 1], hidden.device)
            logits = self.decoder.logits(hidden[start - span.start :][: len(tokens)])
            found += sampler.logprobs(logits, tokens, [state.params.prompt_logprobs or 0] * len(tokens))
        state.num_scored += len(found)
        return found
