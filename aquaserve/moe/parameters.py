"""The modules that own an AoE model's parameters, under the names that a checkpoint gives them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from aquaserve.models.families.aoe import AoEConfig
from aquaserve.models.spec import ModelSpec

_ROUTED_BLOCKS = ("mlp", "block_sparse_moe")


class AoEExperts(nn.Module):
    """The parameters of one layer's experts, stacked over the experts."""

    def __init__(self, config: AoEConfig) -> None:
        super().__init__()
        n, d, low, wide = config.num_experts, config.hidden_size, config.d_low, config.d_wide
        self.w_down = nn.Parameter(torch.empty(n, low, d))
        self.w_up = nn.Parameter(torch.empty(n, wide, low))
        self.w_p = nn.Parameter(torch.empty(n, wide, d))
        self.w_o = nn.Parameter(torch.empty(n, d, wide))


class Gain(nn.RMSNorm):
    """The last norm, whose weight some families store less 1."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec.hidden, spec.eps)
        self.offset = spec.gain_offset

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight + self.offset, self.eps)


def _attention(config: AoEConfig, spec: ModelSpec) -> nn.Module:
    d, heads, bias = spec.hidden, spec.heads, config.attention_bias
    widths = {"q": heads.queries * heads.size, "k": heads.width, "v": heads.width}
    parts: dict[str, nn.Module] = {f"{name}_proj": nn.Linear(d, width, bias) for name, width in widths.items()}
    parts["o_proj"] = nn.Linear(widths["q"], d, bias)
    if config.qk_norm:
        parts |= {f"{name}_norm": nn.RMSNorm(heads.size if config.qk_norm == "head" else widths[name]) for name in "qk"}
    return nn.ModuleDict(parts)


def _dense(config: AoEConfig) -> nn.Module:
    d, ffn = config.hidden_size, config.intermediate_size
    assert ffn is not None
    shapes = {"gate_proj": (d, ffn), "up_proj": (d, ffn), "down_proj": (ffn, d)}
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


def _parts_of_parent(config: AoEConfig) -> Iterator[dict[str, nn.Module]]:
    """The modules of transformers' own layers for the parent family, but for routers and routed experts."""
    few = dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok", "vocab_size"), 1)
    parent = config.parent_config(**few, **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")))
    for index, layer in enumerate(AutoModelForCausalLM.from_config(parent, dtype=None).model.layers):
        parts = dict(layer.named_children())
        if index not in config.mlp_only_layers:
            (routed,) = (parts.pop(name) for name in _ROUTED_BLOCKS if name in parts)
            parts["mlp"] = AoEExperts(config)
            for name, shared in routed.named_children():
                if name.startswith("shared_expert"):
                    parts["mlp"].add_module(name, shared)
        yield parts


def layer_parts(config: AoEConfig, spec: ModelSpec) -> Iterator[dict[str, nn.Module]]:
    """Each layer's modules, by name."""
    if config.parent_type:
        yield from _parts_of_parent(config)
        return
    for index in range(len(spec.layers)):
        yield {
            "input_layernorm": nn.RMSNorm(spec.hidden),
            "self_attn": _attention(config, spec),
            "post_attention_layernorm": nn.RMSNorm(spec.hidden),
            "mlp": _dense(config) if index in config.mlp_only_layers else AoEExperts(config),
        }
