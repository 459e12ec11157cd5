"""Derives the hot copy's bases and widths from each head's statistics. `kernels.layout.HotCode` says how they are used.

A uniform code gives every component the same error. With cᵢ the cost of leaving out whitened component i (see
fit.py), the cheapest basis for that scales it by cᵢ^¼ and then mixes them all with a Hadamard rotation, and an error
of ε then costs ε · (the mean of √cᵢ)² a component. A head's components are sorted by cost and cut into bands, each
band is mixed on its own, and each gets the width that its cost earns it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from aquaserve.calibration.fit import components, damped, in_fp16, random_rotation
from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import BAND, HotBasis, HotCode, LayerCode
from aquaserve.kv_cache.bundle import HeadStatistics, unplaced_hot_code

ERRORS = {2: 0.1188, 4: 0.01154, 8: 0.00009}  # of each width's uniform code, on a standard normal variable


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


def _bands(statistics: HeadStatistics, mix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each head's cost of a unit of error in each band, its map to bands of unit variance, and that map's inverse."""
    found = []
    for covariance, fisher in zip(statistics.covariance.double(), statistics.fisher.double(), strict=True):
        costs, forth, back = components(damped(covariance), fisher)
        sizes = costs.sqrt().view(-1, BAND).mean(1)
        balance = (costs.sqrt() / sizes.repeat_interleave(BAND)).sqrt()
        found.append((sizes.square(), forth * balance @ mix, mix.T @ (back / balance[:, None])))
    costs, forth, back = map(torch.stack, zip(*found, strict=True))
    return costs, forth, back


def _basis(widths: Tensor, forth: Tensor, back: Tensor) -> HotBasis:
    """Scales each band so that one step suits them all, and makes it come back unbiased, as in fit.py."""
    steps = HotBasis(widths, forth, back).steps()
    kept = 1 - torch.tensor([[ERRORS[width] for width in head] for head in widths.tolist()]).repeat_interleave(BAND, 1)
    heads = map(in_fp16, forth / steps[:, None], back * (steps / kept)[..., None])
    return HotBasis(widths, *map(torch.stack, zip(*heads, strict=True)))


def code_width(bits: float, head_size: int) -> float:
    """The bits per value that `bits` leaves for the codes, after the steps, the page means and the blocks' padding."""
    return 0.995 * bits - 16 / head_size - 8 / PAGE


def allocate_widths(costs: Tensor, mean_width: float) -> Tensor:
    """The widths for bands of these costs. Each starts at 2 bits, and is doubled where a bit saves the most."""
    savings = torch.stack([costs * (ERRORS[width] - ERRORS[2 * width]) / width for width in (2, 4)]).flatten()
    prices = torch.tensor([2, 4]).repeat_interleave(costs.numel())
    order = savings.argsort(descending=True, stable=True)
    bought = torch.zeros_like(prices)
    bought[order] = prices[order] * (prices[order].cumsum(0) <= (mean_width - 2) * costs.numel())
    return (2 + bought.view(2, *costs.shape).sum(0)).int()


def fit_hot(
    codes: Sequence[LayerCode],
    statistics: Sequence[tuple[HeadStatistics, HeadStatistics]],
    frequencies: Sequence[Sequence[float] | None],
    bits: float,
) -> tuple[HotCode, ...]:
    """Fits each layer's hot code, at a mean of `bits` per value with the steps and page means. Some have no RoPE."""
    size = statistics[0][0].covariance.shape[-1]
    mix, parts = (
        torch.block_diag(*[random_rotation(BAND, torch.Generator().manual_seed(0)).double()] * (size // BAND)),
        [],
    )
    for code, (keys, values), rope in zip(codes, statistics, frequencies, strict=True):
        cached = keys if rope is None else _after_rope(keys, code.keys.mean, torch.tensor(rope))
        parts += [_bands(cached, mix), _bands(values, mix)]
    widths = allocate_widths(torch.stack([costs for costs, _, _ in parts]), code_width(bits, size))
    bases = [_basis(own, forth, back) for own, (_, forth, back) in zip(widths, parts, strict=True)]
    return tuple(unplaced_hot_code(i, bases[2 * i], bases[2 * i + 1], code.values.mean) for i, code in enumerate(codes))
