"""Turns a model's config into a ModelSpec."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from aquaserve.kernels.layout import Heads, Selector
from aquaserve.kv_cache.spec import AttentionSpec
from aquaserve.models.families.aoe import AoEConfig
from aquaserve.models.families.unsupported import refuse_unsupported
from aquaserve.models.spec import LayerSpec, ModelSpec
from aquaserve.system.errors import UserError

_WITH_MULTIPLIERS = ("granite", "granitemoe", "granitemoehybrid", AoEConfig.model_type)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _selector(config: Any, *, renormalize: bool, by_norm: bool = False) -> Selector:
    experts = getattr(config, "num_local_experts", None) or config.num_experts
    if not 1 <= config.num_experts_per_tok <= experts:
        raise UserError(f"num_experts_per_tok is {config.num_experts_per_tok}, but must be from 1 to {experts}.")
    return Selector(experts, config.num_experts_per_tok, by_norm, renormalize)


def _granite_4(config: Any, layer: int) -> dict[str, Any]:
    if config.num_local_experts:
        raise UserError("Routed experts beside a shared one (num_local_experts) are not supported.")
    return {"rotates": config.position_embedding_type == "rope"}


# For each model_type, how a layer's LayerSpec differs from Llama's. Biases, dense layers and fused matrices show in the
# weights.
FAMILIES: dict[str, Callable[[Any, int], dict[str, Any]]] = {
    "llama": lambda c, i: {},
    "mistral": lambda c, i: {},
    "ministral": lambda c, i: {},
    "phi3": lambda c, i: {},
    "qwen2": lambda c, i: {},
    "qwen3": lambda c, i: {"qk_norm": "head"},
    "smollm3": lambda c, i: {"rotates": bool(c.no_rope_layers[i])},
    "olmo2": lambda c, i: {"qk_norm": "layer", "norms_outputs": True},
    "granite": lambda c, i: {},
    "granitemoehybrid": _granite_4,
    "mixtral": lambda c, i: {"selector": _selector(c, renormalize=True)},
    "qwen3_moe": lambda c, i: {"qk_norm": "head", "selector": _selector(c, renormalize=c.norm_topk_prob)},
    "olmoe": lambda c, i: {"qk_norm": "layer", "selector": _selector(c, renormalize=c.norm_topk_prob)},
    "granitemoe": lambda c, i: {"selector": _selector(c, renormalize=True)},
    AoEConfig.model_type: lambda c, i: {
        "qk_norm": c.qk_norm,
        "selector": _selector(c, renormalize=c.norm_topk_prob, by_norm=True),
    },
}


def make_spec(config: Any, dtype: torch.dtype | None = None) -> ModelSpec:
    """The spec of a transformers config. `dtype` is the checkpoint's own unless given."""
    queries = config.num_attention_heads
    kv, size = config.num_key_value_heads or queries, getattr(config, "head_dim", None) or config.hidden_size // queries
    rope = config.rope_parameters
    refuse_unsupported(config, queries, kv, size)
    rope_type = rope.get("rope_type", "default")
    if rope_type == "default":
        frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope_type](config)
    positions = config.max_position_embeddings
    if rope_type == "yarn":  # Qwen's configs gain YaRN without raising max_position_embeddings
        original = rope.get("original_max_position_embeddings", positions)
        positions = max(positions, int(original * (rope.get("factor") or 1)))
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    # YaRN multiplies both queries and keys by `gain`, which is the same as multiplying their scores by its square.
    scale = (getattr(config, "attention_multiplier", None) or size**-0.5) * gain**2
    dtype = dtype or (config.dtype if config.dtype in _DTYPES else torch.float32)
    attention = AttentionSpec(Heads(queries, kv, size, scale, dtype), tuple(frequencies.tolist()))
    scaled = config.model_type in _WITH_MULTIPLIERS
    spec = ModelSpec(
        family=config.model_type,
        layers=tuple(
            LayerSpec(attention, **FAMILIES[config.model_type](config, i)) for i in range(config.num_hidden_layers)
        ),
        hidden=config.hidden_size,
        vocab=config.vocab_size,
        dtype=dtype,
        max_positions=positions,
        window=getattr(config, "sliding_window", None) if slides else None,
        eps=config.rms_norm_eps,
        tied=bool(config.tie_word_embeddings),
        embedding_scale=config.embedding_multiplier if scaled else 1.0,
        residual_scale=config.residual_multiplier if scaled else 1.0,
        logit_scale=1 / config.logits_scaling if scaled else 1.0,
    )
    if gain != 1 and spec.cache_groups[0].unrotated:  # the gain is part of every layer's scale
        raise UserError(f"RoPE scaling of type {rope_type!r} is not supported where some layers have no RoPE.")
    return spec
