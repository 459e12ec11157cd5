"""What a config can ask for that the decoder would get wrong. Each is refused by name, before weights are fetched."""

from typing import Any

from aquaserve.system.errors import UserError

HEAD_SIZES = (64, 128)
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}

# Fields that change the maths unless they are absent, false or 0.
_FIELDS = {
    "clip_qkv": "Clipping queries, keys and values",
    "dual_chunk_attention_config": "Dual chunk attention",
    "attention_chunk_size": "Chunked attention",
    "use_bidirectional_attention": "Attention that is not causal",
    "attn_logit_softcapping": "Soft-capping of attention's scores",
    "final_logit_softcapping": "Soft-capping of logits",
    "kv_lora_rank": "Latent attention",
    "llama_4_scaling": "Scaling of queries by their position",
    "rope_interleaved": "RoPE on adjacent pairs",
}
_ROPE_FIELDS = {"mrope_section": "Multimodal RoPE", "llama_4_scaling_beta": _FIELDS["llama_4_scaling"]}


def refuse_unsupported(config: Any, queries: int, kv: int, size: int) -> None:
    rope = config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    partial = rope.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None))
    kinds = sorted(set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES)
    for unsupported, feature in (
        (size not in HEAD_SIZES, f"A head size of {size} (rather than 64 or 128)"),
        (queries % kv, f"Sharing {kv} KV heads among {queries} query heads"),
        (config.hidden_act not in ("silu", "swish"), f"The activation {config.hidden_act!r}"),
        (kinds, f"A layer of type {', '.join(kinds)} (layer_types)"),
        (rope.keys() & LAYER_TYPES, "RoPE that differs by layer type (rope_parameters)"),
        (rope_type not in ROPE_TYPES, f"RoPE scaling of type {rope_type!r}"),
        (partial not in (None, 1), "RoPE on part of a head (partial_rotary_factor)"),
        (getattr(config, "is_causal", None) is False, "Attention that is not causal (is_causal)"),
        *((getattr(config, field, None), f"{feature} ({field})") for field, feature in _FIELDS.items()),
        *((rope.get(field), f"{feature} ({field})") for field, feature in _ROPE_FIELDS.items()),
    ):
        if unsupported:
            raise UserError(f"{feature} is not supported.")
