"""Reads the JSON files in a model's folder."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from aquaserve.models.families.aoe import AoEConfig
from aquaserve.models.families.registry import FAMILIES, VISION_WRAPPERS, make_spec
from aquaserve.models.quantization.scheme import SUPPORTED
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError

MODELOPT_CONFIG = "hf_quant_config.json"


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
    """A model's config, or that of the text model inside a vision model."""
    fields = read_json(folder / "config.json")
    _check_family(family := fields.get("model_type"), (*FAMILIES, *VISION_WRAPPERS))
    ending = "ForConditionalGeneration" if family in VISION_WRAPPERS else "ForCausalLM"
    if others := [name for name in fields.get("architectures") or () if not str(name).endswith(ending)]:
        raise UserError(f"The architecture {others[0]} is not supported: it is not a causal language model.")
    if (folder / MODELOPT_CONFIG).exists():
        raise UserError(f"Weights quantized by NVIDIA's ModelOpt ({MODELOPT_CONFIG}) are not supported. {SUPPORTED}")
    try:
        if family == AoEConfig.model_type:
            aoe = AoEConfig.from_pretrained(folder)
            if aoe.parent_type:
                aoe.parent_config()  # checks the parent's fields
            return aoe
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # transformers' validators raise many kinds
        raise UserError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from None
    if family not in VISION_WRAPPERS:
        return config
    text = config.text_config
    _check_family(text.model_type, tuple(FAMILIES))
    if fields.get("quantization_config"):
        text.quantization_config = fields["quantization_config"]
    text.dtype = config.dtype or text.dtype
    text.tie_word_embeddings = text.tie_word_embeddings or getattr(config, "tie_word_embeddings", False)
    return text


def _check_family(family: object, known: tuple[str, ...]) -> None:
    if family not in known:
        raise UserError(f"Models of type {family!r} are not supported. These are: {', '.join(known)}.")


def read_spec(folder: Path, dtype: str = "auto") -> ModelSpec:
    return make_spec(read_config(folder), None if dtype == "auto" else getattr(torch, dtype))


def read_eos_ids(folder: Path, vocab: int) -> frozenset[int]:
    """Every token that any of the model's configs calls the end of a text."""
    found: set[object] = set()

    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = optional("config.json")
    for fields in (config, config.get("text_config") or {}, optional("generation_config.json")):
        ids = fields.get("eos_token_id")
        found.update(ids if isinstance(ids, list) else [ids])
    if token := optional("tokenizer_config.json").get("eos_token"):
        text = token.get("content") if isinstance(token, dict) else token
        found.update(t["id"] for t in optional("tokenizer.json").get("added_tokens", ()) if t["content"] == text)
    return frozenset(i for i in found if isinstance(i, int) and 0 <= i < vocab)
