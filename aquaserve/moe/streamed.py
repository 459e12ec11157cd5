"""A model that is read from disk a layer at a time, so that its size doesn't matter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aquaserve.kernels.choose import best_device, fastest_dtype
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.decoder import Decoder, Layer
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.layers.weights import Weights
from aquaserve.models.spec import ModelSpec
from aquaserve.moe.parallel import Item, Result, parallel_map

LAYERS = "model.layers."


class StreamedModel:
    """Loads and runs one layer at a time, on a list of residual streams: [length, hidden] for each row of tokens."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Tensor], length: int) -> None:
        self.spec, self.tensors, self.length, self.device = spec, tensors, length, best_device()
        self.dtype = fastest_dtype(self.device)
        self.ops = ReferenceBackend(self.device, self.dtype)
        self.attention = CachelessAttention(spec, torch.arange(length, device=self.device))

    def layer(self, index: int) -> Layer:
        return Layer(index, self.spec, Weights(self.tensors, self.ops, self.spec.dtype))

    def embedding_and_head(self) -> Decoder:
        """The embedding and the head: a decoder with no layers."""
        spec = replace(self.spec, layers=(), dtype=self.dtype)
        return Decoder(spec, {name: self.tensors[name] for name in self.tensors if LAYERS not in name}, self.ops)

    def embed(self, rows: Tensor) -> list[Tensor]:
        return list(map(self.embedding_and_head().embed, rows.to(self.device)))

    def advance(self, layer: Layer, streams: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Runs one layer. Returns each row's feed-forward input, and each row's stream after the layer."""

        def one(stream: Tensor) -> tuple[Tensor, Tensor]:
            x, residual = layer.attend(stream, self.attention)
            return x, layer.feed_forward(x, residual, self.spec.residual_scale)

        both = self.map_rows(one, streams)
        return [x for x, _ in both], [stream for _, stream in both]

    def map_rows(self, work: Callable[[Item], Result], rows: Sequence[Item]) -> list[Result]:
        # An expert layer keeps a few activations for each of a token's experts, a few times as wide as the stream.
        active = self.spec.selector.active if self.spec.selector else 1
        return parallel_map(work, rows, self.device, 64 * active * self.length * self.spec.hidden)
