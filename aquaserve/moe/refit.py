"""Fits an expert's W_o again, so that with its new gate it gives the outputs that it gave with the old one.

A gate of lower rank varies less, which shrinks the expert's output in the same way for every token. Errors of that
kind add up over the layers, where random ones partly cancel. Both steps here are least squares: first a gain for each
neuron, which little text can determine, and then the whole matrix, held close to that by a ridge.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.moe.factorize import Expert
from aquaserve.moe.moments import damped, second_moment

TOKENS = 8192  # about as many as are used
GAIN_RIDGE = 0.3
RIDGE_TOKENS = 20  # for each neuron: W_o as it was counts for as much as this many tokens


def refit(expert: Expert, gate_up: Tensor, x: Tensor, weights: Tensor) -> Expert:
    """Refits W_o to imitate the routed expert that has `gate_up`. `x` and `weights` are as for `factorize`."""
    step = max(len(x) // TOKENS, 1)
    x, roots = x[::step], weights[::step, None].sqrt().to(x.dtype)
    g, u = F.linear(x, gate_up.to(x.dtype)).chunk(2, 1)
    w_down, w_up, w_p, w_o = (matrix.to(x.dtype) for matrix in expert)
    wide = F.silu(F.linear(F.linear(x, w_down), w_up)) * F.linear(x, w_p) * roots
    moment, missing = second_moment(wide), second_moment(wide, F.silu(g) * u * roots - wide)

    overlap = second_moment(w_o)
    gains = _ridge(moment * overlap, (missing * overlap).sum(1), GAIN_RIDGE)
    mixing = _ridge(moment, missing - moment * gains, RIDGE_TOKENS * len(moment) / len(x))
    return expert._replace(w_o=expert.w_o * (1 + gains) + expert.w_o @ mixing.T)


def _ridge(moment: Tensor, target: Tensor, strength: float) -> Tensor:
    # The damping leaves alone a neuron that the text hardly woke. It also covers the moment's rounding errors.
    system = damped(moment, 0.1)
    system.diagonal().mul_(1 + strength)
    return torch.linalg.solve(system, target)
