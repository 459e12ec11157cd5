"""Everything about a model that its weights don't say: a list of layers, which may differ, and what surrounds them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from aquaserve.kernels.layout import Activation, Heads, Recurrence, Selector
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.kv_cache.placement import Placement, place
from aquaserve.kv_cache.spec import AttentionSpec, CacheGroup, RecurrentGroup, group_layers
from aquaserve.models.quantization.scheme import Scheme
from aquaserve.parallel.share import WHOLE, Share
from aquaserve.system.errors import UserError


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: how it mixes tokens, and how its feed-forward chooses experts if it has any."""

    mixer: AttentionSpec | Recurrence
    qk_norm: Literal["head", "layer"] | None = None  # over what width queries and keys are normalized
    selector: Selector | None = None
    rotates: bool = True  # it applies RoPE
    rope_gain: float = 1.0  # on the rotated part of queries and keys. The heads' scale has its square.
    norms: Literal["inputs", "outputs", "both"] = "inputs"  # of the mixer and of the feed-forward
    gates_output: bool = False  # attention's output is multiplied by the sigmoid of a second half of each query
    learned_sinks: bool = False  # each head's softmax has one more score, which has no value


@dataclass(frozen=True)
class ModelSpec:
    """A decoder-only model."""

    family: str
    layers: tuple[LayerSpec, ...]
    hidden: int
    vocab: int
    dtype: torch.dtype  # of the weights that are not quantized
    max_positions: int
    window: int | None  # of its sliding-window layers
    eps: float
    tied: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # as Heads.softcap
    routed_scale: float = 1.0  # on the routed experts' output
    activation: Activation = Activation.SILU  # of the feed-forward layers
    gain_offset: float = 0.0  # added to each norm's weight
    unread: tuple[str, ...] = ()  # the starts of the names of tensors that serving has no use for
    window_limit: str = ""  # why no sequence may pass the window, if none may
    quantization: Scheme | None = None
    whole_experts: bool = False  # workers each have some of the routed experts, and not some of the width of all

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return group_layers(
            [layer.mixer for layer in self.layers],
            frozenset(i for i, layer in enumerate(self.layers) if not layer.rotates),
        )

    @property
    def cached_layers(self) -> list[int]:
        """The layers that attend, in the order of a bundle's codes."""
        return [layer for group in self.cache_groups for layer in group.layers]

    @property
    def recurrence(self) -> Recurrence | None:
        return next((layer.mixer for layer in self.layers if isinstance(layer.mixer, Recurrence)), None)

    def attention_of(self, layer: int) -> AttentionSpec:
        mixer = self.layers[layer].mixer
        assert isinstance(mixer, AttentionSpec)
        return mixer

    @property
    def heads(self) -> Heads:
        """The heads of the first layer that attends. In every family the others have as many, of the same size."""
        return self.cache_groups[0].attention.heads

    @property
    def selector(self) -> Selector | None:
        """How the first layer that has experts chooses them. None for a dense model."""
        return next((layer.selector for layer in self.layers if layer.selector), None)

    def check_workers(self, workers: int) -> None:
        """Raises UserError unless so many workers can share the model."""
        groups, shape, selector = {(self.heads.queries, self.heads.kv): "attention"}, self.recurrence, self.selector
        groups |= {(shape.heads, shape.key_heads): "recurrent"} if shape else {}
        experts = selector.experts if selector and (selector.by_norm or self.whole_experts) else 0
        sizes = range(1, min(self.heads.queries, experts or self.heads.queries) + 1)
        fitting = [size for size in sizes if all(Share(0, size).divides(*group) for group in groups)]
        if workers not in fitting:
            parts = [f"{heads} {kind} heads with {keys} of keys" for (heads, keys), kind in groups.items()]
            raise UserError(
                f"--tensor-parallel-size {workers} doesn't divide this model, which has "
                f"{' and '.join(parts + [f'{experts} experts'] * bool(experts))}. "
                f"These sizes do: {', '.join(map(str, fitting))}."
            )

    def place(self, mode: str, bundle: Bundle | None, share: Share = WHOLE) -> Placement:
        """How one worker's `share` of this model's pages and states is cut into blocks, in a mode."""
        shape, groups = self.recurrence, self.for_bundle(bundle, mode).cache_groups
        layers = tuple(i for i, layer in enumerate(self.layers) if layer.mixer == shape)
        return place(mode, groups, bundle, RecurrentGroup(shape, layers) if shape else None, share)

    def within_window(self, reason: str) -> "ModelSpec":
        """The same model for sequences that fit in its window, to which a window makes no difference."""

        def plain(layer: LayerSpec) -> LayerSpec:
            if isinstance(mixer := layer.mixer, AttentionSpec):
                return replace(layer, mixer=replace(mixer, heads=replace(mixer.heads, window=0)))
            return layer

        return replace(self, layers=tuple(map(plain, self.layers)), window_limit=reason)

    def for_bundle(self, bundle: Bundle | None, mode: str) -> "ModelSpec":
        """The model as a bundle has it. An older one predicts layers with a window from those without."""
        if bundle and mode != "exact" and len(bundle.chains) < len(self.cache_groups):
            return self.within_window("Its bundle was made for no more: run `aquaserve calibrate` again")
        return self

    @property
    def max_length(self) -> int:
        return min(self.max_positions, self.window) if self.window and self.window_limit else self.max_positions

    def longest_sequence(self, max_model_len: int | None) -> int:
        """The context to serve, given the operator's limit. Raises UserError if the model can't reach that."""
        if max_model_len is None or max_model_len <= self.max_length:
            return max_model_len or self.max_length
        if max_model_len <= self.max_positions:
            raise UserError(f"--max-model-len can't pass the sliding window, {self.window}. {self.window_limit}.")
        raise UserError(f"--max-model-len is {max_model_len}, but this model has only {self.max_positions} positions.")
