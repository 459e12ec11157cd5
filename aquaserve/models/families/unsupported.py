"""What a config can ask for that the decoder would get wrong. Each is refused by name, before weights are fetched."""

from aquaserve.kernels.layout import STATE_COLUMNS, TAPS, Recurrence
from aquaserve.models.families.llama import KERNEL_HEAD_SIZES, Llama
from aquaserve.system.errors import UserError

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
ACTIVATIONS = {"silu", "swish"}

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
_ROPE_FIELDS |= dict.fromkeys(("short_mscale", "long_mscale"), "A gain for each of LongRoPE's lengths")


def refuse(found: object, feature: str) -> None:
    if found:
        raise UserError(f"{feature} is not supported.")


def refuse_unsupported(family: Llama) -> None:
    """Refuses what no family has, and what this one doesn't say that it `implements`."""
    config, size, implements = family.config, family.head_size, family.implements
    refuse(size % 2 or size > KERNEL_HEAD_SIZES[-1], f"A head size of {size} (rather than an even one up to 256)")
    refuse(family.queries % family.kv, f"Sharing {family.kv} KV heads among {family.queries} query heads")
    activation = getattr(config, "hidden_activation" if "gelu_pytorch_tanh" in implements else "hidden_act")
    refuse(activation not in ACTIVATIONS | implements, f"The activation {activation!r}")
    kinds = sorted(set(family.layer_types) - LAYER_TYPES - implements)
    refuse(kinds, f"A layer of type {', '.join(kinds)} (layer_types)")
    refuse(getattr(config, "is_causal", None) is False, "Attention that is not causal (is_causal)")
    for field in _FIELDS.keys() - implements:
        refuse(getattr(config, field, None), f"{_FIELDS[field]} ({field})")
    by_type = [config.rope_parameters[kind] for kind in LAYER_TYPES & config.rope_parameters.keys()]
    for rope in by_type or [config.rope_parameters]:
        rope_type = rope.get("rope_type", "default")
        refuse(rope_type not in ROPE_TYPES, f"RoPE scaling of type {rope_type!r}")
        partial = rope.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None)) not in (None, 1)
        refuse(partial and "partial_rotary_factor" not in implements, "RoPE on part of a head (partial_rotary_factor)")
        for field in _ROPE_FIELDS.keys() - implements:
            refuse(rope.get(field), f"{_ROPE_FIELDS[field]} ({field})")


def checked_recurrence(shape: Recurrence, taps: int) -> Recurrence:
    """Returns the shape of a recurrent layer, if the kernels take it."""
    refuse(taps != TAPS, f"A recurrent layer's convolution of {taps} tokens (rather than {TAPS})")
    refuse(shape.key_size not in (16, 32, 64, 128, 256), f"A recurrent layer's key size of {shape.key_size}")
    refuse(shape.value_size % STATE_COLUMNS, f"A recurrent layer's head size of {shape.value_size}")
    refuse(shape.heads % shape.key_heads, f"Sharing {shape.key_heads} recurrent key heads among {shape.heads} heads")
    return shape
