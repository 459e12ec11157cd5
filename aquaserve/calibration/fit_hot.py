"""Derives the hot copy's bases and widths from each head's statistics. `kernels.layout.HotCode` says how they are used.

A uniform code gives every component the same error. With cᵢ the cost of leaving out whitened component i (see
fit.py), the cheapest basis for that scales it by cᵢ^¼ and then mixes them all with a Hadamard rotation, and an error
of ε a component then costs ε · (Σ √cᵢ)² / D. Each layer's keys and values get the width that this cost earns them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from aquaserve.calibration.fit import components, damped, in_fp16, random_rotation
from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import HotBasis, HotCode, LayerCode
from aquaserve.kv_cache.bundle import HeadStatistics, unplaced_hot_code

ERRORS = {4: 0.01154, 8: 0.00009}  # of each width's uniform code, on a standard normal variable


def _after_rope(keys: HeadStatistics, mean: Tensor, frequencies: Tensor) -> HeadStatistics:
    """The keys' statistics after RoPE, averaged over positions, which leaves only each RoPE pair's magnitude.

    The mean rotates too, and subtracting a page's own mean removes only part of it.
    """

    def by_pair(x: Tensor) -> Tensor:
        return x.unflatten(1, (2, -1)).mean(1).repeat(1, 2)

    angles = frequencies[:, None] * torch.arange(PAGE)
    turning = (1 - angles.cos().mean(1).square() - angles.sin().mean(1).square()).clamp(min=0).repeat(2)
    variance, fisher = (by_pair(m.diagonal(dim1=1, dim2=2)) for m in (keys.covariance, keys.fisher))
    return HeadStatistics(
        torch.diag_embed(variance + by_pair(mean.view_as(variance).square()) * turning), torch.diag_embed(fisher)
    )


def _basis(statistics: HeadStatistics, mix: Tensor) -> tuple[float, Tensor, Tensor]:
    """Fits each head's basis. Returns the cost of a unit of error, `analyse` and `synthesize`."""
    total, pairs = 0.0, []
    for covariance, fisher in zip(statistics.covariance.double(), statistics.fisher.double(), strict=True):
        costs, forth, back = components(damped(covariance), fisher)
        balance = (costs / costs[0]) ** 0.25
        pairs.append(in_fp16(forth * balance @ mix, mix.T @ (back / balance[:, None])))
        total += float(costs.sqrt().sum().square())
    return total, torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs])


def code_width(bits: float, head_size: int) -> float:
    """The bits per value that `bits` leaves for the codes, after the quantization steps and page means."""
    return bits - 16 / head_size - 8 / PAGE


def allocate_widths(costs: Sequence[float], mean_width: float) -> list[int]:
    """Gives each part 4 bits per value, and the costliest 8 while the budget lasts.

    None gets 2. A part that looks cheap on calibration text can matter on other text, and 2 bits have ten times the
    error of 4: trading them for more parts at 8 raised the held-out KL of both SmolLM2-135M and Granite.
    """
    wide = sorted(range(len(costs)), key=lambda part: -costs[part])[: max(0, int((mean_width - 4) * len(costs) / 4))]
    return [8 if part in wide else 4 for part in range(len(costs))]


def fit_hot(
    codes: Sequence[LayerCode],
    statistics: Sequence[tuple[HeadStatistics, HeadStatistics]],
    frequencies: Sequence[float],
    bits: float,
) -> tuple[HotCode, ...]:
    """Fits each layer's hot code, at a mean of `bits` per value, which includes the steps and page means."""
    size = 2 * len(frequencies)
    mix, parts = random_rotation(size, torch.Generator().manual_seed(0)).double(), []
    for code, (keys, values) in zip(codes, statistics, strict=True):
        parts += [_basis(_after_rope(keys, code.keys.mean, torch.tensor(frequencies)), mix), _basis(values, mix)]
    widths = allocate_widths([part[0] for part in parts], code_width(bits, size))
    bases = [
        HotBasis(width, analyse, (synthesize.float() / (1 - ERRORS[width])).half())  # unbiased, as in fit.py
        for width, (_, analyse, synthesize) in zip(widths, parts, strict=True)
    ]
    return tuple(unplaced_hot_code(i, bases[2 * i], bases[2 * i + 1], code.values.mean) for i, code in enumerate(codes))
