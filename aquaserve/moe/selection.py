"""Which experts a layer chose, and the load-balancing loss."""

from typing import NamedTuple

import torch
from torch import Tensor


class Selection(NamedTuple):
    """Each token's scores for all the experts of one layer, and the experts that it chose."""

    scores: Tensor  # fp32 [T, E]: a router's logits, or the experts' norms
    chosen: Tensor  # int64 [T, K]


def balance_loss(selection: Selection, counted: Tensor) -> Tensor:
    """The load-balancing loss n·Σ fᵢPᵢ over the tokens that `counted` (bool [T]) marks. An even load gives K.

    fᵢ is the share of tokens that chose expert i, and Pᵢ the mean over them of a softmax of all n scores.
    """
    scores, chosen = selection
    weights = (counted / counted.sum().clamp(min=1))[:, None]
    f = (torch.zeros_like(scores).scatter(1, chosen, 1.0) * weights).sum(0)
    p = (scores.softmax(1) * weights).sum(0)
    return scores.shape[1] * (f * p).sum()
