"""Weights of 8 or 4 bits: the one form that every checkpoint's format is read into, and its plain packing.

weight[o, j] = (value(codes[o, j]) − zeros[o, g]) · scales[o, g]        g = j // group
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.layout import Activation, Matrix

SMALLEST_GROUP = 16  # every group is a multiple of it, or a whole row
_AT_ONCE = 1 << 22  # weights that are rounded at a time, since that takes 4 bytes for each
_FP4 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


class Grid(IntEnum):
    """What value a code stands for."""

    INT8 = 0  # the code less 128
    INT4 = 1  # the code less 8
    FP4 = 2  # E2M1
    FP8 = 3  # E4M3, with no infinities

    @property
    def bits(self) -> int:
        return 8 if self in (Grid.INT8, Grid.FP8) else 4

    def values(self, codes: Tensor) -> Tensor:
        """The fp32 values of uint8 codes."""
        if self == Grid.FP8:
            return codes.view(torch.float8_e4m3fn).float()
        if self == Grid.FP4:
            return torch.tensor([*_FP4, *(-value for value in _FP4)], device=codes.device)[codes.int()]
        return codes.float().sub_(1 << self.bits - 1)


def split_nibbles(packed: Tensor) -> Tensor:
    """From uint8 [..., n] to [..., 2n]. A byte's low half comes first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


@dataclass(frozen=True)
class QuantizedWeight:
    """A linear layer's weight, or those of E experts, with a byte for each code. The last group may be short."""

    grid: Grid
    codes: Tensor  # uint8 [..., outputs, columns]
    scales: Tensor  # fp32 [..., outputs, groups]
    group: int
    dtype: torch.dtype  # of the model
    zeros: Tensor | None = None  # as `scales`
    order: Tensor | None = None  # int32 [..., columns]: the input that each column multiplies, if not its own
    spare_inputs: int = 0  # that `order` leaves out
    fp8_inputs: bool = False  # it was made to take its inputs in FP8 too, which a back end may or may not do

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] + self.spare_inputs

    def __len__(self) -> int:
        return len(self.codes)

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        weight = self.grid.values(self.codes)
        for factors, apply in ((self.zeros, weight.sub_), (self.scales, weight.mul_)):
            if factors is not None:
                apply(factors.repeat_interleave(self.group, -1)[..., : weight.shape[-1]])
        if self.order is not None:
            places = self.order.to(weight.device, torch.int64)[..., None, :].expand_as(weight)
            weight = weight.new_zeros(self.shape).scatter_(-1, places, weight)
        return weight.to(dtype or self.dtype)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Applies a function that moves whole rows about, or moves them to a device."""
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)

    def arrange_outputs(self, arrange: Callable[[Tensor], Tensor]) -> Self:
        """What `arrange` does to a weight's rows: it may reorder them, scale them and add rows of zeros."""
        numbers = torch.arange(len(self), dtype=torch.float64)
        factors = arrange(torch.ones_like(numbers))
        rows = (arrange(numbers) / factors).nan_to_num().round().long().to(self.codes.device)
        moved = self.map_rows(lambda part: part[rows])
        return replace(moved, scales=moved.scales * factors.to(moved.scales)[:, None])

    def with_inputs_at(self, places: Tensor, inputs: int) -> Self:
        """The same weight, for when its inputs lie at these `places` among so many."""
        if len(places) == inputs and places.equal(torch.arange(inputs)):
            return self
        order = places if self.order is None else places[self.order.cpu()]
        return replace(self, order=order.int(), spare_inputs=inputs - self.codes.shape[-1])

    def in_even_groups(self, largest: int) -> Self:
        """The same weight in whole groups, of a power of two up to `largest`. Columns are padded to a multiple of 32.

        The padding must meet inputs of 0.
        """
        columns, whole_rows = self.codes.shape[-1], self.scales.shape[-1] == 1
        padded = columns + -columns % 32
        group = math.gcd(0 if whole_rows else self.group, padded, largest)
        old = (torch.arange(0, padded, group) // self.group).clamp(max=self.scales.shape[-1] - 1).to(self.codes.device)
        codes = F.pad(self.codes, (0, padded - columns)) if padded > columns else self.codes
        zeros = None if self.zeros is None else self.zeros[..., old]
        return replace(self, codes=codes, scales=self.scales[..., old], zeros=zeros, group=group)

    def split_scales(self) -> tuple[Tensor, Tensor]:
        """The scales as each output's unit, fp32 [..., outputs], and each group's share of that in fp16.

        A unit is a power of two, so scales that were stored in 16 bits lose nothing. Or it is a row's only scale.
        """
        largest = self.scales.abs().amax(-1)
        units = torch.where(largest == self.scales.abs().amin(-1), largest, largest.log2().ceil().exp2())
        return units, (self.scales / units.clamp(min=1e-37)[..., None]).half()


def can_join(parts: Sequence[QuantizedWeight]) -> bool:
    """Whether the parts can be the outputs of one layer."""

    def form(part: QuantizedWeight) -> tuple[object, ...]:
        return part.grid, part.group, None if part.order is None else part.order.tolist()

    return all(form(part) == form(parts[0]) for part in parts[1:])


def join(parts: Sequence[QuantizedWeight], *, as_experts: bool = False) -> QuantizedWeight:
    """Puts weights' outputs one after another, or stacks the weights as experts, which may differ in their order."""
    combine = torch.stack if as_experts else torch.cat
    codes, scales = combine([part.codes for part in parts]), combine([part.scales for part in parts])
    zeros, order = None, parts[0].order
    if any(part.zeros is not None for part in parts):
        zeros = combine([torch.zeros_like(part.scales) if part.zeros is None else part.zeros for part in parts])
    if as_experts and any(part.order is not None for part in parts):
        own = torch.arange(codes.shape[-1], dtype=torch.int32)
        order = torch.stack([own if part.order is None else part.order for part in parts])
    return replace(parts[0], codes=codes, scales=scales, zeros=zeros, order=order)


def nearest(weight: Tensor, grid: Grid, group: int = 0) -> QuantizedWeight:
    """Rounds each weight to the nearest value of a grid other than FP4. With no `group` a row has one scale."""
    columns = weight.shape[-1]
    group = group or columns
    if weight.numel() > _AT_ONCE and len(weight) > 1:
        parts = [nearest(part, grid, group) for part in weight.split(max(1, _AT_ONCE // weight[0].numel()))]
        return join(parts)
    groups = F.pad(weight, (0, -columns % group)).unflatten(-1, (-1, group)).to(torch.float32, copy=True)
    low, high = groups.amin(-1), groups.amax(-1)
    half = 1 << grid.bits - 1
    # An integer grid reaches one step further below 0, so the weight of the largest size is put there.
    scales = torch.maximum(high, -low) / 448 if grid == Grid.FP8 else torch.where(high > -low, high, low) / -half
    groups /= torch.where(scales == 0, 1, scales)[..., None]
    if grid == Grid.FP8:
        codes = groups.clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = groups.round_().clamp_(max=half - 1).add_(half).to(torch.uint8)
    return QuantizedWeight(grid, codes.flatten(-2)[..., :columns], scales, group, weight.dtype)


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix(Matrix):
    """A QuantizedWeight on its device, in even groups. `data` is uint8 [..., outputs, bytes], of codes or pairs."""

    grid: Grid
    group: int
    model_dtype: torch.dtype
    columns: int  # without the padding
    units: Tensor  # fp32 [..., outputs]
    scales: Tensor | None  # fp16 [..., outputs, groups], in units. None if they are all 1.
    zeros: Tensor | None  # fp16, as `scales`
    order: Tensor | None
    fp8_inputs: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.model_dtype

    def unpacked(self, rows: Tensor | slice = slice(None)) -> QuantizedWeight:
        """The weights of some of a dense layer's outputs, or of some experts."""
        codes, units = self.data[rows], self.units[rows][..., None]
        codes = (split_nibbles(codes) if self.grid.bits == 4 else codes)[..., : self.columns]
        scales, group = (units, self.columns) if self.scales is None else (units * self.scales[rows], self.group)
        zeros = None if self.zeros is None else self.zeros[rows].float()
        order = self.order[rows] if self.order is not None and self.order.dim() > 1 else self.order
        return QuantizedWeight(self.grid, codes, scales, group, self.dtype, zeros, order, self.inputs - self.columns)


def pack_rows(weight: QuantizedWeight, bias: Tensor | None, gated: bool, device: torch.device) -> QuantizedMatrix:
    weight = weight.map_rows(lambda part: part.to(device))
    even, (outputs, inputs) = weight.in_even_groups(256), weight.shape[-2:]
    units, scales = even.split_scales()
    plain = weight.scales.shape[-1] == 1 and weight.zeros is None
    data = join_nibbles(even.codes) if weight.grid.bits == 4 else even.codes
    return QuantizedMatrix(
        data.contiguous(), bias, outputs // (1 + gated), inputs, gated, Activation.SILU,
        grid=weight.grid, group=even.group, model_dtype=weight.dtype, columns=weight.codes.shape[-1],
        units=(weight.scales[..., 0] if plain else units).contiguous(), scales=None if plain else scales.contiguous(),
        zeros=None if even.zeros is None else even.zeros.half().contiguous(),
        order=None if weight.order is None else weight.order.to(device).contiguous(), fp8_inputs=weight.fp8_inputs,
    )  # fmt: skip


Weight = Tensor | QuantizedWeight
