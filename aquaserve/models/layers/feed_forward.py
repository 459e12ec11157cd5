"""The three kinds of feed-forward layer. Each maps (x, residual, scale) to residual + scale · f(x).

A routed expert is a dense layer, and a router's scores choose K of the E. An Autonomy-of-Experts layer
(arXiv 2501.13074) has no router. Its expert i is

    Eᵢ(x) = (SiLU(x W_downⁱ W_upⁱ) ⊙ x W_pⁱ) W_oⁱ

All the W_down form one matrix. The K experts with the largest ‖x W_downⁱ‖₂ go on from that activation, and the rest
of the others is never computed. Outputs are mixed by a softmax of the norms.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Activation, ExpertInput, Matrix, Product, Selector


@dataclass(frozen=True)
class DenseMLP:
    """A gated feed-forward layer with no experts."""

    ops: Backend
    gate_up: Matrix
    down: Matrix

    def __call__(self, x: Tensor, residual: Tensor | None, scale: float) -> Tensor:
        return self.ops.linear(self.ops.linear(x, self.gate_up), self.down, residual, scale)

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
    choice_bias: Tensor | None = None  # as `select` takes it
    routed_scale: float = 1.0
    shared: DenseMLP | None = None  # an expert that every token uses
    shared_gate: Matrix | None = None  # whose one output's sigmoid weighs that

    def __call__(self, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        ops = self.ops
        if self.shared:
            wide = ops.linear(x, self.shared.gate_up)
            if self.shared_gate:
                wide = ops.gate(wide, ops.linear(x, self.shared_gate), Activation.SIGMOID)
            residual = ops.linear(wide, self.shared.down, residual, scale)
        choice = ops.select(ops.linear(x, self.router), self.selector, self.choice_bias)
        dispatch = ops.dispatch(choice, self.load)
        wide = ops.grouped_linear(x, self.gate_up, dispatch, ExpertInput.TOKEN)
        outputs = ops.grouped_linear(wide, self.down, dispatch, ExpertInput.PAIR)
        return ops.combine(outputs, choice, residual, scale * self.routed_scale)

    def products(self) -> list[Product]:
        experts = partial(Product, active=self.selector.active)
        first, second = experts(self.gate_up, source=ExpertInput.TOKEN), experts(self.down, source=ExpertInput.PAIR)
        shared = [Product(self.shared.gate_up), Product(self.shared.down, added=True)] if self.shared else []
        return [Product(self.router), first, second, *shared]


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
