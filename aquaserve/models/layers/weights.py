"""Takes a decoder's tensors by name, checks their shapes and hands them to a back end."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Matrix
from aquaserve.kernels.quantized import Grid, QuantizedWeight, Weight, can_join, join, nearest
from aquaserve.models.quantization.formats import UNREAD, Formats
from aquaserve.models.quantization.roles import form_at_load
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

Shape = tuple[int | None, ...]  # None matches any size


@cache
def _warn_of_mixture() -> None:
    log.warning("Some layers that run as one product are quantized in different ways, so they are held unquantized.")


def joined(parts: Sequence[Weight], *, as_experts: bool = False) -> Weight:
    """Puts weights' outputs one after another, or stacks the weights as experts."""
    if len(parts) == 1 and not as_experts:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    alike = can_join([replace(part, order=None) for part in quantized] if as_experts else quantized)
    if len(quantized) == len(parts) and alike:
        return join(quantized, as_experts=as_experts)
    if quantized:
        _warn_of_mixture()
    return (torch.stack if as_experts else torch.cat)(
        [unquantized(part).cpu() if quantized else unquantized(part) for part in parts]
    )


def unquantized(weight: Weight) -> Tensor:
    return weight.dense() if isinstance(weight, QuantizedWeight) else weight


def _check_shape(name: str, found: Sequence[int], shape: Shape) -> None:
    if len(found) != len(shape) or any(n not in (None, m) for n, m in zip(shape, found, strict=True)):
        expected = ", ".join(str(n or "any") for n in shape)
        raise UserError(f"{name} has the shape {list(found)}, but the config implies [{expected}].")


class Weights:
    """Loads a checkpoint's tensors by name for a back end, and tracks those that nothing has used."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        backend: Backend,
        spec: ModelSpec,
        dtype: torch.dtype | None = None,
        *,
        brief: bool = False,
    ) -> None:
        """`brief` weights are used once, and then dropped."""
        self.tensors, self.backend, self.spec, self.dtype = tensors, backend, spec, dtype or spec.dtype
        self.pack = backend.pack_briefly if brief else backend.pack
        self.unused = {name for name in tensors if not name.startswith(spec.unread)}

    @property
    def _formats(self) -> Formats | None:
        scheme = self.spec.quantization
        return Formats(self.tensors, self._read, scheme, self.dtype) if scheme else None

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in (self._formats or ())

    def _read(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise UserError(f"The checkpoint lacks the tensor {name}.")
        self.unused.discard(name)
        return self.tensors[name]

    def _stored(self, name: str, shape: Shape, *, transposed: bool = False) -> Weight:
        if (formats := self._formats) and name in formats:
            weight: Weight = formats[name]
        else:
            tensor = self._read(name)
            if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
                lacks = "it has no scales" if formats else "config.json has no quantization_config"
                raise UserError(f"{name} holds {tensor.dtype}, but {lacks}.")
            weight = tensor.mT.contiguous() if transposed and tensor.dim() > 1 else tensor
        _check_shape(name, weight.shape, shape)
        return weight

    def take(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        """Loads a tensor unquantized."""
        return unquantized(self._stored(name, shape)).to(dtype or self.dtype)

    def weight(self, name: str, shape: Shape, *, transposed: bool = False) -> Weight:
        """Loads a weight [..., outputs, inputs], quantized if it is to be. In 16 bits it may be stored `transposed`."""
        weight, scheme = self._stored(name, shape, transposed=transposed), self.spec.quantization
        if isinstance(weight, QuantizedWeight):
            return weight
        if not (scheme and (form := form_at_load(scheme, name))):
            return weight.to(self.dtype)
        return replace(nearest(weight.to(self.backend.device), *form), dtype=self.dtype, fp8_inputs=scheme.fp8_inputs)

    def fp32(self, name: str, shape: Shape) -> Tensor:
        """Loads a small tensor onto the device, with all the precision that it has."""
        return self.take(name, shape, torch.float32).to(self.backend.device, copy=True)

    def gain(self, name: str, width: int, *, offset: bool = True) -> Tensor:
        """Loads a norm's weight onto the device, in the activations' dtype, with the model's `offset` if it has one."""
        gain = self.take(f"{name}.weight", (width,))
        if offset and self.spec.gain_offset:
            gain = gain.float() + self.spec.gain_offset
        return gain.to(self.backend.device, self.backend.activation_dtype(self.dtype), copy=True)

    def linear(self, parts: Mapping[str, int | None], inputs: int | None) -> tuple[Weight, Tensor | None]:
        """Loads linear layers as one weight and bias. `parts` maps their names to their numbers of outputs."""
        weights = [self.weight(f"{name}.weight", (outputs, inputs)) for name, outputs in parts.items()]
        bias = None
        if any(f"{name}.bias" in self for name in parts):
            bias = torch.cat([self.take(f"{name}.bias", (len(w),)) for name, w in zip(parts, weights, strict=True)])
        return joined(weights), bias

    def matrix(
        self, parts: Mapping[str, int | None], inputs: int | None, *, arrange: Callable[[Tensor], Tensor] | None = None
    ) -> Matrix:
        """Loads linear layers and packs them as one, after `arrange` has reordered its outputs."""
        weight, bias = self.linear(parts, inputs)
        if arrange:
            weight = weight.arrange_outputs(arrange) if isinstance(weight, QuantizedWeight) else arrange(weight)
            bias = None if bias is None else arrange(bias)
        return self.pack(weight, bias)

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """Loads an embedding. Of quantized ones, a back end looks up only int8 in its own order."""
        weight = self.weight(f"{name}.weight", (rows, width))
        if isinstance(weight, QuantizedWeight) and (weight.grid != Grid.INT8 or weight.order is not None):
            weight = weight.dense()
        return self.pack(weight)

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return replace(self.pack(weight, bias, gated=True), activation=self.spec.activation)

    def _is_idle(self, name: str) -> bool:
        """Whether a tensor that nothing has loaded would change nothing. GPTQ gives layers biases of 0."""
        if self.spec.quantization and (
            UNREAD.fullmatch(name) or (name.endswith(".bias") and not self.tensors[name].any())
        ):
            return True
        return name.endswith("rotary_emb.inv_freq")

    def refuse_unused(self) -> None:
        """Raises UserError if a tensor was never loaded, since it belongs to a feature that the decoder lacks."""
        if left := sorted(name for name in self.unused if not self._is_idle(name)):
            raise UserError(f"The checkpoint has {len(left)} tensors that are not supported, such as {left[0]}.")
