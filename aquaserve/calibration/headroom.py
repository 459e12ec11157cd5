"""Leaves room in a component's grid for the rare tokens that lie far out along it.

The grids suit a normal variable, and end within 5 standard deviations. A model's dearest components are not normal:
SmolLM2-360M turns about one token in a thousand into an attention sink, whose key lies up to 13 out. Clipped, it loses
its share of the attention, and a longer context has more such tokens. So a component may be scaled down before it is
coded, and up again after. That is folded into `analyse` and `synthesize`, and costs nothing when serving.
"""

import torch
from torch import Tensor

from aquaserve.calibration.grids import lloyd_max

LEAST_WIDTH = 4  # a narrower grid has no points to spare for outliers
GAINS = tuple(2 ** (-step / 3) for step in range(10))
ROUNDS = 2  # each component is tried with the others fixed, and they share a token's scale
SAMPLE = 1024  # the search reads this many of the most extreme tokens, and about as many of the rest


def headroom(z: Tensor, widths: Tensor) -> Tensor:
    """For each of the whitened components `z`, [tokens, N], the gain with which its width's grid errs least."""
    gains, wide = torch.ones_like(z[0]), widths >= LEAST_WIDTH
    if not wide.any():
        return gains
    order = z[:, wide].abs().amax(1).argsort(descending=True, stable=True)
    step = max(len(z) // SAMPLE, 1)
    z = z[torch.cat([order[:SAMPLE], order[SAMPLE::step]])]
    counts = torch.where(torch.arange(len(z), device=z.device) < SAMPLE, 1.0, step)
    for _ in range(ROUNDS):
        for width in widths[wide].unique().tolist():
            chosen, grid = widths == width, lloyd_max(width)[0].to(z.device)
            squares = (z * gains).square()
            own, others = z[:, chosen], (squares.sum(1, keepdim=True) - squares[:, chosen]).clamp(min=0)
            errors = []
            for gain in GAINS:
                scale = ((others + (gain * own).square()) / z.shape[1]).sqrt().clamp(min=1e-30) / gain
                coded = grid[torch.bucketize(own / scale, (grid[1:] + grid[:-1]) / 2)] * scale
                errors.append(counts @ (coded - own).square())
            gains[chosen] = z.new_tensor(GAINS)[torch.stack(errors).argmin(0)]
    return gains
