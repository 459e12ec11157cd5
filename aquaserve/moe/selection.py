"""Records which experts a layer chooses, and computes the load-balancing loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.kernels.layout import Selector, TopKOutput
from aquaserve.kernels.reference import experts
from aquaserve.kernels.reference.backend import ReferenceBackend


class Selection(NamedTuple):
    """Each token's scores for all the experts of one layer, and the experts that it chose."""

    scores: Tensor  # fp32 [T, E]: a router's logits, or the experts' norms
    chosen: Tensor  # int64 [T, K]


class RecordingBackend(ReferenceBackend):
    """The reference back end, which also records the latest selection of experts."""

    latest: Selection | None = None

    def select(self, x: Tensor, selector: Selector, bias: Tensor | None = None) -> TopKOutput:
        scores = experts.scores(x, selector)
        choice = experts.select(scores, Selector(selector.experts, selector.active, False, selector.renormalize))
        self.latest = Selection(scores, choice.experts.long())
        return choice


def balance_loss(selection: Selection, counted: Tensor) -> Tensor:
    """The load-balancing loss n·Σ fᵢPᵢ over the tokens that `counted` (bool [T]) marks. An even load gives K.

    fᵢ is the share of tokens that chose expert i, and Pᵢ the mean over them of a softmax of all n scores.
    """
    scores, chosen = selection
    weights = (counted / counted.sum().clamp(min=1))[:, None]
    f = (torch.zeros_like(scores).scatter(1, chosen, 1.0) * weights).sum(0)
    p = (scores.softmax(1) * weights).sum(0)
    return scores.shape[1] * (f * p).sum()
