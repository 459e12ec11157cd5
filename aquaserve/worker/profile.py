"""Measures what a step needs of a GPU's memory, by running the largest one, so that the cache can have the rest."""

import torch

from aquaserve.config.paging import PAGE
from aquaserve.kv_cache.block_pool import Span
from aquaserve.kv_cache.cache import ExactCache
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.models.decoder import Decoder
from aquaserve.scheduler.scheduler import Chunk, Plan
from aquaserve.scheduler.sequence import Sequence
from aquaserve.system.errors import UserError
from aquaserve.worker.model_runner import LOGIT_ROWS, ModelRunner
from aquaserve.worker.pending_step import PendingStep
from aquaserve.worker.request import MAX_LOGPROBS, Request, SamplingParams
from aquaserve.worker.sampler import logprobs


def largest_step(decoder: Decoder, tokens: int, seqs: int) -> None:
    """`tokens` rows, and `seqs` draws of the costliest kind. The cache gets no work, since that takes little memory."""
    ops, spec = decoder.ops, decoder.spec
    geometry = CacheLayout("exact", spec.layers * spec.heads.kv * spec.heads.slab_bytes, 1, PAGE)
    runner = ModelRunner(decoder, ExactCache(ops, spec.heads, geometry, spec.rope(PAGE, ops.device), tokens, 1), tokens)
    states = runner.forward(tokens).zero_()  # attention wrote nothing, so they could be anything
    scored = min(tokens, LOGIT_ROWS)
    logprobs(decoder.logits(states[:scored]), [0] * scored, [MAX_LOGPROBS] * scored)
    request = Request(0, (0,), SamplingParams(top_p=0.9, logit_bias={0: 1}, logprobs=MAX_LOGPROBS))
    chunks = [Chunk(Sequence(request, frozenset()), Span(0, 1, b"", b"", (), ()), True)] * seqs
    PendingStep(Plan(False, chunks)).draw(decoder.logits(states[:seqs]), list(range(seqs)), leave=True)
    for layer in decoder.expert_layers():
        layer.load.zero_()


def step_bytes(decoder: Decoder, tokens: int, seqs: int) -> int:
    """What torch's allocator has to reserve for it, gaps included."""
    device = decoder.ops.device
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    try:
        with torch.no_grad():
            largest_step(decoder, tokens, seqs)
    except torch.OutOfMemoryError:
        raise UserError(
            f"A step of {tokens:,} tokens and {seqs:,} requests doesn't fit in the GPU's memory beside the weights. "
            "Lower --max-num-batched-tokens or --max-num-seqs."
        ) from None
    return torch.cuda.memory_reserved(device) - before  # the allocator gives nothing back until it is asked to
