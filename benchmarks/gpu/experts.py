"""Times the expert layer and its kernels, beside a PyTorch layer that has no loop over experts either."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.layout import ExpertInput, NormBounds, Selector
from aquaserve.kernels.reference.experts import prune
from aquaserve.models.layers.feed_forward import AutonomousMoE, RoutedMoE
from gpu.jobs import Jobs
from gpu.scale import ExpertLayer, Scale
from gpu.table import Row
from gpu.timer import race


def _select(x: Tensor, selector: Selector) -> tuple[Tensor, Tensor]:
    """Experts and shares. It sorts, since topk breaks ties in any order and bf16 scores often tie."""
    if selector.by_norm:
        x = torch.linalg.vector_norm(x.unflatten(1, (selector.experts, -1)), dim=2, dtype=torch.float32)
    scores, experts = x.sort(dim=1, descending=True, stable=True)
    return experts[:, : selector.active], scores[:, : selector.active].softmax(1, dtype=torch.float32)


def _dispatch(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs in order of expert, their experts, and where each expert's end."""
    owners, pairs = experts.flatten().sort(stable=True)
    return pairs, owners, torch.searchsorted(owners, torch.arange(count, device=owners.device), right=True).int()


def _grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(x, weights.mT, offs=ends)


def _combine(x: Tensor, shares: Tensor, residual: Tensor) -> Tensor:
    return torch.baddbmm(residual[:, None], shares.to(x.dtype)[:, None], x.view(*shares.shape, -1))[:, 0]


def _torch_layer(layer: RoutedMoE | AutonomousMoE, x: Tensor) -> Tensor:
    """It shares the back end's weights, whose rows are padded just as grouped_mm needs."""
    selector = layer.selector
    scores = F.linear(x, layer.products()[0].matrix.data)
    experts, shares = _select(scores, selector)
    pairs, owners, ends = _dispatch(experts, selector.experts)
    tokens = pairs // selector.active
    if isinstance(layer, RoutedMoE):
        gates, others = _grouped(x[tokens], layer.gate_up.data, ends).chunk(2, 1)
        last = layer.down
    else:
        low = scores.unflatten(1, (selector.experts, -1))[tokens, owners]
        gates = _grouped(F.pad(low, (0, layer.w_up.data.shape[2] - low.shape[1])), layer.w_up.data, ends)
        others, last = _grouped(x[tokens], layer.w_p.data, ends), layer.w_o
    y = _grouped(F.silu(gates) * others, last.data, ends)
    return _combine(torch.empty_like(y).index_copy_(0, pairs, y), shares, x)


def _build(scale: Scale, shape: ExpertLayer) -> RoutedMoE | AutonomousMoE:
    ops, (_, selector, hidden, wide, low) = scale.backend(), shape
    count = selector.experts
    load = torch.zeros(count, dtype=torch.int64, device=scale.device)

    def weights(*sizes: int) -> Tensor:
        return scale.random(*sizes, std=sizes[-1] ** -0.5)

    first, last = ops.pack(weights(count * low, hidden)), ops.pack(weights(count, hidden, wide))
    if selector.by_norm:
        up, other = (ops.pack(weights(count, wide, inputs)) for inputs in (low, hidden))
        return AutonomousMoE(ops, selector, load, first, up, other, last)
    return RoutedMoE(ops, selector, load, first, ops.pack(weights(count, 2 * wide, hidden), gated=True), last)


def _time_step(scale: Scale, shape: ExpertLayer, layer: RoutedMoE | AutonomousMoE, tokens: int) -> Iterator[Row]:
    ops, selector, name = layer.ops, shape.selector, f"{shape.name}, T={tokens}"
    scores, x = scale.random(tokens, selector.experts * shape.low), scale.random(tokens, shape.hidden)
    yield race(f"select, {name}", lambda: ops.select(scores, selector).shares, lambda: _select(scores, selector)[1])

    if selector.by_norm:
        leading, (rest, error) = scale.random(tokens, selector.experts), x.new_full((2, selector.experts), 1e-3).float()
        given = leading, x, NormBounds(rest, error, 0.01, 0.001), selector
        yield race(f"prune, {name}", lambda: ops.prune(*given).stopped, lambda: prune(*given).stopped)

    choice = ops.select(scores, selector)
    yield race(
        f"dispatch, {name}",
        lambda: ops.dispatch(choice, layer.load).pairs,
        lambda: _dispatch(choice.experts, selector.experts)[0],
    )

    dispatch, matrix = ops.dispatch(choice, layer.load), layer.down if isinstance(layer, RoutedMoE) else layer.w_o
    wide, pairs = scale.random(tokens * selector.active, shape.wide), dispatch.pairs.flatten().long()
    ordered, ends = wide[pairs], dispatch.starts[1:].clone()
    project = partial(ops.grouped_linear, wide.view(tokens, -1), matrix, dispatch, ExpertInput.PAIR)

    def product() -> None:
        project()

    yield race(
        f"grouped_linear, {name}",
        product,
        lambda: _grouped(ordered, matrix.data, ends),
        nbytes=int(dispatch.starts.diff().count_nonzero()) * matrix.data[0].nbytes,
        flops=2 * wide.numel() * shape.hidden,
        note="beside grouped_mm on rows already in order",
    )

    y = project()
    yield race(
        f"combine, {name}",
        lambda: ops.combine(y, choice, x, 1.0),
        lambda: _combine(y, choice.shares, x),
        nbytes=y.nbytes + 2 * x.nbytes,
    )
    yield race(f"expert layer, {name}", lambda: layer(x, x, 1.0), lambda: _torch_layer(layer, x))


def _time(scale: Scale, shape: ExpertLayer) -> Iterator[Row]:
    torch.manual_seed(0)
    layer = _build(scale, shape)
    for tokens in scale.tokens:
        yield from _time_step(scale, shape, layer, tokens)


def jobs(scale: Scale) -> Jobs:
    return [(f"timing the experts of {shape.name}", partial(_time, scale, shape)) for shape in scale.expert_layers]
