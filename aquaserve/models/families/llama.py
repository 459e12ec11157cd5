"""Llama, which every other family is described against. Biases, dense layers and fused matrices show in the weights."""

from typing import Any

import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import Heads, Selector
from aquaserve.kv_cache.spec import AttentionSpec
from aquaserve.models.families.rope import read_rope
from aquaserve.models.spec import LayerSpec, ModelSpec
from aquaserve.system.errors import UserError

KERNEL_HEAD_SIZES = (64, 128, 256)  # a smaller head is padded to the next


class Llama:
    """Reads a transformers config. A family overrides `layer` and `model` where it differs."""

    implements: frozenset[str] = frozenset()  # the fields in `unsupported.py` that mean something to this family

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        self.config, self.dtype, self.queries = config, dtype, config.num_attention_heads
        self.kv = config.num_key_value_heads or self.queries
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // self.queries
        self.window: int | None = getattr(config, "sliding_window", None)
        default = ["sliding_attention" if self.window else "full_attention"] * config.num_hidden_layers
        self.layer_types: list[str] = getattr(config, "layer_types", None) or default

    def scale(self) -> float:
        """What multiplies attention's scores."""
        return self.head_size**-0.5

    def softcap(self) -> float:
        return 0.0

    def experts(self, *, renormalize: bool, sigmoid: bool = False) -> Selector:
        config = self.config
        experts = getattr(config, "num_local_experts", None) or config.num_experts
        if not 1 <= config.num_experts_per_tok <= experts:
            raise UserError(f"num_experts_per_tok is {config.num_experts_per_tok}, but must be from 1 to {experts}.")
        return Selector(experts, config.num_experts_per_tok, False, renormalize, sigmoid)

    def layer(self, index: int) -> LayerSpec:
        kind, size = self.layer_types[index], next(size for size in KERNEL_HEAD_SIZES if size >= self.head_size)
        rope = read_rope(self.config, kind, self.head_size)
        window = self.window if kind == "sliding_attention" and self.window and self.window < rope.positions else 0
        # A gain on both queries and keys is the same as its square on their scores.
        heads = Heads(self.queries, self.kv, size, self.scale() * rope.gain**2, self.dtype, window, self.softcap())
        frequencies = rope.frequencies + (0.0,) * (size // 2 - len(rope.frequencies))
        return LayerSpec(AttentionSpec(heads, frequencies, size - self.head_size), rope_gain=rope.gain)

    def model(self) -> ModelSpec:
        config = self.config
        spec = ModelSpec(
            family=config.model_type,
            layers=tuple(map(self.layer, range(config.num_hidden_layers))),
            hidden=config.hidden_size,
            vocab=config.vocab_size,
            dtype=self.dtype,
            max_positions=max(read_rope(config, kind, self.head_size).positions for kind in set(self.layer_types)),
            window=self.window if "sliding_attention" in self.layer_types else None,
            eps=config.rms_norm_eps,
            tied=bool(config.tie_word_embeddings),
        )
        if spec.window and spec.window < PAGE:
            return spec.within_window(f"A window of under {PAGE} tokens can't slide")
        if spec.window and "sliding_window" not in self.implements:
            return spec.within_window(f"Servers disagree on whether a {spec.family} model's window slides")
        return spec
