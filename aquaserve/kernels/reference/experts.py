"""The expert layer's operations. All are differentiable."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.layout import Dispatch, ExpertInput, Matrix, Selector, TopKOutput
from aquaserve.kernels.reference import dense


def scores(x: Tensor, selector: Selector) -> Tensor:
    """Each expert's score for each token, fp32 [T, E]."""
    return x.float().unflatten(1, (selector.experts, -1)).norm(dim=2) if selector.by_norm else x.float()


def select(x: Tensor, selector: Selector) -> TopKOutput:
    every = scores(x, selector)
    chosen = every.argsort(dim=1, descending=True, stable=True)[:, : selector.active]
    shares = every.gather(1, chosen).softmax(1) if selector.renormalize else every.softmax(1).gather(1, chosen)
    return TopKOutput(chosen.int(), shares)


def dispatch(choice: TopKOutput, load: Tensor) -> Dispatch:
    counts = torch.bincount(choice.experts.flatten(), minlength=len(load))
    load += counts
    pairs = choice.experts.flatten().argsort(stable=True).view_as(choice.experts)
    return Dispatch(pairs.int(), F.pad(counts.cumsum(0), (1, 0)).int())


def grouped_linear(
    x: Tensor, matrix: Matrix, dispatch: Dispatch, source: ExpertInput, gate: Tensor | None = None
) -> Tensor:
    pairs, counts = dispatch.pairs.flatten().long(), dispatch.starts.diff()
    rows = pairs if source == ExpertInput.PAIR else pairs // dispatch.pairs.shape[1]
    if source == ExpertInput.EXPERT:
        rows = rows * len(counts) + torch.repeat_interleave(counts)
    groups = x.reshape(-1, matrix.inputs).index_select(0, rows).split(counts.tolist())
    y = torch.cat([dense.linear(g, replace(matrix, data=w)) for g, w in zip(groups, matrix.data.unbind(), strict=True)])
    y = y.index_select(0, pairs.argsort()).view(len(x), -1)
    return y if gate is None else F.silu(gate) * y


def combine(x: Tensor, choice: TopKOutput, residual: Tensor, scale: float) -> Tensor:
    mixed = (x.unflatten(1, (choice.shares.shape[1], -1)) * choice.shares[..., None]).sum(1)
    return torch.add(residual, mixed, alpha=scale).to(residual.dtype)
