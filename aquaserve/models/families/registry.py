"""Turns a model's config into a ModelSpec."""

from dataclasses import replace
from typing import Any

import torch

from aquaserve.models.families import gemma, glm, gpt_oss, granite, mistral, olmo, phi, qwen, smollm
from aquaserve.models.families.aoe import AoE, AoEConfig
from aquaserve.models.families.llama import Llama
from aquaserve.models.families.unsupported import refuse, refuse_unsupported
from aquaserve.models.quantization.scheme import read_scheme
from aquaserve.models.spec import ModelSpec

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# By model_type.
FAMILIES: dict[str, type[Llama]] = {
    "llama": Llama,
    "mistral": mistral.Mistral,
    "ministral": mistral.Mistral,
    "mixtral": mistral.Mixtral,
    "phi3": phi.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen.Qwen35Moe,
    "qwen3_5_text": qwen.Qwen35,
    "qwen3_5_moe_text": qwen.Qwen35Moe,
    "smollm3": smollm.SmolLM3,
    "olmo2": olmo.Olmo2,
    "olmo3": olmo.Olmo3,
    "olmoe": olmo.Olmoe,
    "granite": granite.Granite,
    "granitemoe": granite.GraniteMoe,
    "granitemoehybrid": granite.Granite4,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gpt_oss": gpt_oss.GptOss,
    "glm4_moe": glm.Glm4Moe,
    AoEConfig.model_type: AoE,
}
VISION_WRAPPERS = ("mistral3", "gemma3", "qwen3_5", "qwen3_5_moe")  # of which the text model alone is served


def make_spec(config: Any, dtype: torch.dtype | None = None) -> ModelSpec:
    """The spec of a transformers config. `dtype` is the checkpoint's own unless given."""
    dtype = dtype or (config.dtype if config.dtype in _DTYPES else torch.float32)
    layers = config.parent_config() if isinstance(config, AoEConfig) and config.parent_type else config
    family = FAMILIES[layers.model_type](layers, dtype)
    refuse_unsupported(family)
    spec = replace(family.model(), quantization=read_scheme(getattr(config, "quantization_config", None)))
    refuse(not spec.cache_groups, "A model in which no layer attends")
    return config.with_own_experts(spec) if isinstance(config, AoEConfig) else spec
