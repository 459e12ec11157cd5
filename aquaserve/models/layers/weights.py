"""Takes a decoder's tensors by name, checks their shapes and hands them to a back end."""

from collections.abc import Mapping

import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Matrix
from aquaserve.system.errors import UserError

Shape = tuple[int | None, ...]  # None matches any size


class Weights:
    """Loads a checkpoint's tensors by name for a back end, and tracks those that nothing has used."""

    def __init__(
        self, tensors: Mapping[str, Tensor], backend: Backend, dtype: torch.dtype, *, brief: bool = False
    ) -> None:
        """`brief` weights are used once, and then dropped."""
        self.tensors, self.backend, self.dtype = tensors, backend, dtype
        self.pack = backend.pack_briefly if brief else backend.pack
        self.unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, shape: Shape) -> Tensor:
        if name not in self:
            raise UserError(f"The checkpoint lacks the tensor {name}.")
        tensor = self.tensors[name]
        if tensor.dim() != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)):
            expected = ", ".join(str(n or "any") for n in shape)
            raise UserError(f"{name} has the shape {list(tensor.shape)}, but the config implies [{expected}].")
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise UserError(f"{name} holds {tensor.dtype}. Quantized weights are not supported.")
        self.unused.discard(name)
        return tensor.to(self.dtype)

    def gain(self, name: str, width: int) -> Tensor:
        """Loads a norm's weight onto the device, in the activations' dtype."""
        gain = self.take(f"{name}.weight", (width,))
        return gain.to(self.backend.device, self.backend.activation_dtype(self.dtype), copy=True)

    def matrix(self, parts: Mapping[str, int | None], inputs: int, *, gated: bool = False) -> Matrix:
        """Loads linear layers and fuses them into one. `parts` maps their names to their numbers of outputs."""
        weights = [self.take(f"{name}.weight", (outputs, inputs)) for name, outputs in parts.items()]
        bias = None
        if any(f"{name}.bias" in self for name in parts):
            bias = torch.cat([self.take(f"{name}.bias", (len(w),)) for name, w in zip(parts, weights, strict=True)])
        return self.pack(torch.cat(weights) if len(weights) > 1 else weights[0], bias, gated=gated)

    def refuse_unused(self) -> None:
        """Raises UserError if a tensor was never loaded, since it belongs to a feature that the decoder lacks."""
        if left := sorted(name for name in self.unused if not name.endswith("rotary_emb.inv_freq")):
            raise UserError(f"The checkpoint has {len(left)} tensors that are not supported, such as {left[0]}.")
