"""Arranges weights and codes as the C++ kernels read them. csrc/kernels.h describes the layouts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.cpu._native import INPUT_NORM, PANEL, RUN
from aquaserve.kernels.cpu.memory import BumpAllocator
from aquaserve.kernels.cpu.pack12 import pack12
from aquaserve.kernels.layout import Code, HotCode, LayerCode, Matrix

_WEIGHT_NORM = 0.98 * 2**31 / INPUT_NORM  # so that a dot product fits an int32, with room for rounding


def _pad_rows(x: Tensor, multiple: int) -> Tensor:
    short = -x.shape[-2] % multiple
    return F.pad(x, (0, 0, 0, short)) if short else x


def _panels(weight: Tensor, gated: bool) -> Tensor:
    """Cuts [E, outputs, inputs] into panels, [E, panels, PANEL, inputs]."""
    if not gated:
        return _pad_rows(weight, PANEL).unflatten(1, (-1, PANEL))
    return torch.cat([_pad_rows(half, PANEL // 2).unflatten(1, (-1, PANEL // 2)) for half in weight.chunk(2, 1)], 2)


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """A matrix in panels. If it is held in 12 bits, it has these fields of Packed12 too."""

    scales: Tensor | None = None
    escape_starts: Tensor | None = None
    escapes: Tensor | None = None


def pack_matrix(
    weight: Tensor, bias: Tensor | None, allocator: BumpAllocator | None, *, gated: bool, pairs: bool
) -> PackedMatrix:
    """Lays weights out in panels: in 12 bits if they suit, or else with inputs in `pairs` for bf16 dot products.

    With no `allocator` they are to be used once, so they stay in 16 bits, in memory that is freed with them.
    """
    outputs, inputs = weight.shape[-2:]
    panels = _panels(weight.detach().reshape(-1, outputs, inputs), gated)
    bias = None if bias is None else _panels(bias.float().view(1, -1, 1), gated).flatten().clone()
    described = bias, outputs // (1 + gated), inputs, gated
    if allocator and weight.dtype == torch.bfloat16 and (found := pack12(panels)):
        words, *rest = map(allocator.copy, found)
        return PackedMatrix(words.view(weight.dtype), *described, *rest)
    if pairs:
        panels = (F.pad(panels, (0, 1)) if inputs % 2 else panels).contiguous().view(torch.int32)
    data = allocator.copy(panels.mT) if allocator else panels.mT.clone(memory_format=torch.contiguous_format)
    return PackedMatrix(data.view(weight.dtype), *described)


def _left_operand(words: Tensor) -> Tensor:
    """From [depth, rows] to the layout of csrc/gemm.h."""
    return _pad_rows(words, RUN).unflatten(0, (-(-len(words) // RUN), RUN)).mT.contiguous()


class IntegerMatrix:
    """A matrix [inputs, outputs] in int16, as csrc/integer.h takes it.

    Each input is weighted by how much it adds to the outputs, so that a few huge channels don't take all the bits.
    """

    def __init__(self, matrix: Tensor) -> None:
        matrix = matrix.float()
        self.balance = (matrix / matrix.norm(dim=0).clamp(min=1e-30)).norm(dim=1)
        matrix = _pad_rows(matrix / self.balance.clamp(min=1e-30)[:, None], 2)
        largest = matrix.abs().amax(0) if len(matrix) else matrix.sum(0)
        self.units = torch.maximum(matrix.norm(dim=0) / _WEIGHT_NORM, largest / 32767).clamp(min=1e-30)
        low, high = (matrix / self.units).round().int().unflatten(0, (len(matrix) // 2, 2)).unbind(1)
        self.words = _left_operand(low & 0xFFFF | high << 16)


class PackedCode:
    """A Code whose matrices are left operands: in int16 to decode with, and in fp32 to analyse."""

    def __init__(self, code: Code) -> None:
        self.predict, self.synthesize = IntegerMatrix(code.predict), IntegerMatrix(code.synthesize)
        self.analyse = _left_operand(code.analyse.float())
        self.mean, self.grids = code.mean.contiguous(), code.grids.float().contiguous()
        self.widths, self.starts, self.offset = code.widths.contiguous(), code.starts(), code.offset


@dataclass(frozen=True)
class PackedLayerCode(LayerCode):
    """A LayerCode with both its codes packed for the C++ kernels."""

    packed_keys: PackedCode
    packed_values: PackedCode


@dataclass(frozen=True)
class PackedHotCode(HotCode):
    """A HotCode with its steps, and the keys' matrices transposed, for the C++ kernels."""

    key_steps: Tensor
    value_steps: Tensor
    from_keys: Tensor
    from_queries: Tensor


def add_cpu_operands(code: HotCode) -> PackedHotCode:
    keys, steps = code.keys, (code.keys.steps(), code.values.steps())
    from_keys, from_queries = _pad_rows(keys.analyse.float(), RUN).mT.contiguous(), keys.synthesize.mT.contiguous()
    return PackedHotCode(code.layer, keys, code.values, code.mean, code.places, *steps, from_keys, from_queries)
