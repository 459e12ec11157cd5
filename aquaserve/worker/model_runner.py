"""Launches a plan: its moves between forms and tiers, the forward pass, and the sampling that its requests need."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.transfer import Download, Uploads, on_device
from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.group import Batch
from aquaserve.kv_cache.layout import Span
from aquaserve.kv_cache.tiers import TierManager
from aquaserve.models.loading.model import Model
from aquaserve.worker import grammar
from aquaserve.worker.graphs import StepGraphs
from aquaserve.worker.logprobs import PendingLogprobs
from aquaserve.worker.pending_step import PendingStep
from aquaserve.worker.plan import SchedulerOutput, StepResults
from aquaserve.worker.request import Logprob
from aquaserve.worker.request_state import RequestState
from aquaserve.worker.sampler import Sampler

LOGIT_ROWS = 64  # of a prompt at a time, which bounds their memory


def most_logits(seqs: int) -> int:
    """The most rows of logits in a step, drafts included, for which start-up sets memory aside."""
    return max(seqs, LOGIT_ROWS)


class ModelRunner:
    """Runs steps on one device. It knows of the scheduler only the plans that it is given.

    With several workers each has one. The leader's takes the plans, moves pages to the lower tiers and samples. It has
    the others `follow` its forward passes.

    A step is `launch` and then `sample`. The step before it may be read between the two, while the device is busy.
    """

    def __init__(self, model: Model, cache: KVCache, tokens: int, seqs: int) -> None:
        """`tokens` and `seqs` are the most that one step can have."""
        decoder = model.decoder
        self.decoder, self.eos_token_ids, self.cache = decoder, model.eos_token_ids, cache
        self.peers = decoder.ops.peers
        self.tiers: TierManager | None = None
        self.requests: dict[int, RequestState] = {}
        self.sampler = Sampler(decoder.ops, decoder.spec.vocab, seqs)
        self.graphs: StepGraphs | None = None
        self.ids, self._sources, self._last_rows, self._inputs = (
            torch.zeros(size, dtype=torch.int32, device=decoder.ops.device)
            for size in (tokens, tokens, most_logits(seqs), tokens + seqs)
        )
        # Row i's token is _inputs[_sources[i]]: one that the host gave, or one that the last step drew.
        self._given, self._drawn = self._inputs.split([tokens, seqs])
        self._row_sums = torch.zeros(tokens, device=decoder.ops.device)
        self.batch: Batch | None = None  # the last that was launched
        self.layers = decoder.ops.record_step(lambda ids: decoder.forward(ids, cache), self.ids)

    def forward(self, rows: int, prompts: bool) -> Tensor:
        """The last layer's output for each row of a prepared step. With `prompts`, it also sums each row."""
        # A failed draw is −1. Its request ends before this step's result is read.
        torch.index_select(self._inputs, 0, self._sources[:rows], out=self.ids[:rows]).clamp_(min=0)
        self.peers.broadcast(self.ids[:rows])
        hidden = self.layers(rows)
        if prompts:
            torch.sum(hidden, 1, dtype=torch.float32, out=self._row_sums[:rows])
        return hidden

    def follow(self, spans: Sequence[Span]) -> None:
        """A follower's part in a step."""
        self.batch = self.cache.prepare(spans, uploads := Uploads())
        self._run(self.batch, uploads)

    def _run(self, batch: Batch, uploads: Uploads) -> Tensor:
        if self.graphs and self.graphs.takes(batch):
            hidden = self.graphs.replay(batch, uploads)
        else:
            uploads.send()
            hidden = self.forward(batch.rows[-1], bool(batch.prompts))
        self.cache.finish()
        return hidden

    def launch(self, plan: SchedulerOutput, previous: PendingStep | None = None) -> PendingStep:
        """Queues a step on the device, as far as its logits. `previous` is the last, if its results are unread."""
        for id in plan.ended_ids:
            if state := self.requests.pop(id, None):
                self.sampler.release(state)
        for request in plan.new_requests:
            self.requests[request.id] = RequestState(request, self.eos_token_ids, self.decoder.spec.vocab)
        self._move_pages(plan)
        step = PendingStep(plan, [self.requests[chunk.request_id] for chunk in plan.chunks])
        if plan.chunks:
            self._compute(step, previous)
        step.states += map(self.requests.__getitem__, plan.redraws)
        if plan.slow and self.ids.is_cuda:  # its time is what the other requests are owed, so it must be the real one
            torch.cuda.current_stream(self.ids.device).synchronize()
        return step

    def _move_pages(self, plan: SchedulerOutput) -> None:
        cache, operations = self.cache, plan.cache_operations
        overwrites = plan.new_blocks and not cache.coming_blocks().isdisjoint(plan.new_blocks)
        if overwrites or operations.moves or not plan.chunks:  # before a pause, so that no save is left waiting
            self.peers.run(cache.settle)
        if self.tiers:
            self.tiers.save(operations.saves)
        for moves in operations.moves:
            self.peers.run(cache.move, moves)
        if self.tiers:
            for keys in operations.touches:
                self.tiers.touch(keys)
            for id, keys, first_page in operations.fetches:
                self.tiers.fetch(id, keys, first_page)
            for id, pages in operations.installs:
                self.tiers.install(id, pages)
        if operations.rebuilds:
            self.peers.run(cache.rebuild, operations.rebuilds)

    def _compute(self, step: PendingStep, previous: PendingStep | None) -> None:
        _, spans, completes = zip(*step.plan.chunks, strict=True)
        uploads, states = Uploads(), step.states
        with self.peers.together(self.follow, spans):
            self.batch = batch = self.cache.prepare(spans, uploads)
            self._feed(states, batch, previous, uploads)
            step.due = [i for i, state in enumerate(states) if completes[i] and state.params.max_tokens]
            rows = [batch.rows[i + 1] - 1 - len(spans[i].drafts) for i in step.due]
            for i in (i for i in step.due if spans[i].drafts) if batch.prompts else ():
                step.drafted[i] = range(len(rows), len(rows) + len(spans[i].drafts))
                rows += range(batch.rows[i + 1] - len(spans[i].drafts), batch.rows[i + 1])
            if some := len(step.due) < batch.rows[-1]:
                uploads.add(self._last_rows, rows)
            hidden = self._run(batch, uploads)
        self._report(step, batch, hidden)
        if step.due:
            last = hidden.index_select(0, self._last_rows[: len(rows)]) if some else hidden
            step.logits = self.decoder.logits(last)
            if step.drafted:
                step.draft_logits, step.logits = step.logits, step.logits[: len(step.due)]

    def _feed(self, states: list[RequestState], batch: Batch, previous: PendingStep | None, uploads: Uploads) -> None:
        """Says where each row's token is."""
        first_drawn, drawers = len(self._given), previous.drawers if previous else []
        if previous and previous.sampled is not None:
            uploads.copy(self._drawn, previous.sampled)
        ids: list[int] = []
        sources: list[int] = []
        places = dict(zip(drawers, range(len(drawers)), strict=True))
        for state, span in zip(states, batch.spans, strict=True):
            if span.start < len(state.tokens):
                known = [*state.tokens[span.start : span.end], *span.drafts]
                sources += range(len(ids), len(ids) + len(known))
                ids += known
            if span.end > len(state.tokens) and not span.drafts:
                sources.append(first_drawn + places[state])
        uploads.add(self._given, ids)
        uploads.add(self._sources, sources)

    def _report(self, step: PendingStep, batch: Batch, hidden: Tensor) -> None:
        """Keeps the hidden states and scores the prompts that were asked for, and checks for overflow."""
        due = set(step.due) if len(step.due) < len(step.states) else None
        for index, (state, span) in enumerate(zip(step.states, batch.spans, strict=True)):
            draws = span.end - span.start == 1 and not state.matcher and (due is None or index in due)
            if draws and not state.reports:
                continue  # its draw fails if it overflows, and can't be postponed
            rows, scored = slice(*batch.rows[index : index + 2]), state.params.prompt_logprobs is not None
            if state.params.hidden_states:
                step.hidden_states[index] = hidden[rows].clone()
            if scored:
                step.prompt_logprobs[index] = self._score_prompt(state, span, hidden[rows])
            # Sealing would turn an overflow into plausible numbers, which others would then share.
            if (scored or span.filled) and not draws:
                step.checked[index] = rows
        if step.checked:
            sums = self._row_sums[: len(hidden)] if batch.prompts else hidden.sum(1, dtype=torch.float32)
            step.row_sums = Download(sums.clone() if sums.is_cpu else sums)

    def sample(self, step: PendingStep) -> None:
        """Draws a launched step's tokens. The results of the step before it must have been read."""
        logits, step.logits = step.logits, None
        redraws = list(range(len(step.states) - len(step.plan.redraws), len(step.states)))
        if constrained := redraws + [index for index in step.due if step.states[index].matcher]:
            logits = self._with_masks(step, logits, constrained)
        if logits is not None:
            self._draw(step, logits)

    def _with_masks(self, step: PendingStep, logits: Tensor | None, constrained: list[int]) -> Tensor | None:
        """Makes the masks that the step has time for, and postpones the other draws. Returns the logits to draw from.

        The longest wait is always served. Then the quickest grammars go first, so that a slow one delays only itself.
        """
        states, (first, *others) = step.states, constrained
        states[first].allowed(self.sampler.vocab)
        others.sort(key=lambda index: states[index].slowest_mask)
        step.postponed, due = {index for index in others if not self._make_mask(step, index)}, step.due
        if not (step.postponed or step.plan.redraws):
            return logits
        for index, row in zip(due, () if logits is None else logits, strict=True):
            states[index].held_logits = row.clone() if index in step.postponed else row
        step.due = [index for index in sorted({*due, *constrained}) if index not in step.postponed]
        return torch.stack([states[index].take_logits() for index in step.due])

    def _make_mask(self, step: PendingStep, index: int) -> bool:
        """Makes a chunk's next mask, if it has a grammar. Returns False if the step has no time left for that."""
        if not step.states[index].matcher:
            return True
        if step.mask_seconds >= grammar.STEP_CPU_SECONDS:
            return False
        began = time.thread_time()
        step.states[index].allowed(self.sampler.vocab)
        step.mask_seconds += time.thread_time() - began
        return True

    def verify(self, step: PendingStep, results: StepResults) -> StepResults:
        """Goes on drawing for each chunk while its last token is the one that was drafted.

        Every token is drawn from the model's own logits, by the draw that a plain step would make. So the output has
        the model's distribution, and a draft is accepted as often as any exact method could accept a fixed guess.
        """
        later: dict[int, list[tuple[int, Logprob | None]]] = {index: [] for index in step.drafted}
        last, position = results, 0
        while due := [i for i in step.drafted if _was_drafted(step, i, position, last) and self._make_mask(step, i)]:
            assert step.draft_logits is not None
            (rows,) = on_device(self.ids.device, np.array([step.drafted[index][position] for index in due]))
            self._draw(turn := PendingStep(step.plan, step.states, due), step.draft_logits.index_select(0, rows))
            last, position = turn.results(), position + 1
            for index in due:
                later[index].append((last.tokens[index], last.logprobs.get(index)))
            results = results._replace(
                overflowed=results.overflowed | last.overflowed, grammar_failed=last.grammar_failed
            )
        return results._replace(after_drafts=later)

    def _draw(self, step: PendingStep, logits: Tensor) -> None:
        step.drawers = states = [step.states[index] for index in step.due]
        step.sampled = tokens = self.sampler.sample(logits, states)
        step.tokens = Download(tokens)
        if rows := [row for row, state in enumerate(states) if state.params.logprobs is not None]:
            (at,), tops = on_device(logits.device, np.array(rows)), [states[row].params.logprobs or 0 for row in rows]
            found = PendingLogprobs(logits.index_select(0, at), tokens.index_select(0, at).clamp_(min=0), tops)
            step.logprobs = [step.due[row] for row in rows], found

    def _score_prompt(self, state: RequestState, span: Span, hidden: Tensor) -> list[PendingLogprobs]:
        """Scores the prompt's token p + 1 at each position p, but none that was scored before a preemption."""
        found, end = [], min(span.end, len(state.prompt) - 1)
        for start in range(max(span.start, state.num_scored), end, LOGIT_ROWS):
            (tokens,) = on_device(hidden.device, np.array(state.prompt[start + 1 : min(start + LOGIT_ROWS, end) + 1]))
            logits = self.decoder.logits(hidden[start - span.start :][: len(tokens)])
            found.append(PendingLogprobs(logits, tokens, [state.params.prompt_logprobs or 0] * len(tokens)))
            state.num_scored += len(tokens)
        return found


def _was_drafted(step: PendingStep, index: int, position: int, last: StepResults) -> bool:
    """Whether a chunk's latest token is its draft at this position, and the output may go on after it."""
    drafts, token = step.plan.chunks[index].span.drafts, last.tokens.get(index)
    return position < len(drafts) and token == drafts[position] and token not in step.states[index].ends
