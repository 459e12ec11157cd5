"""From records to the state, and from the state to pages that attention can read.

Codes are unpacked once, into a plane, and not in the matrix product's loop, where every tile of outputs would unpack
them again and the tensor cores would wait.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.config.paging import pages_for
from aquaserve.kernels.layout import ExactPages, LayerCode, PartialAttention, Records
from aquaserve.kernels.triton.arithmetic import apply_rope, saturate
from aquaserve.kernels.triton.attention import first_page
from aquaserve.kernels.triton.constants import EXPAND, PAGE, REBUILD, SEALED_SEGMENT, SINKS, STRIP
from aquaserve.kernels.triton.planes import Stage, find_plane, keys_plane, multiply, stages_of, tile_rows, values_plane
from aquaserve.kernels.triton.prefill import Slabs, attend_slabs
from aquaserve.kernels.triton.slabs import find_slab
from aquaserve.kernels.worklist import RebuildItem, Worklist

_GROUPS = 32  # that one program unpacks
_EXPOSING_PROGRAMS = 1 << 15  # bounds the grid, most of which is idle when one segment has far more pages than the rest


@triton.jit(do_not_specialize=["spare"])
def _unpack(
    arena: tl.tensor, scratch: tl.tensor, work: tl.tensor, widths: tl.tensor, starts: tl.tensor, grids: tl.tensor,
    spare: int, C: tl.constexpr, G: tl.constexpr, block_stride: int, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the grid points, unscaled and so exact in fp16, to the spare plane."""
    item = work + tl.program_id(0) * REBUILD.stride
    block, slot = tl.load(item + REBUILD.block), tl.load(item + REBUILD.slot)
    group, token = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None], tl.arange(0, PAGE)[None, :]
    width = tl.load(widths + group)
    bit = token * width
    byte = arena + block.to(tl.int64) * block_stride + (tl.load(starts + group) + (bit >> 3))
    low, high = tl.load(byte).to(tl.int32), tl.load(byte + 1, (bit & 7) + width > 8, 0).to(tl.int32)
    size, points = 1 << width, find_plane(scratch, slot, spare, C) + token
    code = ((low | (high << 8)) >> (bit & 7)) & (size - 1)
    for i in tl.static_range(G):
        tl.store(points + (group * G + i) * PAGE, tl.load(grids + (size + code) * G + i))


@triton.jit(do_not_specialize=["fields", "field", "offset", "coded", "predicted", "source", "target", "spare"])
def _advance(
    arena: tl.tensor, scratch: tl.tensor, work: tl.tensor, synthesize: tl.tensor, predict: tl.tensor,
    fields: int, field: int, offset: int, coded: int, predicted: int, source: int, target: int, spare: int,
    C: tl.constexpr, block_stride: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes a tile of the new state. A page's tiles are consecutive, so its planes come from memory only once."""
    item = work + tl.program_id(0) // (C // ROWS) * fields + field
    block, slot = tl.load(item + REBUILD.block), tl.load(item + REBUILD.slot)
    row, token = tl.program_id(0) % (C // ROWS) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PAGE)[None, :]
    scales = (arena + block.to(tl.int64) * block_stride + offset).to(tl.pointer_type(tl.float16))

    total = tl.full([ROWS, PAGE], 0.0, tl.float32)
    total = multiply(total, synthesize, C, row, scratch, slot, spare, coded, C)
    total *= tl.load(scales + token).to(tl.float32)
    total = multiply(total, predict, C, row, scratch, slot, source, predicted, C)
    tl.store(find_plane(scratch, slot, target, C) + row * PAGE + token, saturate(total, tl.float16))


def advance(records: Records, work: Worklist, stage: Stage) -> None:
    """Computes a stage's target plane from its spare one, for rows that hold a RebuildItem's fields side by side."""
    width, fields = records.heads.width, work.kind._fields
    rows = tile_rows(width)
    _advance[(len(work) * width // rows,)](
        records.arena, records.scratch, work.data, stage.synthesize, stage.predict,
        len(fields), fields.index(RebuildItem._fields[0]), stage.offset,
        stage.coded, stage.predicted, stage.source, stage.target, stage.spare,
        width, records.arena.stride(0), rows,
        num_warps=rows // 16, num_stages=3,
    )  # fmt: skip


def rebuild(records: Records, work: Worklist, code: LayerCode) -> None:
    if not len(work):
        return
    for stage in stages_of(code):
        group = stage.grids.shape[1]
        _unpack[(len(work), stage.coded * STRIP.value // (group * _GROUPS))](
            records.arena, records.scratch, work.data, stage.widths, stage.starts, stage.grids, stage.spare,
            records.heads.width, group, records.arena.stride(0), _GROUPS, num_warps=8,
        )  # fmt: skip
        advance(records, work, stage)


@triton.jit
def _restore(plane: tl.tensor, mean: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(plane + row * PAGE + tl.arange(0, PAGE)[None, :]).to(tl.float32) + tl.load(mean + row)


@triton.jit(do_not_specialize=["layer"])
def _expose(
    keys: tl.tensor, values: tl.tensor, key_mean: tl.tensor, value_mean: tl.tensor, rope: tl.tensor,
    new_keys: tl.tensor, new_values: tl.tensor, arena: tl.tensor, segments: tl.tensor, layer: int,
    C: tl.constexpr, D: tl.constexpr, block_stride: int, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the means, applies RoPE, puts the sinks back, and lays each head out as a slab is."""
    index = tl.program_id(2)
    segment = segments + index * SEALED_SEGMENT.stride
    pages, slot = tl.cdiv(tl.load(segment + SEALED_SEGMENT.keys), PAGE), tl.load(segment + SEALED_SEGMENT.start)
    # A prefill's segments are consecutive and share their pages, so each exposes those that the one before did not.
    last = segment - SEALED_SEGMENT.stride
    shares = tl.load(last + SEALED_SEGMENT.start, index > 0, -1) == slot
    done = tl.cdiv(tl.load(last + SEALED_SEGMENT.keys, shares, 0), PAGE)
    done = first_page(segment, pages > 0, done, True, WINDOW)

    row, token = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, PAGE)[None, :]
    d, partner = row % D, row ^ (D // 2)
    sinks = arena + tl.load(segment + SEALED_SEGMENT.sinks).to(tl.int64) * block_stride
    sinks = sinks + layer * 2 * SINKS * C + token * C + row
    for page in range(done + tl.program_id(1), pages, tl.num_programs(1)):
        at = (slot + page).to(tl.int64) * (4 * C * PAGE)
        k = apply_rope(_restore(keys + at, key_mean, row), _restore(keys + at, key_mean, partner), rope, page, d, D)
        if page == 0:
            k = tl.where(token < SINKS, tl.load(sinks, token < SINKS, 0.0).to(tl.float32), k)
        tl.store(new_keys + at + row * PAGE + token, saturate(k, new_keys.dtype.element_ty))

        v = _restore(values + at, value_mean, row)
        if page == 0:
            v = tl.where(token < SINKS, tl.load(sinks + SINKS * C, token < SINKS, 0.0).to(tl.float32), v)
        tl.store(new_values + at + (row // D * PAGE + token) * D + d, saturate(v, new_values.dtype.element_ty))


def attend_records(q: Tensor, records: Records, segments: Worklist, code: LayerCode, into: PartialAttention) -> None:
    if not len(segments):
        return
    heads, layer, planes = records.heads, code.layer, records.scratch.unbind(1)
    dtype = torch.float16 if heads.dtype == torch.float32 else heads.dtype  # a plane has two bytes a number
    keys, values = planes[keys_plane(layer + 1)].view(dtype), planes[values_plane(layer + 1)].view(dtype)
    arena, strips = records.arena.view(heads.dtype), heads.width // STRIP.value
    longest = pages_for(int(segments.column("keys").max()))
    lanes = min(longest, triton.cdiv(_EXPOSING_PROGRAMS, strips * len(segments)))
    _expose[(strips, lanes, len(segments))](
        planes[keys_plane(layer)], planes[values_plane(layer)], *(stage.mean for stage in stages_of(code)),
        records.rope, keys, values, arena, segments.data, layer, heads.width, heads.size, arena.stride(0), heads.window,
        num_warps=8,
    )  # fmt: skip
    attend_slabs(q, heads, segments, Slabs(keys, values, 0), into)


@triton.jit(do_not_specialize=["parts"])
def _expand(
    keys: tl.tensor, values: tl.tensor, key_mean: tl.tensor, value_mean: tl.tensor, rope: tl.tensor,
    arena: tl.tensor, table: tl.tensor, work: tl.tensor,
    C: tl.constexpr, D: tl.constexpr, block_stride: int, parts: int,
) -> None:  # fmt: skip
    item, first = work + tl.program_id(0) * EXPAND.stride, tl.program_id(1) * STRIP
    at, page = tl.load(item + EXPAND.slot).to(tl.int64) * (4 * C * PAGE), tl.load(item + EXPAND.page)
    slab = arena + find_slab(table, tl.load(item + EXPAND.entry), first // D, D, block_stride, parts)
    row, token = first + tl.arange(0, STRIP)[:, None], tl.arange(0, PAGE)[None, :]
    d, partner = row % D, row ^ (D // 2)
    k = apply_rope(_restore(keys + at, key_mean, row), _restore(keys + at, key_mean, partner), rope, page, d, D)
    tl.store(slab + d * PAGE + token, saturate(k, arena.dtype.element_ty))
    tl.store(slab + (token + PAGE) * D + d, saturate(_restore(values + at, value_mean, row), arena.dtype.element_ty))


def expand(records: Records, work: Worklist, code: LayerCode, target: ExactPages) -> None:
    if not len(work):
        return
    heads, planes, arena = records.heads, records.scratch.unbind(1), target.arena.view(records.heads.dtype)
    _expand[(len(work), heads.width // STRIP.value)](
        planes[keys_plane(code.layer)], planes[values_plane(code.layer)], *(stage.mean for stage in stages_of(code)),
        records.rope, arena, target.table, work.data, heads.width, heads.size, arena.stride(0), target.table.stride(0),
        num_warps=8,
    )  # fmt: skip
