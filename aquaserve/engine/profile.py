"""Measures what a step needs of a GPU's memory, by running the largest one, so that the cache can have the rest."""

import torch

from aquaserve.engine.flight import Flight
from aquaserve.engine.request import MAX_LOGPROBS, Request, SamplingParams
from aquaserve.engine.runner import LOGIT_ROWS, Runner
from aquaserve.engine.sampler import logprobs
from aquaserve.engine.scheduler import Chunk, Plan
from aquaserve.engine.sequence import Sequence
from aquaserve.errors import UserError
from aquaserve.kv_cache.cache import ExactCache
from aquaserve.kv_cache.geometry import Geometry
from aquaserve.kv_cache.pages import Span
from aquaserve.models.decoder import Decoder
from aquaserve.paging import PAGE


def largest_step(decoder: Decoder, tokens: int, seqs: int) -> None:
    """`tokens` rows, and `seqs` draws of the costliest kind. The cache gets no work, since that takes little memory."""
    ops, spec = decoder.ops, decoder.spec
    geometry = Geometry("exact", spec.layers * spec.heads.kv * spec.heads.slab_bytes, 1, PAGE)
    runner = Runner(decoder, ExactCache(ops, spec.heads, geometry, spec.rope(PAGE, ops.device), tokens, 1), tokens)
    states = runner.forward(tokens).zero_()  # attention wrote nothing, so they could be anything
    scored = min(tokens, LOGIT_ROWS)
    logprobs(decoder.logits(states[:scored]), [0] * scored, [MAX_LOGPROBS] * scored)
    request = Request(0, (0,), SamplingParams(top_p=0.9, logit_bias={0: 1}, logprobs=MAX_LOGPROBS))
    chunks = [Chunk(Sequence(request, frozenset()), Span(0, 1, b"", b"", (), ()), True)] * seqs
    Flight(Plan(False, chunks)).draw(decoder.logits(states[:seqs]), list(range(seqs)), leave=True)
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
