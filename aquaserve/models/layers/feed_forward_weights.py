"""Loads a feed-forward layer, under any of the names and layouts that checkpoints give its tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.kernels.layout import Matrix, Selector
from aquaserve.kernels.quantized import QuantizedWeight, Weight
from aquaserve.models.layers.early_stopping import stop_early
from aquaserve.models.layers.feed_forward import AutonomousMoE, DenseMLP, RoutedMoE, SharedExpert
from aquaserve.models.layers.weights import Weights, joined

_FUSED = ("gate_up_proj", "down_proj"), ("input_linear", "output_linear")


class RoutedWeights(NamedTuple):
    """A routed layer's tensors, stacked over its experts, before a back end packs them."""

    router: Tensor  # [E, d]
    gate_up: Weight  # [E, 2·d_ffn, d]
    down: Weight  # [E, d, d_ffn]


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
            down = weights.weight(f"{block}.{second}", (experts, d, None))
            return RoutedWeights(router, weights.weight(f"{block}.{first}", (experts, 2 * down.shape[2], d)), down)

    def stack(names: list[str], shape: tuple[int, int]) -> Weight:
        each = ([weights.weight(f"{block}.experts.{e}.{name}.weight", shape) for name in names] for e in range(experts))
        return joined(list(map(joined, each)), as_experts=True)

    *gate_up, out = ("w1", "w3", "w2") if block.endswith("moe") else ("gate_proj", "up_proj", "down_proj")
    ffn = weights.weight(f"{block}.experts.0.{out}.weight", (d, None)).shape[1]
    return RoutedWeights(router, stack(gate_up, (ffn, d)), stack([out], (d, ffn)))


def _dense(weights: Weights, block: str, d: int) -> DenseMLP:
    fused = [names for names in _FUSED if f"{block}.{names[0]}.weight" in weights]
    *first, down = (f"{block}.{name}" for name in (fused[0] if fused else ("gate_proj", "up_proj", "down_proj")))
    last = weights.matrix({down: d}, None)
    ffn = last.inputs
    gate_up = weights.pack_gated(*weights.linear(dict.fromkeys(first, 2 * ffn // len(first)), d))
    return DenseMLP(weights.backend, gate_up, last)


def _biased_experts(weights: Weights, mlp: str, experts: int, d: int) -> tuple[Matrix, Matrix, Matrix]:
    """gpt-oss's router and experts. Its matrices are transposed, and the gate's outputs alternate with the others."""

    def gate_first(x: Tensor) -> Tensor:
        return torch.cat([x[:, ::2], x[:, 1::2]], 1)

    down = weights.weight(f"{mlp}.experts.down_proj", (experts, d, None), transposed=True)
    gate_up = weights.weight(f"{mlp}.experts.gate_up_proj", (experts, 2 * down.shape[2], d), transposed=True)
    gate_up = gate_up.map_rows(gate_first) if isinstance(gate_up, QuantizedWeight) else gate_first(gate_up)
    bias = weights.take(f"{mlp}.experts.gate_up_proj_bias", (experts, 2 * down.shape[2]))
    return (
        weights.matrix({f"{mlp}.router": experts}, d),
        weights.pack_gated(gate_up, gate_first(bias)),
        weights.pack(down, weights.take(f"{mlp}.experts.down_proj_bias", (experts, d))),
    )


def _routed(weights: Weights, layer: str, d: int, selector: Selector, load: Tensor) -> RoutedMoE:
    mlp, experts = f"{layer}.mlp", selector.experts
    if f"{mlp}.experts.gate_up_proj_bias" in weights:
        matrices = _biased_experts(weights, mlp, experts, d)
    else:
        found = take_routed(weights, layer, experts, d)
        matrices = weights.pack(found.router), weights.pack_gated(found.gate_up), weights.pack(found.down)
    bias = weights.fp32(f"{mlp}.gate.e_score_correction_bias", (experts,)) if selector.sigmoid else None
    scale, shared = weights.spec.routed_scale, _shared(weights, layer, d)
    return RoutedMoE(weights.backend, selector, load, *matrices, bias, scale, shared=shared)


def _shared(weights: Weights, layer: str, d: int) -> SharedExpert | None:
    for name in ("mlp.shared_experts", "mlp.shared_expert", "shared_mlp"):
        if _has_dense(weights, block := f"{layer}.{name}"):
            gate = weights.matrix({f"{block}_gate": 1}, d) if name == "mlp.shared_expert" else None
            return SharedExpert(_dense(weights, block, d), gate)
    return None


def _has_dense(weights: Weights, block: str) -> bool:
    return any(f"{block}.{name}.weight" in weights for name in ("gate_proj", "gate_up_proj", "input_linear"))


def _only_drops_first_input(w_up: Tensor) -> bool:
    _, outputs, inputs = w_up.shape
    if inputs != outputs + 1 or w_up.is_meta:
        return False
    return w_up.equal(torch.eye(inputs, dtype=w_up.dtype, device=w_up.device)[1:].expand_as(w_up))


def load_feed_forward(
    weights: Weights, layer: str, d: int, selector: Selector | None
) -> DenseMLP | RoutedMoE | AutonomousMoE:
    ops, mlp = weights.backend, f"{layer}.mlp"
    if selector is None or _has_dense(weights, mlp):
        return _dense(weights, f"{layer}.shared_mlp" if _has_dense(weights, f"{layer}.shared_mlp") else mlp, d)

    experts = selector.experts
    load = torch.zeros(experts, dtype=torch.int64, device=ops.device)
    if not selector.by_norm:
        return _routed(weights, layer, d, selector, load)

    w_down = weights.take(f"{mlp}.w_down", (experts, None, d))
    w_up = weights.take(f"{mlp}.w_up", (experts, None, w_down.shape[1]))
    w_p = weights.weight(f"{mlp}.w_p", (experts, w_up.shape[1], d))
    w_o = weights.weight(f"{mlp}.w_o", (experts, d, w_up.shape[1]))
    first = (ops.stops_early and stop_early(ops, w_down, selector, weights.pack)) or weights.pack(w_down.flatten(0, 1))
    second = None if not ops.trains and _only_drops_first_input(w_up) else weights.pack(w_up)
    others = second, weights.pack(w_p), weights.pack(w_o)
    return AutonomousMoE(ops, selector, load, first, *others, shared=_shared(weights, layer, d))
