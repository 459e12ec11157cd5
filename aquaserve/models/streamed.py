"""A decoder that reads each layer from disk when its turn comes, so that the model's size doesn't matter."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.models.decoder import Decoder, Layer
from aquaserve.models.layers.weights import Weights
from aquaserve.models.spec import ModelSpec

LAYERS = "model.layers."


class _Subset(Mapping[str, Tensor]):
    """Some of a checkpoint's tensors, which are still read only when asked for."""

    def __init__(self, tensors: Mapping[str, Tensor], names: set[str]) -> None:
        self._tensors, self._names = tensors, names

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class StreamedDecoder:
    """Loads a model's parts one at a time. Each is freed when its caller drops it."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Tensor], ops: Backend) -> None:
        self.spec, self.tensors, self.ops = spec, tensors, ops

    def _names(self, layer: int) -> set[str]:
        return {name for name in self.tensors if name.startswith(f"{LAYERS}{layer}.")}

    def layer(self, index: int) -> Layer:
        weights = Weights(_Subset(self.tensors, self._names(index)), self.ops, self.spec, brief=True)
        layer = Layer(index, self.spec, weights)
        weights.refuse_unused()
        return layer

    def embedding_and_head(self) -> Decoder:
        """A decoder with no layers."""
        names = set(self.tensors).difference(*map(self._names, range(len(self.spec.layers))))
        return Decoder(replace(self.spec, layers=()), _Subset(self.tensors, names), self.ops)
