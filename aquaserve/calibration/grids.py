"""Quantization grids of least squared error for a standard normal variable, in one dimension or two."""

import math
from functools import cache

import torch
from torch import Tensor

from aquaserve.kernels.layout import MAX_WIDTH
from aquaserve.kernels.reference.quantize import nearest


@cache
def lloyd_max(width: int) -> tuple[Tensor, float]:
    """The Lloyd-Max quantizer of `width` bits: its 2^width ascending points, and their mean squared error."""
    count = 2**width
    points = math.sqrt(3) * torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    end = torch.tensor([math.inf], dtype=torch.float64)
    for _ in range(300):
        edges = torch.cat([-end, (points[1:] + points[:-1]) / 2, end])
        mass = torch.special.ndtr(edges).diff()
        points = -(-edges.square() / 2).exp().diff() / math.sqrt(2 * math.pi) / mass
    return points.float(), 1 - float(mass @ points.square())


def _sunflower(count: int, deviation: float) -> Tensor:
    """A sunflower spiral of `count` points, [count, 2], with the density of a normal distribution."""
    index = torch.arange(count, dtype=torch.float64)
    radius, angle = deviation * (-2 * (1 - (index + 0.5) / count).log()).sqrt(), index * math.pi * (3 - math.sqrt(5))
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1).float()


@cache
def higgs(width: int) -> Tensor:
    """The HIGGS grid, [2^width, 2], by k-means. The best points have twice the data's variance, so they start there."""
    samples, points = _sunflower(256 * 2**width, 1), _sunflower(2**width, math.sqrt(2))
    for _ in range(60):
        cell = nearest(samples, points)
        counts = torch.bincount(cell, minlength=len(points))[:, None]
        points = torch.where(counts > 0, torch.zeros_like(points).index_add_(0, cell, samples) / counts, points)
    return points


def grid_table(dimensions: int, widths: set[int]) -> Tensor:
    """A Code's `grids`, with only these widths filled in."""
    table = torch.zeros(2 ** (MAX_WIDTH + 1), dimensions)
    for width in widths:
        table[2**width : 2 ** (width + 1)] = lloyd_max(width)[0][:, None] if dimensions == 1 else higgs(width)
    return table.half()
