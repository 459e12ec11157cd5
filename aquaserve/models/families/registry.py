"""Reads a model's configs into a Spec, and refuses by name what the decoder would get wrong."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from aquaserve.kernels.layout import Heads, Selector
from aquaserve.models.families.aoe import AoEConfig
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError

HEAD_SIZES = (64, 128)
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _selector(config: Any, *, renormalize: bool, by_norm: bool = False) -> Selector:
    experts = getattr(config, "num_local_experts", None) or config.num_experts
    if not 1 <= config.num_experts_per_tok <= experts:
        raise UserError(f"num_experts_per_tok is {config.num_experts_per_tok}, but must be from 1 to {experts}.")
    return Selector(experts, config.num_experts_per_tok, by_norm, renormalize)


def _multipliers(config: Any) -> dict[str, Any]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


# For each model_type, the fields of its Spec that differ from Llama's. Biases and dense layers show in the weights.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": lambda c: {},
    "mistral": lambda c: {},
    "qwen2": lambda c: {},
    "qwen3": lambda c: {"qk_norm": "head"},
    "mixtral": lambda c: {"selector": _selector(c, renormalize=True)},
    "qwen3_moe": lambda c: {"qk_norm": "head", "selector": _selector(c, renormalize=c.norm_topk_prob)},
    "olmoe": lambda c: {"qk_norm": "layer", "selector": _selector(c, renormalize=c.norm_topk_prob)},
    "granitemoe": lambda c: {**_multipliers(c), "selector": _selector(c, renormalize=True)},
    AoEConfig.model_type: lambda c: {
        **_multipliers(c),
        "qk_norm": c.qk_norm,
        "selector": _selector(c, renormalize=c.norm_topk_prob, by_norm=True),
    },
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return found


def read_config(folder: Path) -> PreTrainedConfig:
    fields = read_json(folder / "config.json")
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise UserError(f"Models of type {family!r} are not supported. These are: {', '.join(FAMILIES)}.")
    if others := [name for name in fields.get("architectures") or () if not str(name).endswith("ForCausalLM")]:
        raise UserError(f"The architecture {others[0]} is not supported: it is not a causal language model.")
    if fields.get("quantization_config"):
        raise UserError("Quantized weights (quantization_config) are not supported. Use the unquantized model.")
    try:
        if family == AoEConfig.model_type:
            return AoEConfig.from_dict(fields)
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # transformers' validators raise many kinds
        raise UserError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from None


def make_spec(config: Any, dtype: torch.dtype | None = None) -> ModelSpec:
    """`dtype` is the checkpoint's own unless given."""
    queries = config.num_attention_heads
    kv, size = config.num_key_value_heads or queries, getattr(config, "head_dim", None) or config.hidden_size // queries
    rope = config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    partial = rope.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None))
    for unsupported, feature in (
        (size not in HEAD_SIZES, f"A head size of {size} (rather than 64 or 128)"),
        (queries % kv, f"Sharing {kv} KV heads among {queries} query heads"),
        (config.hidden_act not in ("silu", "swish"), f"The activation {config.hidden_act!r}"),
        (rope_type not in ROPE_TYPES, f"RoPE scaling of type {rope_type!r}"),
        (partial not in (None, 1), "RoPE on part of a head (partial_rotary_factor)"),
        (getattr(config, "clip_qkv", None) is not None, "Clipping queries, keys and values (clip_qkv)"),
    ):
        if unsupported:
            raise UserError(f"{feature} is not supported.")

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
    return ModelSpec(
        family=config.model_type,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        vocab=config.vocab_size,
        heads=Heads(queries, kv, size, scale, dtype),
        frequencies=tuple(frequencies.tolist()),
        max_positions=positions,
        window=getattr(config, "sliding_window", None) if slides else None,
        eps=config.rms_norm_eps,
        tied=bool(config.tie_word_embeddings),
        **FAMILIES[config.model_type](config),
    )


def read_spec(folder: Path, dtype: str = "auto") -> ModelSpec:
    return make_spec(read_config(folder), None if dtype == "auto" else getattr(torch, dtype))


def read_eos_ids(folder: Path, vocab: int) -> frozenset[int]:
    """Every token that any of the model's configs calls the end of a text."""
    found: set[object] = set()

    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    for name in ("config.json", "generation_config.json"):
        ids = optional(name).get("eos_token_id")
        found.update(ids if isinstance(ids, list) else [ids])
    if token := optional("tokenizer_config.json").get("eos_token"):
        text = token.get("content") if isinstance(token, dict) else token
        found.update(t["id"] for t in optional("tokenizer.json").get("added_tokens", ()) if t["content"] == text)
    return frozenset(i for i in found if isinstance(i, int) and 0 <= i < vocab)
