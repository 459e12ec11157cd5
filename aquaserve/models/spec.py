"""Everything about a model that its weights don't say: a list of layers, which may differ, and what surrounds them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from aquaserve.kernels.layout import Heads, Selector
from aquaserve.kv_cache.spec import AttentionSpec, CacheGroup, group_layers
from aquaserve.system.errors import UserError


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: its attention, and how its feed-forward chooses experts if it has any."""

    attention: AttentionSpec
    qk_norm: Literal["head", "layer"] | None = None  # over what width queries and keys are normalized
    selector: Selector | None = None
    rotates: bool = True  # it applies RoPE
    norms_outputs: bool = False  # of attention and of the feed-forward, and not their inputs


@dataclass(frozen=True)
class ModelSpec:
    """A decoder-only model."""

    family: str
    layers: tuple[LayerSpec, ...]
    hidden: int
    vocab: int
    dtype: torch.dtype  # of the weights
    max_positions: int
    window: int | None  # of sliding-window attention, which is plain attention for sequences that fit in it
    eps: float
    tied: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return group_layers(
            [layer.attention for layer in self.layers],
            frozenset(i for i, layer in enumerate(self.layers) if not layer.rotates),
        )

    @property
    def attention(self) -> AttentionSpec:
        """The attention of all layers, for calibration and conversion, which take only models whose layers share it."""
        if len(self.cache_groups) > 1:
            raise UserError("This model's layers differ in their attention, so it runs only with --kv-cache exact.")
        return self.cache_groups[0].attention

    @property
    def heads(self) -> Heads:
        return self.attention.heads

    @property
    def selector(self) -> Selector | None:
        """How the first layer that has experts chooses them. None for a dense model."""
        return next((layer.selector for layer in self.layers if layer.selector), None)

    @property
    def max_length(self) -> int:
        return min(self.max_positions, self.window or self.max_positions)

    def longest_sequence(self, max_model_len: int | None) -> int:
        """The context to serve, given the operator's limit. Raises UserError if the model can't reach that."""
        if max_model_len is None or max_model_len <= self.max_length:
            return max_model_len or self.max_length
        if max_model_len <= self.max_positions:
            raise UserError(
                f"Sliding-window attention is not supported, so --max-model-len can't pass the window, {self.window}."
            )
        raise UserError(f"--max-model-len is {max_model_len}, but this model has only {self.max_positions} positions.")
