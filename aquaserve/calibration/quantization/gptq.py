"""Rounds weights to int4 so that a layer's outputs change least: GPTQ (arXiv 2210.17323).

The error in the outputs is tr((W − Q) H (W − Q)ᵀ), where H is the second moment of the inputs. Write H = (1 + A) D
(1 + A)ᵀ, with A strictly upper triangular. Then column j is rounded from Wⱼ + Σᵢ (Wᵢ − Qᵢ) Aᵢⱼ, which makes up for the
columns before it. The inputs that matter most go first, but scales are fixed beforehand, so no order is stored.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.quantized import Grid, QuantizedWeight

BLOCK = 64  # columns between two large products
REACHES = 8.0, 7.5, 8.5, 9.0, -7.0, -7.5  # steps below 0 at which a group's largest weight may be put
LEAST_DAMPING = 0.01  # of H's mean diagonal, which is added to it
SHRINKAGE = 1.0  # of its own diagonal for each input a token, since few tokens show correlations that aren't there


def _scales(weight: Tensor, importance: Tensor, group: int) -> Tensor:
    """For each group of [B, outputs, inputs], the scale with the least error when each weight is rounded alone."""
    weight, importance = (F.pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group)) for x in (weight, importance))
    found = []
    for part in weight.split(max(1, (1 << (26 if weight.is_cuda else 17)) // weight[:, 0].numel()), 1):
        low, high = part.amin(-1), part.amax(-1)
        largest = torch.where(high > -low, high, low)
        candidates = torch.stack([torch.where(largest == 0, 1e-20, largest / -reach) for reach in REACHES])
        steps = part / candidates[..., None]
        errors = steps.round().clamp_(-8, 7).sub_(steps).square_().mul_(importance[:, None]).sum(-1) * candidates**2
        found.append(candidates.gather(0, errors.min(0, keepdim=True).indices)[0])
    return torch.cat(found, 1)


class InputStatistics:
    """What GPTQ needs of the inputs of a layer, or of each of B experts."""

    def __init__(self, moment: Tensor, tokens: Tensor) -> None:
        """`moment` is [B, inputs, inputs], summed over each one's `tokens`."""
        diagonal = moment.diagonal(0, 1, 2)
        mean = diagonal.mean(1, keepdim=True)
        unsure = SHRINKAGE * diagonal.shape[1] / tokens.clamp(min=1)[:, None].to(diagonal)
        damping = unsure * diagonal + torch.where(mean > 0, LEAST_DAMPING * mean, 1)
        self.importance = diagonal + damping
        self.order = self.importance.argsort(1, descending=True)
        # Reversed, so that Cholesky's lower factor is the upper one that is wanted.
        reverse = [order.flip(0) for order in self.order]
        damped = torch.stack(
            [(own + more.diag())[at][:, at] for own, more, at in zip(moment, damping, reverse, strict=True)]
        )
        upper = torch.linalg.cholesky(damped).flip(1, 2)
        self.feedback = (upper / upper.diagonal(0, 1, 2)[:, None]).mT.contiguous()  # Aᵀ, under its diagonal


def gptq(weight: Tensor, inputs: InputStatistics, group: int) -> QuantizedWeight:
    """Quantizes [B, outputs, inputs]."""
    order, feedback, wide = inputs.order, inputs.feedback, weight.to(inputs.order.device, torch.float32)
    scales, each = _scales(wide, inputs.importance, group), torch.arange(len(order), device=order.device)[:, None]
    errors, by_group = wide.mT[each, order], scales.mT.contiguous()  # a column holds its weights until it is rounded
    codes = torch.empty_like(errors, dtype=torch.uint8)
    for start in range(0, order.shape[1], BLOCK):
        block = slice(start, start + BLOCK)
        targets = torch.baddbmm(errors[:, block], feedback[:, block, :start], errors[:, :start])
        steps = by_group[each, order[:, block] // group]
        for i, (target, step) in enumerate(zip(targets.split(1, 1), steps.split(1, 1), strict=True), start):
            target.add_(feedback[:, i : i + 1, start:i] @ errors[:, start:i]).div_(step).round_().clamp_(-8, 7)
            errors[:, i : i + 1].addcmul_(target, step, value=-1)
        codes[each, order[:, block]] = (targets + 8).to(torch.uint8)
    return QuantizedWeight(Grid.INT4, codes.mT.contiguous().cpu(), scales.cpu(), group, weight.dtype)
