"""Measures what a step needs of a GPU's memory, by running the largest one, so that the cache can have the rest."""

import torch

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import USUAL_LOGPROBS
from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.models.loading.model import Model
from aquaserve.system.errors import UserError
from aquaserve.worker.logprobs import PendingLogprobs
from aquaserve.worker.model_runner import LOGIT_ROWS, ModelRunner
from aquaserve.worker.pending_step import PendingStep
from aquaserve.worker.plan import SchedulerOutput
from aquaserve.worker.request import Request, SamplingParams
from aquaserve.worker.request_state import RequestState


def _runner_with_no_work(model: Model, tokens: int, seqs: int) -> ModelRunner:
    ops = model.decoder.ops
    placement = model.decoder.spec.place("exact", None, ops.peers.share)
    layout = CacheLayout("exact", placement.block_bytes, 1, PAGE, tuple(group.blocks for group in placement.groups))
    return ModelRunner(model, KVCache(ops, layout, placement, tokens, 1), tokens, seqs)


def largest_step(model: Model, tokens: int, seqs: int) -> None:
    """Computes `tokens` rows, and `seqs` draws of the costliest kind. The cache, which needs little, gets no work."""
    decoder, peers = model.decoder, model.decoder.ops.peers
    runner = peers.make(_runner_with_no_work, model, tokens, seqs)
    hidden = peers.run(runner.forward, tokens, True).zero_()  # attention wrote nothing, so they could be anything
    scored = min(tokens, LOGIT_ROWS)
    PendingLogprobs(decoder.logits(hidden[:scored]), runner.ids[:scored], [USUAL_LOGPROBS] * scored)
    request = Request(0, (0,), SamplingParams(top_p=0.9, logit_bias={0: 1}, logprobs=USUAL_LOGPROBS))
    states = [RequestState(request, frozenset(), decoder.spec.vocab) for _ in range(seqs)]
    runner.sample(PendingStep(SchedulerOutput(0), states, list(range(seqs)), decoder.logits(hidden[:seqs])))


def step_bytes(model: Model, tokens: int, seqs: int) -> int:
    """What torch's allocator has to reserve for the largest step, gaps included. The leader needs the most."""
    device = model.decoder.ops.device
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    try:
        with torch.no_grad(), model.decoder.uncounted():
            largest_step(model, tokens, seqs)
    except torch.OutOfMemoryError:
        raise UserError(
            f"A step of {tokens:,} tokens and {seqs:,} requests doesn't fit in the GPU's memory beside the weights. "
            "Lower --max-num-batched-tokens or --max-num-seqs."
        ) from None
    return torch.cuda.memory_reserved(device) - before  # the allocator gives nothing back until it is asked to
