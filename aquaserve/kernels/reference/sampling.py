"""Draws tokens with torch's operations and leaves them on the device.

A draw inverts the cumulative weights at a uniform number taken from its seed, so it doesn't depend on the rest of the
batch. Nothing here reads a result, so that the next step can be queued before the host has seen these tokens. That is
why top-p sorts, where the C++ sampler draws again.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.layout import Draw
from aquaserve.kernels.transfer import on_device


def _draw(below_best: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Draws from logits less their row's largest. int64 [rows, 1]: −1 where rounding hit a token with no weight."""
    device, vocab = below_best.device, below_best.shape[1]
    # A top-p of 2 keeps everything however the sums round. A uniform number of 24 bits is exact in fp32.
    numbers = [(d.temperature, d.min_p, d.top_p if d.top_p < 1 else 2, (d.seed >> 40) / 2**24) for d in draws]
    temperature, min_p, top_p, uniform = on_device(numbers, device, np.float32).split(1, 1)

    def weigh(logits: Tensor) -> Tensor:
        weights = (logits / temperature).exp_()  # the likeliest token's is 1
        return weights.masked_fill_(weights < min_p, 0)

    weights = weigh(below_best)
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        # Both become a floor on the logit, so tokens that tie are kept or dropped together.
        ranked = below_best.sort(descending=True).values
        kth = ranked.gather(1, on_device([[(draw.top_k or vocab) - 1] for draw in draws], device))
        mass = weigh(ranked).masked_fill_(ranked < kth, 0).cumsum_(1)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=vocab - 1)
        weights.masked_fill_(below_best < torch.maximum(kth, ranked.gather(1, last)), 0)
    cumulative = weights.cumsum(1)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_(max=vocab - 1)
    return drawn.masked_fill(weights.gather(1, drawn) == 0, -1)


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    logits = logits.float()
    best, tokens = logits.max(1, keepdim=True)
    if random := [row for row, draw in enumerate(draws) if draw.temperature]:
        rows = on_device(random, logits.device)
        drawn = _draw(logits.index_select(0, rows).sub_(best.index_select(0, rows)), [draws[row] for row in random])
        tokens.index_copy_(0, rows, torch.where(drawn < 0, tokens.index_select(0, rows), drawn))
    return tokens.masked_fill_(~best.isfinite(), -1).flatten().int()
