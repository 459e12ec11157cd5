"""Draws tokens on a GPU and leaves them there, so that the next step can be queued before the host has seen them.

It draws from the same distributions as `sampler`, but never looks at a result, so top-p sorts and does not retry.
Whether a request comes here depends on its own settings alone, so its seed gives the same tokens in any batch.
"""

import hashlib
from collections import abc

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.transfer import on_device
from aquaserve.scheduler.scheduler import Chunk
from aquaserve.worker.request import SamplingParams
from aquaserve.worker.sampler import EXTREME, is_greedy


def takes(params: SamplingParams) -> bool:
    """False if a draw depends on the tokens before it, the last of which the host may not have yet."""
    penalized = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    return params.grammar is None and not penalized


def _index(chunk: Chunk) -> int:
    """Of the token to be drawn, in the output."""
    return chunk.span.end - len(chunk.sequence.prompt)


def _uniform(chunk: Chunk) -> float:
    """In [0, 1), and exact in fp32."""
    digest = hashlib.blake2b(f"{chunk.sequence.seed} {_index(chunk)}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _biased(logits: Tensor, chunks: abc.Sequence[Chunk]) -> Tensor:
    """The logits after biases and bans. A copy, if they differ."""
    places: list[int] = []
    values: list[float] = []
    for row, chunk in enumerate(chunks):
        params, biases = chunk.sequence.params, chunk.sequence.params.logit_bias
        if _index(chunk) < params.min_tokens:
            biases = biases | dict.fromkeys(chunk.sequence.ends, -torch.inf)
        places += (row * logits.shape[1] + token for token in biases)
        values += biases.values()
    if not places:
        return logits
    at, added = on_device(places, logits.device), on_device(values, logits.device, np.float32)
    return logits.flatten().index_add(0, at, added).view(logits.shape)


def _draw(below_best: Tensor, chunks: abc.Sequence[Chunk]) -> Tensor:
    """int64 [rows, 1]: −1 where rounding landed on a token with no weight."""
    device, vocab = below_best.device, below_best.shape[1]
    settings = [chunk.sequence.params for chunk in chunks]
    numbers = [
        (min(p.temperature, EXTREME), p.min_p, p.top_p if p.top_p < 1 else 2, _uniform(chunk))
        for p, chunk in zip(settings, chunks, strict=True)
    ]
    temperature, min_p, top_p, uniform = on_device(numbers, device, np.float32).split(1, 1)

    def weigh(logits: Tensor) -> Tensor:
        weights = (logits / temperature).exp_()  # the likeliest token's is 1
        return weights.masked_fill_(weights < min_p, 0)

    weights = weigh(below_best)
    counts = [min(p.top_k or vocab, vocab) for p in settings]
    if min(counts) < vocab or any(p.top_p < 1 for p in settings):
        # Both become a floor on the logit, so tokens that tie are kept or dropped together.
        ranked = below_best.sort(descending=True).values
        kth = ranked.gather(1, on_device([[count - 1] for count in counts], device))
        mass = weigh(ranked).masked_fill_(ranked < kth, 0).cumsum_(1)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=vocab - 1)
        weights.masked_fill_(below_best < torch.maximum(kth, ranked.gather(1, last)), 0)
    cumulative = weights.cumsum(1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_(max=vocab - 1)
    return drawn.masked_fill(weights.gather(1, drawn) == 0, -1)


def sample(logits: Tensor, chunks: abc.Sequence[Chunk]) -> Tensor:
    """int32 [rows]: the token that follows each chunk, or −1 for a row whose logits are not numbers."""
    logits = _biased(logits.float(), chunks)
    best, tokens = logits.max(1, keepdim=True)
    settings = (chunk.sequence.params for chunk in chunks)
    if random := [row for row, p in enumerate(settings) if not is_greedy(p)]:
        rows = on_device(random, logits.device)
        drawn = _draw(logits.index_select(0, rows).sub_(best.index_select(0, rows)), [chunks[row] for row in random])
        tokens.index_copy_(0, rows, torch.where(drawn < 0, tokens.index_select(0, rows), drawn))
    return tokens.masked_fill_(~best.isfinite(), -1).flatten().int()
