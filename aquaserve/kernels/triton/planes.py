"""The scratch in which records are followed from layer to layer, and the codes in the form that acts on it.

A slot is four fp16 *planes* of [C, PAGE]. Tokens run along a row, as they do in a record and in the RoPE table.

    plane    0               1                 2              3
    holds    even layers'    odd layers'       odd layers'    even layers'
             keys            values            keys           values

So a layer never overwrites what it is predicted from, and the input of either predictor is one run of rows, if plane
0 is taken to follow plane 3. Two planes are free at any time. Residuals, grid points and the pages that attention reads
all live in those, and nothing else is allocated.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.config import paging
from aquaserve.kernels.layout import Code, Heads, LayerCode
from aquaserve.kernels.triton.arithmetic import dot
from aquaserve.kernels.triton.constants import PAGE, STRIP


def keys_plane(layer: int) -> int:
    return layer % 2 * 2


def values_plane(layer: int) -> int:
    return 3 - layer % 2 * 2


def scratch(slots: int, heads: Heads, device: torch.device) -> Tensor:
    return torch.empty(slots, 4, heads.width, paging.PAGE, dtype=torch.float16, device=device)


def states(scratch: Tensor, layer: int) -> tuple[Tensor, Tensor]:
    return scratch[:, keys_plane(layer)], scratch[:, values_plane(layer)]


def tile_rows(width: int) -> int:
    """The rows of a plane that one program computes. C is a multiple of it, and so is a Stage's padded N."""
    return 64 if width % 128 else 128


class Stage(NamedTuple):
    """A Code on the device, and the planes that it reads and writes. Padding has width 0, whose one grid point is 0."""

    mean: Tensor
    predict: Tensor
    analyse: Tensor
    synthesize: Tensor
    widths: Tensor
    starts: Tensor
    grids: Tensor
    offset: int
    components: int  # N before padding
    coded: int  # N and I, in strips
    predicted: int
    gain: float  # z · gain projects a residual on vectors of at most unit length, so it has the residual's range
    source: int  # the first plane of the predictor's input
    target: int
    spare: int


@dataclass(frozen=True)
class StagedCode(LayerCode):
    """A LayerCode in the form that the Triton kernels take."""

    stages: tuple[Stage, Stage]  # the keys', then the values'


def _stage(code: Code, device: torch.device, source: int, target: int, spare: int) -> Stage:
    (width, components), group = code.analyse.shape, code.grids.shape[1]
    if components > width or group > 2:
        raise ValueError(f"Cannot code {width} channels as {components} components in groups of {group}.")
    padding = -components % tile_rows(width)
    grids = code.grids.clone()
    grids[1] = 0

    def moved(x: Tensor, *pad: int) -> Tensor:
        return F.pad(x, pad or (0, 0)).contiguous().to(device)

    return Stage(
        mean=moved(code.mean),
        predict=moved(code.predict),
        analyse=moved(code.analyse, 0, padding),
        synthesize=moved(code.synthesize, 0, 0, 0, padding),
        widths=moved(code.widths, 0, padding // group),
        starts=moved(code.starts(), 0, padding // group),
        grids=moved(grids),
        offset=code.offset,
        components=components,
        coded=triton.cdiv(components, STRIP.value),
        predicted=len(code.predict) // STRIP.value,
        gain=1 / (max(code.analyse.float().norm(dim=0).tolist(), default=0.0) or 1.0),
        source=source,
        target=target,
        spare=spare,
    )


def pack_code(code: LayerCode, device: torch.device) -> StagedCode:
    old_keys, keys, values = keys_plane(code.layer - 1), keys_plane(code.layer), values_plane(code.layer)
    for_keys, source, width = code.keys, old_keys, len(code.keys.mean)
    if len(for_keys.predict) > width:  # it reads the last layer's values too, which lie before its keys
        for_keys, source = replace(for_keys, predict=for_keys.predict.roll(width, 0)), values_plane(code.layer - 1)
    stages = _stage(for_keys, device, source, keys, values), _stage(code.values, device, keys, values, old_keys)
    return StagedCode(code.layer, code.keys, code.values, stages)


def stages_of(code: LayerCode) -> tuple[Stage, Stage]:
    if not isinstance(code, StagedCode):
        raise TypeError("Triton's kernels take a code that their back end has packed.")
    return code.stages


@triton.jit
def find_plane(scratch: tl.tensor, slot: tl.tensor, plane: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return scratch + (slot.to(tl.int64) * 4 + plane) * (C * PAGE)


@triton.jit
def multiply(
    total: tl.tensor, matrix: tl.tensor, stride: tl.tensor, columns: tl.tensor,
    scratch: tl.tensor, slot: tl.tensor, plane: tl.tensor, strips: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total` + matrix[:n, columns]ᵀ @ the slot's n = `strips` · STRIP rows from `plane` on. `columns` is [rows, 1]."""
    k = tl.arange(0, STRIP)
    left = columns + k[None, :] * stride
    right = find_plane(scratch, slot, 0, C) + k[:, None] * PAGE + tl.arange(0, PAGE)[None, :]
    for strip in range(strips):
        a = tl.load(matrix + strip * STRIP * stride + left)
        total = dot(a, tl.load(right + (plane * (C // STRIP) + strip) % (4 * C // STRIP) * (STRIP * PAGE)), total)
    return total
