"""What a decoder is handed to reach earlier tokens: the paged cache when it serves, and plain tensors otherwise."""

from typing import Protocol

from torch import Tensor

from aquaserve.kernels.layout import RecurrentWeights


class Context(Protocol):
    """Mixes a step's tokens with each other and with the earlier ones, in one of a model's layers."""

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sink_bias: Tensor | None = None) -> Tensor:
        """From [T, H·D], [T, C] and [T, C], before RoPE, to [T, H·D]. `sink_bias` is the learned sinks, negated."""

    def recurrence(self, layer: int, x: Tensor, gates: Tensor, weights: RecurrentWeights) -> Tensor:
        """From queries, keys and values before their convolution, to y. `layout.Recurrence` has the maths."""
