"""Arranges weights and codes as the C++ kernels read them. csrc/kernels.h describes the layouts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.cpu._native import PANEL, RUN
from aquaserve.kernels.cpu.memory import BumpAllocator
from aquaserve.kernels.cpu.pack12 import pack12
from aquaserve.kernels.layout import HOT_STEPS, Code, HotCode, LayerCode, Matrix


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
    weight: Tensor, bias: Tensor | None, allocator: BumpAllocator, *, gated: bool, pairs: bool
) -> PackedMatrix:
    """Lays weights out in panels: in 12 bits if they suit, or else with inputs in `pairs` for bf16 dot products."""
    outputs, inputs = weight.shape[-2:]
    panels = _panels(weight.detach().reshape(-1, outputs, inputs), gated)
    bias = None if bias is None else _panels(bias.float().view(1, -1, 1), gated).flatten().clone()
    described = bias, outputs // (1 + gated), inputs, gated
    if weight.dtype == torch.bfloat16 and (found := pack12(panels)):
        words, *rest = map(allocator.copy, found)
        return PackedMatrix(words.view(weight.dtype), *described, *rest)
    if pairs:
        panels = (F.pad(panels, (0, 1)) if inputs % 2 else panels).contiguous().view(torch.int32)
    return PackedMatrix(allocator.copy(panels.mT).view(weight.dtype), *described)


class PackedCode:
    """A Code whose matrices are fp32 left operands, as csrc/gemm.h takes them."""

    def __init__(self, code: Code) -> None:
        self.predict, self.analyse, self.synthesize = (
            _pad_rows(m.float(), RUN).unflatten(0, (-(-len(m) // RUN), RUN)).mT.contiguous()
            for m in (code.predict, code.analyse, code.synthesize)
        )
        self.mean, self.grids = code.mean.contiguous(), code.grids.float().contiguous()
        self.widths, self.starts = code.widths.contiguous(), code.starts()
        self.inputs, self.offset = len(code.predict), code.offset


@dataclass(frozen=True)
class PackedLayerCode(LayerCode):
    """A LayerCode with both its codes packed for the C++ kernels."""

    packed_keys: PackedCode
    packed_values: PackedCode


@dataclass(frozen=True)
class PackedHotCode(HotCode):
    """A HotCode with its steps, and the keys' matrices transposed, for the C++ kernels."""

    key_step: float
    value_step: float
    from_keys: Tensor
    from_queries: Tensor


def add_cpu_operands(code: HotCode) -> PackedHotCode:
    keys, steps = code.keys, (HOT_STEPS[code.keys.width], HOT_STEPS[code.values.width])
    from_keys, from_queries = _pad_rows(keys.analyse.float(), RUN).mT.contiguous(), keys.synthesize.mT.contiguous()
    return PackedHotCode(code.layer, keys, code.values, code.mean, code.places, *steps, from_keys, from_queries)
