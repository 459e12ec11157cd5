"""A model that is read from disk a layer at a time, so that its size doesn't matter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aquaserve.kernels.choose import best_device, fastest_dtype
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.decoder import Decoder, Layer
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.spec import ModelSpec
from aquaserve.models.streamed import StreamedDecoder
from aquaserve.moe.parallel import Item, Result, parallel_map


class StreamedModel(StreamedDecoder):
    """Loads and runs one layer at a time, on a list of residual streams: [length, hidden] for each row of tokens."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Tensor], length: int) -> None:
        self.length, self.device = length, best_device()
        self.dtype = fastest_dtype(self.device)
        super().__init__(spec, tensors, ReferenceBackend(self.device, self.dtype))
        self.attention = CachelessAttention(spec, torch.arange(length, device=self.device))

    def embedding_and_head(self) -> Decoder:
        return StreamedDecoder(replace(self.spec, dtype=self.dtype), self.tensors, self.ops).embedding_and_head()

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
