"""The expert layer's operations. All are differentiable."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.layout import (
    ALL_EXPERTS,
    Dispatch,
    ExpertInput,
    Matrix,
    NormBounds,
    Selector,
    Survivors,
    TopKOutput,
)
from aquaserve.kernels.quantized import QuantizedMatrix
from aquaserve.kernels.reference import dense


def _norms(x: Tensor, experts: int, rest_scale: float = 1.0) -> Tensor:
    runs = x.float().unflatten(1, (experts, -1))
    if rest_scale != 1:
        runs = runs * F.pad(runs.new_ones(1), (0, runs.shape[2] - 1), value=rest_scale)
    return runs.norm(dim=2)


def scores(x: Tensor, selector: Selector) -> Tensor:
    """Each expert's score for each token, fp32 [T, E]."""
    return _norms(x, selector.experts, selector.rest_scale) if selector.by_norm else x.float()


def prune(leading: Tensor, x: Tensor, bounds: NormBounds, selector: Selector) -> Survivors:
    known, length = _norms(leading, selector.experts), _norms(x, 1)
    lower = (known - bounds.error * length).fmax(known.new_zeros(()))
    upper = torch.hypot(known + bounds.error * length, bounds.rest * length)
    needed = lower.topk(selector.active).values[:, -1:]
    stops = upper * (1 + bounds.rounding) < needed * (1 - bounds.rounding)
    if not selector.renormalize:
        stops &= upper - lower <= bounds.tolerance
    experts = torch.arange(selector.experts, dtype=torch.int32, device=x.device)
    return Survivors(torch.where(stops, selector.experts, experts), torch.where(stops, known, -1.0))


def select(x: Tensor, selector: Selector, bias: Tensor | None = None, stopped: Tensor | None = None) -> TopKOutput:
    every = scores(x, selector).sigmoid() if selector.sigmoid else scores(x, selector)
    merits = every if bias is None else every + bias
    if stopped is not None:
        every, merits = torch.where(stopped < 0, every, stopped), torch.where(stopped < 0, merits, -1.0)
    chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : selector.active]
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


def gather(x: Tensor, inputs: int, dispatch: Dispatch, source: ExpertInput) -> Tensor:
    """What each pair multiplies, in the order of the dispatch: [T·K, inputs]."""
    pairs, experts = dispatch.pairs.flatten().long(), len(dispatch.starts) - 1
    rows = pairs if source == ExpertInput.PAIR else pairs // dispatch.pairs.shape[1]
    if source == ExpertInput.EXPERT:
        places = torch.arange(len(pairs), device=x.device)
        rows = rows * experts + torch.bucketize(places, dispatch.starts[1:-1], right=True)
    return x.reshape(-1, inputs).index_select(0, rows)


def grouped_linear(
    x: Tensor, matrix: Matrix, dispatch: Dispatch, source: ExpertInput, gate: Tensor | None = None
) -> Tensor:
    pairs, counts = dispatch.pairs.flatten().long(), dispatch.starts.diff().tolist()
    sent = slice(int(dispatch.starts[0]), int(dispatch.starts[-1]))
    groups = gather(x, matrix.inputs, dispatch, source)[sent].split(counts)
    biases = [None] * len(groups) if matrix.bias is None else matrix.bias.unbind()
    if isinstance(matrix, QuantizedMatrix):
        weights: Iterable[Tensor] = (matrix.unpacked(slice(e, e + 1)).dense(x.dtype)[0] for e in range(len(groups)))
    else:
        weights = matrix.data.unbind()
    described = matrix.outputs, matrix.inputs, matrix.gated, matrix.activation
    experts = (Matrix(weight, bias, *described) for weight, bias in zip(weights, biases, strict=True))
    y = torch.cat(list(map(dense.linear, groups, experts)))
    if gate is not None and gate.dim() == 3:
        y, gate = y * F.silu(gather(gate, matrix.outputs, dispatch, ExpertInput.EXPERT)[sent]), None
    y = y.new_zeros(len(pairs), matrix.outputs).index_copy(0, pairs[sent], y).view(len(x), -1)
    return y if gate is None else F.silu(gate) * y


def combine(x: Tensor, choice: TopKOutput, residual: Tensor | None, scale: float, held: range = ALL_EXPERTS) -> Tensor:
    runs = x.unflatten(1, (choice.shares.shape[1], -1))
    if held != ALL_EXPERTS:
        runs = runs.masked_fill(((choice.experts < held.start) | (choice.experts >= held.stop))[..., None], 0)
    mixed = (runs * choice.shares[..., None]).sum(1)
    return (
        (scale * mixed).to(x.dtype) if residual is None else torch.add(residual, mixed, alpha=scale).to(residual.dtype)
    )
