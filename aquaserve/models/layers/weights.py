"""Takes a decoder's tensors by name, checks their shapes and hands them to a back end."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Matrix
from aquaserve.kernels.quantized import Grid, QuantizedWeight, Weight, can_join, join, nearest
from aquaserve.models.quantization.formats import UNREAD, Formats
from aquaserve.models.quantization.part import ALL, Index, Part, StoredWeight, chained, in_columns, pick
from aquaserve.models.quantization.roles import form_at_load
from aquaserve.models.spec import ModelSpec
from aquaserve.parallel.share import Share
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

T = TypeVar("T")
Shape = tuple[int | None, ...]  # None matches any size
Outputs = tuple[int, Index]  # how many a linear layer has, and which of them this worker computes


class Stored(NamedTuple):
    """A weight that has been found, and not read."""

    name: str
    weight: Tensor | StoredWeight

    @property
    def order(self) -> Tensor | None:
        return self.weight.described.order if isinstance(self.weight, StoredWeight) else None


def fused(*parts: tuple[int, range | Tensor]) -> tuple[int, Tensor]:
    """The outputs of one linear layer that stands for several."""
    return sum(count for count, _ in parts), chained(*parts)


def of_heads(share: Share, heads: int, size: int) -> tuple[int, range]:
    """The outputs for so many heads of this size."""
    own = share.heads(heads)
    return heads * size, range(own.start * size, own.stop * size)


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
    """Loads one worker's share of a checkpoint's tensors by name, and tracks those that nothing has used."""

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
        self.share = backend.peers.share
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

    def open(self, name: str, shape: Shape, *, transposed: bool = False) -> Stored:
        """Finds a weight and checks its shape, and reads none of it yet. In 16 bits it may be stored `transposed`."""
        if (formats := self._formats) and name in formats:
            weight: Tensor | StoredWeight = formats[name]
        else:
            tensor = self._read(name)
            if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
                lacks = "it has no scales" if formats else "config.json has no quantization_config"
                raise UserError(f"{name} holds {tensor.dtype}, but {lacks}.")
            weight = tensor.mT if transposed and tensor.dim() > 1 else tensor
        _check_shape(name, weight.shape, shape)
        return Stored(name, weight)

    def take(self, name: str, shape: Shape, dtype: torch.dtype | None = None, first: Index = None) -> Tensor:
        """Loads a tensor unquantized, or these places of its `first` dimension."""
        found = self.open(name, shape).weight
        return pick(found.read().dense() if isinstance(found, StoredWeight) else found, 0, first).to(
            dtype or self.dtype
        )

    def load(self, stored: Stored, part: Part = ALL) -> Weight:
        """Reads a part of a weight [..., outputs, inputs], quantized if it is to be."""
        (name, weight), scheme, own = stored, self.spec.quantization, part.columns
        if isinstance(weight, StoredWeight):
            return weight.read(part)
        if not (scheme and (form := form_at_load(scheme, name))):
            return pick(part.rows_of(weight), -1, own).to(self.dtype).contiguous()
        # Whole groups are rounded, so that the result doesn't depend on the number of workers.
        group = form[1] or weight.shape[-1]
        first = own.start // group * group if own else 0
        groups = part.rows_of(weight)[..., first : own.stop + -own.stop % group if own else None]
        rounded = replace(
            nearest(groups.to(self.backend.device), *form), dtype=self.dtype, fp8_inputs=scheme.fp8_inputs
        )
        if not own:
            return rounded
        own = range(own.start - first, own.stop - first)
        return in_columns(rounded, own, pick(rounded.codes, -1, own))

    def weight(self, name: str, shape: Shape, part: Part = ALL) -> Weight:
        return self.load(self.open(name, shape), part)

    def own(self, index: T) -> T | None:
        """This worker's `index`, or for the only worker None, which spares a copy."""
        return index if self.share.workers > 1 else None

    def skip(self, prefix: str) -> None:
        """Notes that the tensors whose names begin so are other workers'."""
        self.unused = {name for name in self.unused if not name.startswith(prefix)}

    def output_bias(self, name: str, shape: Shape) -> Tensor | None:
        """Loads the bias, if there is one, of a product that is summed over the workers. Only the leader adds it."""
        bias = self.take(name, shape) if name in self else None
        return None if self.share.rank else bias

    def mixer_output(self, name: str, inputs: int, own: range) -> tuple[Weight, Tensor | None, bool]:
        """Loads the columns of an output projection for this worker's inputs, and its bias.

        Columns in an order of their own don't split by head. The last result then says that it takes all the inputs.
        """
        weight = self.weight(f"{name}.weight", (self.spec.hidden, inputs), Part(columns=self.own(own)))
        return weight, self.output_bias(f"{name}.bias", (self.spec.hidden,)), weight.shape[1] > len(own)

    def fp32(self, name: str, shape: Shape, first: Index = None) -> Tensor:
        """Loads a small tensor onto the device, with all the precision that it has."""
        return self.take(name, shape, torch.float32, first).to(self.backend.device, copy=True)

    def gain(self, name: str, width: int, own: Index = None, *, offset: bool = True) -> Tensor:
        """Loads a norm's weight onto the device, in the activations' dtype, with the model's `offset` if it has one."""
        gain = self.take(f"{name}.weight", (width,), None, own)
        if offset and self.spec.gain_offset:
            gain = gain.float() + self.spec.gain_offset
        return gain.to(self.backend.device, self.backend.activation_dtype(self.dtype), copy=True)

    def linear(self, parts: Mapping[str, Outputs], inputs: int) -> tuple[Weight, Tensor | None]:
        """Loads linear layers, by their names, as one weight and bias."""
        weights = [self.weight(f"{name}.weight", (n, inputs), Part(self.own(own))) for name, (n, own) in parts.items()]
        bias = None
        if any(f"{name}.bias" in self for name in parts):
            bias = torch.cat([self.take(f"{name}.bias", (n,), None, own) for name, (n, own) in parts.items()])
        return joined(weights), bias

    def matrix(
        self, parts: Mapping[str, Outputs], inputs: int, *, arrange: Callable[[Tensor], Tensor] | None = None
    ) -> Matrix:
        """Loads linear layers and packs them as one, after `arrange` has reordered its outputs."""
        weight, bias = self.linear(parts, inputs)
        if arrange:
            weight = weight.arrange_outputs(arrange) if isinstance(weight, QuantizedWeight) else arrange(weight)
            bias = None if bias is None else arrange(bias)
        return self.pack(weight, bias)

    def table(self, name: str, rows: Outputs, width: int) -> Matrix:
        """Loads an embedding. Of quantized ones, a back end looks up only int8 in its own order."""
        weight = self.weight(f"{name}.weight", (rows[0], width), Part(rows[1]))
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
