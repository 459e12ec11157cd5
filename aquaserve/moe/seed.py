"""Turns a router into the first column of every W_down, so that the experts' norms begin by choosing as it did.

A norm is never negative, and a router's logit rᵢ·x often is. So the column is rᵢ + ℓ, where the *lift* ℓ is the same
for all experts and changes neither their order nor a softmax. It must raise the K-th logit further above zero than
the lowest is left below it, or all of them above zero if the shares are a softmax over all.

The layer has no bias, so ℓ·x is a regression on x. That works because a trained model's activations share a large,
nearly constant component. The lift is kept small, since bf16 rounds a larger score more coarsely.
"""

import torch
from torch import Tensor

from aquaserve.kernels.layout import Selector
from aquaserve.moe.moments import damped, second_moment

MARGIN = 6.0  # above the least lift, in standard deviations of the regression's error
TOKENS = 16384  # at most, for the regression, which needs fp32


def seed_columns(router: Tensor, x: Tensor, selector: Selector) -> Tensor:
    """Each expert's seed column, fp32 [E, d], from the router's weights and a sample of its inputs."""
    x, router = x[:: -(-len(x) // TOKENS)].float(), router.float()
    ranked = (x @ router.T).sort(1, descending=True).values
    least = -(ranked[:, selector.active - 1 if selector.renormalize else -1] + ranked[:, -1]) / 2
    targets = torch.stack([least, torch.ones_like(least)], 1)
    root = torch.linalg.cholesky(damped(second_moment(x), 1e-3))
    fitted, one = torch.cholesky_solve(second_moment(x, targets), root).unbind(1)
    # A regression on little text fits it too well. This is each token's error had the fit left that token out.
    leverage = torch.linalg.solve_triangular(root, x.T, upper=False).square().sum(0) / len(x)
    errors = (least - x @ fitted) / (1 - leverage).clamp(min=1e-3)
    # Other text errs more. A margin within the logits' own spread costs a score no more than a bit of precision.
    margin = max(MARGIN * errors.std(), (ranked[:, 0] - ranked[:, -1]).mean() / 2)
    return router + fitted + margin * one
