"""Arranges weights and codes as the C++ kernels read them. csrc/kernels.h describes the layouts."""

from dataclasses import dataclass, replace
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.cpu._native import INPUT_NORM, PANEL, RUN
from aquaserve.kernels.cpu.memory import BumpAllocator
from aquaserve.kernels.cpu.pack12 import pack12
from aquaserve.kernels.layout import Activation, Code, HotCode, LayerCode, Matrix
from aquaserve.kernels.quantized import Grid, QuantizedWeight, nearest

_WEIGHT_NORM = 0.98 * 2**31 / INPUT_NORM  # so that a dot product fits an int32, with room for rounding
_LARGEST_GROUP = 128  # whose products of 8-bit codes with int16 inputs fit an int32
_FP8_GROUP = 64  # in which FP8 weights are rounded to int8, which adds about a twentieth to their squared error
_AT_ONCE = 1 << 20  # weights that are rearranged at a time, so that loading takes little more than the result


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
    """A matrix in panels. In 12 bits it has the fields of Packed12, and if quantized `scales` and those from `grid`."""

    scales: Tensor | None = None
    escape_starts: Tensor | None = None
    escapes: Tensor | None = None
    grid: Grid | None = None
    group: int = 0
    columns: int = 0
    has_zeros: bool = False
    order: Tensor | None = None


def _bias_panels(bias: Tensor | None, outputs: int, gated: bool) -> Tensor | None:
    return None if bias is None else _panels(bias.float().reshape(-1, outputs, 1), gated).flatten().clone()


def pack_matrix(
    weight: Tensor, bias: Tensor | None, allocator: BumpAllocator | None, *, gated: bool, pairs: bool
) -> PackedMatrix:
    """Lays weights out in panels: in 12 bits if they suit, or else with inputs in `pairs` for bf16 dot products.

    With no `allocator` they are to be used once, so they stay in 16 bits, in memory that is freed with them.
    """
    outputs, inputs = weight.shape[-2:]
    panels = _panels(weight.detach().reshape(-1, outputs, inputs), gated)
    described = _bias_panels(bias, outputs, gated), outputs // (1 + gated), inputs, gated, Activation.SILU
    if allocator and weight.dtype == torch.bfloat16 and (found := pack12(panels)):
        words, scales, starts, escapes = map(allocator.copy, found)
        return PackedMatrix(words.view(weight.dtype), *described, scales, starts, escapes)
    if pairs:
        panels = (F.pad(panels, (0, 1)) if inputs % 2 else panels).contiguous().view(torch.int32)
    data = allocator.copy(panels.mT) if allocator else panels.mT.clone(memory_format=torch.contiguous_format)
    return PackedMatrix(data.view(weight.dtype), *described)


def _integer_panels(weight: QuantizedWeight) -> tuple[QuantizedWeight, Tensor, Tensor]:
    """Lays out weights [panels, PANEL, columns]. Returns them as they are held, their int32 words, and their units."""
    if weight.grid == Grid.FP8:
        weight = nearest(weight.dense(torch.float32), Grid.INT8, _FP8_GROUP)
    weight = weight.in_even_groups(_LARGEST_GROUP)
    (units, scales), words = weight.split_scales(), weight.codes.contiguous().view(torch.int32)
    if weight.grid == Grid.INT8:
        words = words & ~0xFFFF00 | words >> 8 & 0xFF00 | words << 8 & 0xFF0000
    else:
        words = words[..., ::2] | words[..., 1::2] << 4
    halves = [scales] if weight.zeros is None else [scales, weight.zeros.half()]
    parts = [half.mT.flatten().view(torch.int32).view(len(words), -1, PANEL // 2) for half in halves]
    parts.append(words.mT.reshape(len(words), scales.shape[-1], -1))
    return weight, torch.cat(parts, 2).flatten(1), units / 2 if weight.grid == Grid.FP4 else units


def pack_quantized(
    weight: QuantizedWeight, bias: Tensor | None, allocator: BumpAllocator | None, *, gated: bool
) -> PackedMatrix:
    """Lays quantized weights out in panels. FP8, for which a CPU has no products, becomes int8."""
    (outputs, inputs), columns = weight.shape[-2:], weight.codes.shape[-1]
    experts = weight.codes.numel() // (outputs * columns)
    unordered = replace(weight, order=None, spare_inputs=0)
    panels = unordered.map_rows(lambda part: _panels(part.reshape(experts, outputs, -1), gated).flatten(0, 1))
    each, data, units = -(-_AT_ONCE // (PANEL * columns)), None, torch.empty(len(panels), PANEL)
    for first in range(0, len(panels), each):
        part = slice(first, first + each)
        held, words, units[part] = _integer_panels(panels.map_rows(itemgetter(part)))
        if data is None:
            data = (allocator.empty if allocator else torch.empty)((len(panels), words.shape[1]), dtype=torch.int32)
        data[part] = words
    assert data is not None
    order = None if weight.order is None else weight.order.expand(experts, columns).contiguous()
    return PackedMatrix(
        data.view(experts, -1, data.shape[1]).view(weight.dtype), _bias_panels(bias, outputs, gated),
        outputs // (1 + gated), inputs, gated, scales=units, grid=held.grid, group=held.group, columns=columns,
        has_zeros=held.zeros is not None, order=order,
    )  # fmt: skip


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
    from_keys = torch.stack([_left_operand(head) for head in keys.analyse.float()])
    from_queries = keys.synthesize.mT.contiguous()
    return PackedHotCode(
        code.layer, keys, code.values, code.mean, code.places, *steps, from_keys, from_queries, reach=code.reach
    )
