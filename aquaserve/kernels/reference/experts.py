"""The expert layer's operations. All are differentiable."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.layout import Dispatch, ExpertInput, Matrix, Selector, TopKOutput
from aquaserve.kernels.quantized import QuantizedMatrix
from aquaserve.kernels.reference import dense


def scores(x: Tensor, selector: Selector) -> Tensor:
    """Each expert's score for each token, fp32 [T, E]."""
    return x.float().unflatten(1, (selector.experts, -1)).norm(dim=2) if selector.by_norm else x.float()


def select(x: Tensor, selector: Selector, bias: Tensor | None = None) -> TopKOutput:
    every = scores(x, selector).sigmoid() if selector.sigmoid else scores(x, selector)
    chosen = (every if bias is None else every + bias).argsort(dim=1, descending=True, stable=True)[
        :, : selector.active
    ]
    if selector.sigmoid:
        shares = every.gather(1, chosen)
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20) if selector.renormalize else shares
    else:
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
    biases = [None] * len(groups) if matrix.bias is None else matrix.bias.unbind()
    if isinstance(matrix, QuantizedMatrix):
        weights: Iterable[Tensor] = (matrix.unpacked(slice(e, e + 1)).dense(x.dtype)[0] for e in range(len(groups)))
    else:
        weights = matrix.data.unbind()
    described = matrix.outputs, matrix.inputs, matrix.gated, matrix.activation
    experts = (Matrix(weight, bias, *described) for weight, bias in zip(weights, biases, strict=True))
    y = torch.cat(list(map(dense.linear, groups, experts)))
    y = y.index_select(0, pairs.argsort()).view(len(x), -1)
    return y if gate is None else F.silu(gate) * y


def combine(x: Tensor, choice: TopKOutput, residual: Tensor, scale: float) -> Tensor:
    mixed = (x.unflatten(1, (choice.shares.shape[1], -1)) * choice.shares[..., None]).sum(1)
    return torch.add(residual, mixed, alpha=scale).to(residual.dtype)
