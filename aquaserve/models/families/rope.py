"""Reads a config's rotary embedding."""

from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class Rope(NamedTuple):
    """One kind of layer's rotary embedding."""

    frequencies: tuple[float, ...]  # of the pairs that it turns, which may be only some of a head's
    gain: float  # on what it turns
    positions: int  # that it reaches


def read_rope(config: Any, layer_type: str, head_size: int) -> Rope:
    """LongRoPE gets its factors for long contexts. `short_context_overrides` swaps in the others."""
    own = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
    rope, positions = (
        config.rope_parameters[layer_type] if own else config.rope_parameters,
        config.max_position_embeddings,
    )
    kind = rope.get("rope_type", "default")
    if kind == "default":
        size = int(head_size * (rope.get("partial_rotary_factor") or 1))
        frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=positions, **own)
    if kind == "yarn":  # Qwen's configs gain YaRN without raising max_position_embeddings
        original = rope.get("original_max_position_embeddings", positions)
        positions = max(positions, int(original * (rope.get("factor") or 1)))
    return Rope(tuple(frequencies.tolist()), gain, positions)


def short_context_overrides(config: Any, max_model_len: int | None) -> dict[str, Any]:
    """The fields that give LongRoPE its factors for short contexts, if no context will be long.

    transformers changes factors when a text grows long, which spoils its cached keys. As in vLLM, one set serves all.
    """
    rope = config.rope_parameters
    if (
        rope.get("rope_type") == "longrope"
        and max_model_len
        and max_model_len <= rope["original_max_position_embeddings"]
    ):
        return {"rope_parameters": rope | {"long_factor": rope["short_factor"]}}
    return {}
