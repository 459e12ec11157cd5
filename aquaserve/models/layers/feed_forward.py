"""The three kinds of feed-forward layer. Each maps (x, residual, scale) to residual + scale · f(x), or with several
workers to one term of that sum.

A routed expert is a dense layer, and a router's scores choose K of the E. An Autonomy-of-Experts layer
(arXiv 2501.13074) has no router. Its expert i is

    Eᵢ(x) = (SiLU(x W_downⁱ W_upⁱ) ⊙ x W_pⁱ) W_oⁱ

The K experts with the largest ‖x W_downⁱ‖₂ go on from that activation, and the rest of the others is never
computed. Outputs are mixed by a softmax of the norms.
"""

from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import ALL_EXPERTS, Activation, ExpertInput, Matrix, Product, Selector, TopKOutput
from aquaserve.kernels.reference.experts import scores
from aquaserve.models.layers.across_workers import summed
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

    def __call__(self, x: Tensor, residual: Tensor | None, scale: float) -> Tensor:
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
    held: range = field(default=ALL_EXPERTS, kw_only=True)  # the experts of which this worker has any weights


@dataclass(frozen=True)
class RoutedMoE(MoELayer):
    """A mixture-of-experts layer in which a router chooses each token's experts."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    choice_bias: Tensor | None = None  # as `select` takes it
    routed_scale: float = 1.0

    def __call__(self, x: Tensor, residual: Tensor | None, scale: float) -> Tensor:
        ops = self.ops
        residual = self.shared(x, residual, scale) if self.shared else residual
        choice = ops.select(ops.linear(x, self.router), self.selector, self.choice_bias)
        dispatch = ops.dispatch(choice, self.load).among(self.held)
        wide = ops.grouped_linear(x, self.gate_up, dispatch, ExpertInput.TOKEN)
        outputs = ops.grouped_linear(wide, self.down, dispatch, ExpertInput.PAIR)
        return ops.combine(outputs, choice, residual, scale * self.routed_scale, self.held)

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
        """Returns x W_down, with a run for each expert that is held. Those that weren't chosen may be undefined."""
        if self.held != ALL_EXPERTS:
            return self._choose_with_other_workers(x)
        if isinstance(self.w_down, EarlyStopping):
            return self.w_down.choose(self.ops, x, self.selector)
        low = self.ops.linear(x, self.w_down)
        return low, self.ops.select(low, self.selector)

    def _choose_with_other_workers(self, x: Tensor) -> tuple[Tensor, TopKOutput]:
        """Only the norms are exchanged. An expert that stops is under K of this worker's, and so is not chosen."""
        ops, held, among = self.ops, self.held, replace(self.selector, experts=len(self.held))
        low, *stopped = (
            self.w_down.activations(ops, x, among)
            if isinstance(self.w_down, EarlyStopping)
            else (ops.linear(x, self.w_down),)
        )

        def score(norms: Tensor, low: Tensor, *stopped: Tensor) -> None:
            own = scores(low, among)
            norms.zero_()[:, held.start : held.stop] = own.where(stopped[0] < 0, stopped[0]) if stopped else own

        ops.call(score, norms := ops.empty(len(x), self.selector.experts), low, *stopped)
        return low, ops.select(summed(ops, norms), replace(self.selector, by_norm=False))

    def __call__(self, x: Tensor, residual: Tensor | None, scale: float) -> Tensor:
        ops = self.ops
        residual = self.shared(x, residual, scale) if self.shared else residual
        low, choice = self.choose(x)
        dispatch = ops.dispatch(choice, self.load).among(self.held)
        if self.w_up:
            gate = ops.grouped_linear(low, self.w_up, dispatch, ExpertInput.EXPERT)
        else:
            gate = low.unflatten(1, (len(dispatch.starts) - 1, -1))[..., 1:]
        wide = ops.grouped_linear(x, self.w_p, dispatch, ExpertInput.TOKEN, gate)
        outputs = ops.grouped_linear(wide, self.w_o, dispatch, ExpertInput.PAIR)
        return ops.combine(outputs, choice, residual, scale, self.held)

    def products(self) -> list[Product]:
        experts = partial(Product, active=self.selector.active)
        return [
            *(self.w_down.products() if isinstance(self.w_down, EarlyStopping) else [Product(self.w_down)]),
            *([experts(self.w_up, source=ExpertInput.EXPERT)] if self.w_up else ()),
            experts(self.w_p, source=ExpertInput.TOKEN, has_gate=True),
            experts(self.w_o, source=ExpertInput.PAIR),
            *(self.shared.products() if self.shared else ()),
        ]
