"""The three kinds of feed-forward layer. Each maps (x, residual, scale) to residual + scale · f(x).

A routed expert is a dense layer, and a router's scores choose K of the E. An Autonomy-of-Experts layer
(arXiv 2501.13074) has no router. Its expert i is

    Eᵢ(x) = (SiLU(x W_downⁱ W_upⁱ) ⊙ x W_pⁱ) W_oⁱ

The K experts with the largest ‖x W_downⁱ‖₂ go on from that activation, and the rest of the others is never
computed. Outputs are mixed by a softmax of the norms.
"""

from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Activation, ExpertInput, Matrix, Product, Selector, TopKOutput
from aquaserve.models.layers.early_stopping import EarlyStopping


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
class SharedExpert:
    """An expert that every token uses."""

    mlp: DenseMLP
    gate: Matrix | None  # whose one output's sigmoid weighs it

    def __call__(self, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        ops = self.mlp.ops
        wide = ops.linear(x, self.mlp.gate_up)
        if self.gate:
            wide = ops.gate(wide, ops.linear(x, self.gate), Activation.SIGMOID)
        return ops.linear(wide, self.mlp.down, residual, scale)

    def products(self) -> list[Product]:
        return [Product(self.mlp.gate_up), Product(self.mlp.down, added=True)]


@dataclass(frozen=True)
class MoELayer:
    """The base of both kinds of expert layer: how experts are chosen, and how often each has been."""

    ops: Backend
    selector: Selector
    load: Tensor  # int64 [E]: how many tokens have chosen each expert
    shared: SharedExpert | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class RoutedMoE(MoELayer):
    """A mixture-of-experts layer in which a router chooses each token's experts."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    choice_bias: Tensor | None = None  # as `select` takes it
    routed_scale: float = 1.0

    def __call__(self, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        ops = self.ops
        residual = self.shared(x, residual, scale) if self.shared else residual
        choice = ops.select(ops.linear(x, self.router), self.selector, self.choice_bias)
        dispatch = ops.dispatch(choice, self.load)
        wide = ops.grouped_linear(x, self.gate_up, dispatch, ExpertInput.TOKEN)
        outputs = ops.grouped_linear(wide, self.down, dispatch, ExpertInput.PAIR)
        return ops.combine(outputs, choice, residual, scale * self.routed_scale)

    def products(self) -> list[Product]:
        experts = partial(Product, active=self.selector.active)
        first, second = experts(self.gate_up, source=ExpertInput.TOKEN), experts(self.down, source=ExpertInput.PAIR)
        return [Product(self.router), first, second, *(self.shared.products() if self.shared else ())]


@dataclass(frozen=True)
class AutonomousMoE(MoELayer):
    """An Autonomy-of-Experts layer, in which the experts with the largest activation norms are chosen."""

    w_down: Matrix | EarlyStopping  # the first is [E·d_low, d]
    w_up: Matrix | None  # None if it only drops the first column, as after a conversion at full rank
    w_p: Matrix
    w_o: Matrix

    def choose(self, x: Tensor) -> tuple[Tensor, TopKOutput]:
        """Returns x W_down, [T, E·d_low], of which the runs of experts that weren't chosen may be undefined."""
        if isinstance(self.w_down, EarlyStopping):
            return self.w_down.choose(self.ops, x, self.selector)
        low = self.ops.linear(x, self.w_down)
        return low, self.ops.select(low, self.selector)

    def __call__(self, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        ops = self.ops
        residual = self.shared(x, residual, scale) if self.shared else residual
        low, choice = self.choose(x)
        dispatch = ops.dispatch(choice, self.load)
        if self.w_up:
            gate = ops.grouped_linear(low, self.w_up, dispatch, ExpertInput.EXPERT)
        else:
            gate = low.unflatten(1, (self.selector.experts, -1))[..., 1:]
        wide = ops.grouped_linear(x, self.w_p, dispatch, ExpertInput.TOKEN, gate)
        return ops.combine(ops.grouped_linear(wide, self.w_o, dispatch, ExpertInput.PAIR), choice, residual, scale)

    def products(self) -> list[Product]:
        experts = partial(Product, active=self.selector.active)
        return [
            *(self.w_down.products() if isinstance(self.w_down, EarlyStopping) else [Product(self.w_down)]),
            *([experts(self.w_up, source=ExpertInput.EXPERT)] if self.w_up else ()),
            experts(self.w_p, source=ExpertInput.TOKEN, has_gate=True),
            experts(self.w_o, source=ExpertInput.PAIR),
            *(self.shared.products() if self.shared else ()),
        ]
