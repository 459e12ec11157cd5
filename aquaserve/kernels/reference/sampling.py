"""Penalties, masks and draws in torch's operations, none of which reads a result.

A draw inverts the cumulative weights at a uniform number hashed from its seed and index, so it doesn't depend on the
rest of the batch. Top-k and top-p sort here, which the other back ends avoid.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.layout import Draws
from aquaserve.kernels.transfer import on_device

MOST_COUNTED = 2**15 - 3  # a count above it stays as it is


def hashed_seeds(draws: np.ndarray) -> np.ndarray:
    """64 random bits for each draw."""
    texts = (f"{seed} {index} 0" for seed, index in draws[["seed", "index"]].tolist())
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), ">u8")


def _columns(draws: np.ndarray, device: torch.device, *fields: str) -> list[Tensor]:
    return on_device(device, *(draws[field].copy()[:, None] for field in fields))


def adjust_logits(logits: Tensor, draws: Draws, counts: Tensor, masks: Tensor) -> Tensor:
    x, device, host = logits.to(torch.float32, copy=True), logits.device, draws.host
    if len(rows := np.flatnonzero(host["counts"] >= 0)):
        fields = "counts", "repetition_penalty", "presence_penalty", "frequency_penalty"
        (at,), (slots, penalty, presence, frequency) = on_device(device, rows), _columns(host[rows], device, *fields)
        seen, own = counts.index_select(0, slots.flatten()), x[at]
        own = torch.where(seen > 0, torch.where(own > 0, own / penalty, own * penalty), own)
        x[at] = own - (presence * (seen > 1) + frequency * (seen >> 1))
    if len(rows := np.flatnonzero(host["mask"] >= 0)):
        at, places = on_device(device, rows, host["mask"][rows])
        bits = masks.index_select(0, places)[..., None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
        x[at] = x[at].masked_fill_(bits.flatten(1)[:, : x.shape[1]] == 0, -torch.inf)
    return x


def _draw(below_best: Tensor, draws: np.ndarray) -> Tensor:
    """Draws from logits less their row's largest. int64 [rows, 1]: −1 where rounding hit a token with no weight."""
    device, vocab = below_best.device, below_best.shape[1]
    temperature, min_p, top_p, top_k = _columns(draws, device, "temperature", "min_p", "top_p", "top_k")
    (uniform,) = on_device(device, (hashed_seeds(draws)[:, None] >> 40).astype(np.float32) / 2**24)  # exact in fp32

    def weigh(logits: Tensor) -> Tensor:
        weights = (logits / temperature).exp_()  # the likeliest token's is 1
        return weights.masked_fill_(weights < min_p, 0)

    weights = weigh(below_best)
    if draws["top_k"].any() or (draws["top_p"] < 1).any():
        # Both become a floor on the logit, so tokens that tie are kept or dropped together.
        ranked = below_best.sort(descending=True).values
        kth = ranked.gather(1, (top_k.long() - 1) % vocab)
        mass = weigh(ranked).masked_fill_(ranked < kth, 0).cumsum_(1)
        reach = torch.where(top_p < 1, top_p, 2) * mass[:, -1:]  # 2 keeps everything, however the sums round
        last = torch.searchsorted(mass, reach).clamp_(max=vocab - 1)
        weights.masked_fill_(below_best < torch.maximum(kth, ranked.gather(1, last)), 0)
    cumulative = weights.cumsum(1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_(max=vocab - 1)
    return drawn.masked_fill(weights.gather(1, drawn) == 0, -1)


def sample(logits: Tensor, draws: Draws, counts: Tensor) -> Tensor:
    logits, device, host = logits.float(), logits.device, draws.host
    best, tokens = logits.max(1, keepdim=True)
    if len(random := np.flatnonzero(host["temperature"])):
        (rows,) = on_device(device, random)
        drawn = _draw(logits.index_select(0, rows).sub_(best.index_select(0, rows)), host[random])
        tokens.index_copy_(0, rows, torch.where(drawn < 0, tokens.index_select(0, rows), drawn))
    tokens = tokens.masked_fill_(~best.isfinite(), -1).flatten()
    if len(counted := np.flatnonzero(host["counts"] >= 0)):
        rows, slots = on_device(device, counted, host["counts"][counted].astype(np.int64))
        before = counts[slots, tokens[rows]]
        counts[slots, tokens[rows]] = torch.where((tokens[rows] >= 0) & (before <= MOST_COUNTED), before + 2, before)
    return tokens.int()
