"""The three kinds of feed-forward layer. Each maps (x, residual, scale) to residual + scale · f(x).

A routed expert is a dense layer, and a router's scores choose K of the E. An Autonomy-of-Experts layer
(arXiv 2501.13074) has no router. Its expert i is

    Eᵢ(x) = (SiLU(x W_downⁱ W_upⁱ) ⊙ x W_pⁱ) W_oⁱ

All the W_down form one matrix. The K experts with the largest ‖x W_downⁱ‖₂ go on from that activation, and the rest
of the others is never computed. Outputs are mixed by a softmax of the norms.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import ExpertInput, Matrix, Product, Selector
from aquaserve.models.layers.weights import Weights


@dataclass(frozen=True)
class DenseMLP:
    """A SwiGLU feed-forward layer with no experts."""

    ops: Backend
    gate_up: Matrix
    down: Matrix

    def __call__(self, x: Tensor, residual: Tensor | None, scale: float) -> Tensor:
        return self.ops.linear(self.ops.linear(x, self.gate_up), self.down, residual, scale)

    def normed(self, residual: Tensor, gain: Tensor, eps: float, scale: float) -> Tensor:
        """Runs the layer on the RMS norm of `residual`, fused so that the norm need not be written out."""
        return self.ops.linear(self.ops.normed_linear(residual, gain, eps, self.gate_up), self.down, residual, scale)

    def products(self) -> list[Product]:
        return [Product(self.gate_up, normed=True), Product(self.down, added=True)]


@dataclass(frozen=True)
class MoELayer:
    """The base of both kinds of expert layer: how experts are chosen, and how often each has been."""

    ops: Backend
    selector: Selector
    load: Tensor  # int64 [E]: how many tokens have chosen each expert


@dataclass(frozen=True)
class RoutedMoE(MoELayer):
    """A mixture-of-experts layer in which a router chooses each token's experts."""

    router: Matrix
    gate_up: Matrix
    down: Matrix

    def __call__(self, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        ops = self.ops
        choice = ops.select(ops.linear(x, self.router), self.selector)
        dispatch = ops.dispatch(choice, self.load)
        wide = ops.grouped_linear(x, self.gate_up, dispatch, ExpertInput.TOKEN)
        return ops.combine(ops.grouped_linear(wide, self.down, dispatch, ExpertInput.PAIR), choice, residual, scale)

    def products(self) -> list[Product]:
        experts = partial(Product, active=self.selector.active)
        first, second = experts(self.gate_up, source=ExpertInput.TOKEN), experts(self.down, source=ExpertInput.PAIR)
        return [Product(self.router), first, second]


@dataclass(frozen=True)
class AutonomousMoE(MoELayer):
    """An Autonomy-of-Experts layer, in which the experts with the largest activation norms are chosen."""

    w_down: Matrix  # [E·d_low, d]
    w_up: Matrix
    w_p: Matrix
    w_o: Matrix

    def __call__(self, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        ops = self.ops
        low = ops.linear(x, self.w_down)
        choice = ops.select(low, self.selector)
        dispatch = ops.dispatch(choice, self.load)
        gate = ops.grouped_linear(low, self.w_up, dispatch, ExpertInput.EXPERT)
        wide = ops.grouped_linear(x, self.w_p, dispatch, ExpertInput.TOKEN, gate)
        return ops.combine(ops.grouped_linear(wide, self.w_o, dispatch, ExpertInput.PAIR), choice, residual, scale)

    def products(self) -> list[Product]:
        experts = partial(Product, active=self.selector.active)
        return [
            Product(self.w_down),
            experts(self.w_up, source=ExpertInput.EXPERT),
            experts(self.w_p, source=ExpertInput.TOKEN, has_gate=True),
            experts(self.w_o, source=ExpertInput.PAIR),
        ]


class RoutedWeights(NamedTuple):
    """A routed layer's tensors, stacked over its experts, before a back end packs them."""

    router: Tensor  # [E, d]
    gate_up: Tensor  # [E, 2·d_ffn, d]
    down: Tensor  # [E, d, d_ffn]


def take_routed(weights: Weights, layer: str, experts: int, d: int) -> RoutedWeights:
    """Loads a routed layer's tensors, under any of the names that checkpoints give them."""
    block = f"{layer}.mlp" if f"{layer}.mlp.gate.weight" in weights else f"{layer}.block_sparse_moe"
    routers = [f"{block}.{name}.weight" for name in ("gate", "router", "router.layer")]
    router = weights.take(next((name for name in routers if name in weights), routers[0]), (experts, d))
    for first, second in (
        ("input_linear.weight", "output_linear.weight"),
        ("experts.gate_up_proj", "experts.down_proj"),
    ):
        if f"{block}.{first}" in weights:
            down = weights.take(f"{block}.{second}", (experts, d, None))
            return RoutedWeights(router, weights.take(f"{block}.{first}", (experts, 2 * down.shape[2], d)), down)

    def stack(names: list[str], shape: tuple[int, int]) -> Tensor:
        parts = [weights.take(f"{block}.experts.{e}.{name}.weight", shape) for e in range(experts) for name in names]
        return torch.cat(parts).view(experts, -1, shape[1])

    *gate_up, out = ("w1", "w3", "w2") if block.endswith("moe") else ("gate_proj", "up_proj", "down_proj")
    ffn = weights.take(f"{block}.experts.0.{out}.weight", (d, None)).shape[1]
    return RoutedWeights(router, stack(gate_up, (ffn, d)), stack([out], (d, ffn)))


def load_feed_forward(
    weights: Weights, layer: str, d: int, selector: Selector | None
) -> DenseMLP | RoutedMoE | AutonomousMoE:
    ops, mlp = weights.backend, f"{layer}.mlp"
    for fused, down in (("mlp.gate_up_proj", "mlp.down_proj"), ("shared_mlp.input_linear", "shared_mlp.output_linear")):
        if selector is None and f"{layer}.{fused}.weight" in weights:
            ffn = weights.take(f"{layer}.{down}.weight", (d, None)).shape[1]
            gate_up = weights.matrix({f"{layer}.{fused}": 2 * ffn}, d, gated=True)
            return DenseMLP(ops, gate_up, weights.matrix({f"{layer}.{down}": d}, ffn))
    if selector is None or f"{mlp}.gate_proj.weight" in weights:
        ffn = len(weights.take(f"{mlp}.gate_proj.weight", (None, d)))
        gate_up = weights.matrix({f"{mlp}.gate_proj": ffn, f"{mlp}.up_proj": ffn}, d, gated=True)
        return DenseMLP(ops, gate_up, weights.matrix({f"{mlp}.down_proj": d}, ffn))

    experts = selector.experts
    load = torch.zeros(experts, dtype=torch.int64, device=ops.device)
    if not selector.by_norm:
        found = take_routed(weights, layer, experts, d)
        matrices = weights.pack(found.router), weights.pack(found.gate_up, gated=True), weights.pack(found.down)
        return RoutedMoE(ops, selector, load, *matrices)

    w_down = weights.take(f"{mlp}.w_down", (experts, None, d))
    w_up = weights.take(f"{mlp}.w_up", (experts, None, w_down.shape[1]))
    w_p = weights.take(f"{mlp}.w_p", (experts, w_up.shape[1], d))
    w_o = weights.take(f"{mlp}.w_o", (experts, d, w_up.shape[1]))
    return AutonomousMoE(ops, selector, load, *map(weights.pack, (w_down.flatten(0, 1), w_up, w_p, w_o)))
