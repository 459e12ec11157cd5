"""Loads a feed-forward layer, under any of the names and layouts that checkpoints give its tensors."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.kernels.layout import ALL_EXPERTS, Matrix, Selector
from aquaserve.kernels.quantized import SMALLEST_GROUP, QuantizedWeight, Weight
from aquaserve.models.layers.across_workers import once
from aquaserve.models.layers.early_stopping import stop_early
from aquaserve.models.layers.feed_forward import AutonomousMoE, DenseMLP, RoutedMoE, SharedExpert
from aquaserve.models.layers.weights import Stored, Weights, fused, joined
from aquaserve.models.quantization.part import Part, positions
from aquaserve.system.errors import UserError

_FUSED = ("gate_up_proj", "down_proj"), ("input_linear", "output_linear")


class RoutedWeights(NamedTuple):
    """A routed layer's tensors, stacked over its experts, before a back end packs them."""

    router: Tensor  # [E, d]
    gate_up: Weight  # [E, 2·d_ffn, d]
    down: Weight  # [E, d, d_ffn]


def _down_and_units(
    weights: Weights, down: Stored, experts: range | None = None
) -> tuple[Weight, tuple[int, range | Tensor]]:
    """This worker's columns of a layer's last weight, and the outputs of the gate that they multiply.

    If it has whole `experts`, that is all of them.
    """
    width = down.weight.shape[-1]
    if experts or weights.share.workers == 1:
        return weights.load(down, Part(experts=experts if len(down.weight.shape) > 2 else None)), (width, range(width))
    unit = SMALLEST_GROUP if weights.spec.quantization else 1
    if -(-width // unit) < weights.share.workers:
        raise UserError(
            f"{down.name} has only {width} inputs, too few to split between {weights.share.workers} workers."
        )
    own = weights.share.run(width, unit)
    weight = weights.load(down, Part(columns=own))
    if isinstance(weight, QuantizedWeight) and weight.order is not None:  # the gate then computes them in that order
        return replace(weight, order=None, spare_inputs=0), (width, weight.order.long())
    return weight, (width, own)


def take_routed(weights: Weights, layer: str, experts: int, d: int, held: range | None = None) -> RoutedWeights:
    """Loads a routed layer's tensors, under any of the names that checkpoints give them.

    A worker gets the experts that it has `held` whole, or else a share of the width of each.
    """
    block = f"{layer}.mlp" if f"{layer}.mlp.gate.weight" in weights else f"{layer}.block_sparse_moe"
    routers = [f"{block}.{name}.weight" for name in ("gate", "router", "router.layer")]
    router = weights.take(next((name for name in routers if name in weights), routers[0]), (experts, d))
    for first, second in (
        ("input_linear.weight", "output_linear.weight"),
        ("experts.gate_up_proj", "experts.down_proj"),
    ):
        if f"{block}.{first}" in weights:
            down, units = _down_and_units(weights, weights.open(f"{block}.{second}", (experts, d, None)), held)
            count, own = fused(units, units)
            part = Part(experts=held) if held else Part(weights.own(own))
            return RoutedWeights(router, weights.weight(f"{block}.{first}", (experts, count, d), part), down)

    *gate_up, out = ("w1", "w3", "w2") if block.endswith("moe") else ("gate_proj", "up_proj", "down_proj")
    firsts, lasts, ffn = [], [], None
    for expert in range(experts):
        at = f"{block}.experts.{expert}"
        if held and expert not in held:
            weights.skip(f"{at}.")
            continue
        down, (ffn, units_own) = _down_and_units(weights, weights.open(f"{at}.{out}.weight", (d, ffn)), held)
        part = Part(weights.own(units_own))
        firsts.append(joined([weights.weight(f"{at}.{name}.weight", (ffn, d), part) for name in gate_up]))
        lasts.append(down)
    return RoutedWeights(router, joined(firsts, as_experts=True), joined(lasts, as_experts=True))


def _dense(weights: Weights, block: str, d: int) -> DenseMLP:
    found = [names for names in _FUSED if f"{block}.{names[0]}.weight" in weights]
    *first, last = (f"{block}.{name}" for name in (found[0] if found else ("gate_proj", "up_proj", "down_proj")))
    down, units = _down_and_units(weights, weights.open(f"{last}.weight", (d, None)))
    gate_up = weights.pack_gated(*weights.linear(dict.fromkeys(first, fused(units, units) if found else units), d))
    return DenseMLP(weights.backend, gate_up, weights.pack(down, weights.output_bias(f"{last}.bias", (d,))))


def _biased_experts(
    weights: Weights, mlp: str, experts: int, d: int, held: range | None
) -> tuple[Matrix, Matrix, Matrix]:
    """gpt-oss's router and experts. Its matrices are transposed, and the gate's outputs alternate with the others."""
    at = f"{mlp}.experts"
    down, (ffn, own) = _down_and_units(
        weights, weights.open(f"{at}.down_proj", (experts, d, None), transposed=True), held
    )
    gate_first = torch.cat([2 * positions(own), 2 * positions(own) + 1])
    stored = weights.open(f"{at}.gate_up_proj", (experts, 2 * ffn, d), transposed=True)
    bias = weights.take(f"{at}.gate_up_proj_bias", (experts, 2 * ffn), None, held)[:, gate_first]
    down_bias = weights.take(f"{at}.down_proj_bias", (experts, d), None, held)
    return (
        weights.matrix({f"{mlp}.router": (experts, None)}, d),
        weights.pack_gated(weights.load(stored, Part(gate_first, experts=held)), bias),
        weights.pack(down, down_bias if held else once(weights.backend, down_bias)),
    )


def _routed(weights: Weights, layer: str, d: int, selector: Selector, load: Tensor) -> RoutedMoE:
    mlp, experts = f"{layer}.mlp", selector.experts
    held = weights.own(weights.share.run(experts)) if weights.spec.whole_experts else None
    if f"{mlp}.experts.gate_up_proj_bias" in weights:
        matrices = _biased_experts(weights, mlp, experts, d, held)
    else:
        found = take_routed(weights, layer, experts, d, held)
        matrices = weights.pack(found.router), weights.pack_gated(found.gate_up), weights.pack(found.down)
    bias = weights.fp32(f"{mlp}.gate.e_score_correction_bias", (experts,)) if selector.sigmoid else None
    scale, shared = weights.spec.routed_scale, _shared(weights, layer, d)
    return RoutedMoE(weights.backend, selector, load, *matrices, bias, scale, shared=shared, held=held or ALL_EXPERTS)


def _shared(weights: Weights, layer: str, d: int) -> SharedExpert | None:
    for name in ("mlp.shared_experts", "mlp.shared_expert", "shared_mlp"):
        if _has_dense(weights, block := f"{layer}.{name}"):
            gate = weights.matrix({f"{block}_gate": (1, None)}, d) if name == "mlp.shared_expert" else None
            return SharedExpert(_dense(weights, block, d), gate)
    return None


def _has_dense(weights: Weights, block: str) -> bool:
    return any(f"{block}.{name}.weight" in weights for name in ("gate_proj", "gate_up_proj", "input_linear"))


def _only_drops_first_input(w_up: Tensor) -> bool:
    _, outputs, inputs = w_up.shape
    if inputs != outputs + 1 or w_up.is_meta:
        return False
    return w_up.equal(torch.eye(inputs, dtype=w_up.dtype, device=w_up.device)[1:].expand_as(w_up))


def _autonomous(weights: Weights, layer: str, d: int, selector: Selector, load: Tensor) -> AutonomousMoE:
    """A worker always has these experts whole, since a norm needs all of an expert's W_down."""
    ops, mlp, experts = weights.backend, f"{layer}.mlp", selector.experts
    held = weights.own(weights.share.run(experts))
    w_down = weights.take(f"{mlp}.w_down", (experts, None, d), None, held)
    w_up = weights.take(f"{mlp}.w_up", (experts, None, w_down.shape[1]), None, held)
    w_p = weights.weight(f"{mlp}.w_p", (experts, w_up.shape[1], d), Part(experts=held))
    w_o = weights.weight(f"{mlp}.w_o", (experts, d, w_up.shape[1]), Part(experts=held))
    stops, among = ops.stops_early and len(w_down) > selector.active, replace(selector, experts=len(w_down))
    first = (stops and stop_early(ops, w_down, among, weights.pack)) or weights.pack(w_down.flatten(0, 1))
    second = None if not ops.trains and _only_drops_first_input(w_up) else weights.pack(w_up)
    others, shared = (second, weights.pack(w_p), weights.pack(w_o)), _shared(weights, layer, d)
    return AutonomousMoE(ops, selector, load, first, *others, shared=shared, held=held or ALL_EXPERTS)


def load_feed_forward(
    weights: Weights, layer: str, d: int, selector: Selector | None
) -> DenseMLP | RoutedMoE | AutonomousMoE:
    ops, mlp = weights.backend, f"{layer}.mlp"
    if selector is None or _has_dense(weights, mlp):
        return _dense(weights, f"{layer}.shared_mlp" if _has_dense(weights, f"{layer}.shared_mlp") else mlp, d)

    load = torch.zeros(selector.experts, dtype=torch.int64, device=ops.device)
    return (_autonomous if selector.by_norm else _routed)(weights, layer, d, selector, load)
