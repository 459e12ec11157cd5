"""From exact pages to records. `layout.Code` has the maths.

A stage passes a page between its two free planes: the residual to the spare one, z to the target, and the grid points
to the spare one again. It ends with the kernel that `rebuild` ends with, so the two reach the very same state.
"""

import triton
import triton.language as tl

from aquaserve.kernels import layout
from aquaserve.kernels.layout import ExactPages, LayerCode, Records
from aquaserve.kernels.triton.arithmetic import apply_rope, saturate
from aquaserve.kernels.triton.constants import ENCODE, PAGE, SINKS, STRIP
from aquaserve.kernels.triton.planes import find_plane, multiply, stages_of, tile_rows
from aquaserve.kernels.triton.rebuild import advance
from aquaserve.kernels.triton.slabs import find_slab
from aquaserve.kernels.worklist import Worklist

_MAX_WIDTH = tl.constexpr(layout.MAX_WIDTH)
_TOKENS = 32  # that one program quantizes: a multiple of 8, so that its codes are whole bytes at any width


@triton.jit(do_not_specialize=["layer", "source_layer", "predicted", "source", "spare", "parts"])
def _subtract(
    pages: tl.tensor, table: tl.tensor, arena: tl.tensor, scratch: tl.tensor, work: tl.tensor,
    rope: tl.tensor, mean: tl.tensor, predict: tl.tensor,
    layer: int, source_layer: int, predicted: int, source: int, spare: int,
    C: tl.constexpr, D: tl.constexpr, page_stride: int, parts: int, block_stride: int,
    VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes x − guess to the spare plane, and sets page 0's sinks aside."""
    strip, seal = tl.program_id(0) % (C // STRIP), work + tl.program_id(0) // (C // STRIP) * ENCODE.stride
    page, slot = tl.load(seal + ENCODE.page), tl.load(seal + ENCODE.slot)
    row, token = strip * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, PAGE)[None, :]
    guess = tl.full([STRIP, PAGE], 0.0, tl.float32)
    guess = multiply(guess, predict, C, row, scratch, slot, source, predicted, C)

    entry = tl.load(seal + ENCODE.entry)
    slab = pages + find_slab(table, entry, (source_layer * C + strip * STRIP) // D, D, page_stride, parts)
    d = row % D
    exact = tl.load(slab + (token + PAGE) * D + d) if VALUES else tl.load(slab + d * PAGE + token)
    sinks_block = tl.load(seal + ENCODE.sinks)
    if (page == 0) & (sinks_block >= 0):
        sinks = arena + sinks_block.to(tl.int64) * block_stride + (layer * 2 + VALUES) * SINKS * C
        tl.store(sinks + token * C + row, exact, token < SINKS)
    x = exact.to(tl.float32)
    if not VALUES:
        x = apply_rope(x, -tl.load(slab + (d ^ (D // 2)) * PAGE + token).to(tl.float32), rope, page, d, D)
    x = tl.where(page * PAGE + token < SINKS, 0.0, x - tl.load(mean + row))
    tl.store(find_plane(scratch, slot, spare, C) + row * PAGE + token, saturate(x - guess, tl.float16))


@triton.jit(do_not_specialize=["tiles", "target", "spare"])
def _analyse(
    scratch: tl.tensor, work: tl.tensor, analyse: tl.tensor, gain: float, tiles: int, target: int, spare: int,
    C: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes z · gain to the target plane."""
    slot = tl.load(work + tl.program_id(0) // tiles * ENCODE.stride + ENCODE.slot)
    row, token = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PAGE)[None, :]
    z = tl.full([ROWS, PAGE], 0.0, tl.float32)
    z = multiply(z, analyse, tiles * ROWS, row, scratch, slot, spare, C // STRIP, C)
    tl.store(find_plane(scratch, slot, target, C) + row * PAGE + token, saturate(z * gain, tl.float16))


@triton.jit
def _nearest_on_line(x: tl.tensor, grids: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Bisects each row's grid, of `size` [n, 1] ascending points, at the midpoints between them."""
    code, step = tl.full(x.shape, 0, tl.int32), size
    for _ in range(_MAX_WIDTH):
        step >>= 1
        above = grids + size + code + step
        middle = (tl.load(above - 1).to(tl.float32) + tl.load(above).to(tl.float32)) * 0.5
        code += tl.where(x > middle, step, 0)
    return code


@triton.jit
def _nearest_in_plane(x: tl.tensor, y: tl.tensor, grids: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Tries every point of each row's grid, of `size` [n, 1] points."""
    code, least = tl.full(x.shape, 0, tl.int32), tl.full(x.shape, float("inf"), tl.float32)
    for start in range(0, tl.max(size), 8):
        # Past its end a grid repeats its last point, which is never strictly nearer and never the first of equals.
        index = tl.minimum(start + tl.arange(0, 8)[:, None, None], size[None, :, :] - 1)
        point = grids + (size[None, :, :] + index) * 2
        dx, dy = x[None, :, :] - tl.load(point).to(tl.float32), y[None, :, :] - tl.load(point + 1).to(tl.float32)
        distance, best = tl.min(dx * dx + dy * dy, 0, return_indices=True)
        code, least = tl.where(distance < least, start + best, code), tl.minimum(distance, least)
    return code


@triton.jit
def _pack(streams: tl.tensor, code: tl.tensor, width: tl.tensor, first: tl.tensor) -> None:
    """Writes codes [n, tokens] from token `first` on. Eight codes are `width` bytes, and fit one 64-bit word."""
    OCTETS: tl.constexpr = code.shape[1] // 8
    octet, place = first // 8 + tl.arange(0, OCTETS)[None, :, None], tl.arange(0, 8)[None, None, :]
    width = width[:, :, None]
    words = tl.sum(tl.reshape(code, [code.shape[0], OCTETS, 8]).to(tl.int64) << (place * width), 2)
    tl.store(streams[:, :, None] + octet * width + place, (words[:, :, None] >> place * 8).to(tl.uint8), place < width)


@triton.jit(do_not_specialize=["offset", "components", "target", "spare"])
def _quantize(
    arena: tl.tensor, scratch: tl.tensor, work: tl.tensor, widths: tl.tensor, starts: tl.tensor, grids: tl.tensor,
    gain: float, offset: int, components: int, target: int, spare: int,
    C: tl.constexpr, G: tl.constexpr, block_stride: int, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes some tokens' scales and codes to the record, and their grid points to the spare plane."""
    seal, first = work + tl.program_id(0) * ENCODE.stride, tl.program_id(1) * TOKENS
    record, slot = arena + tl.load(seal + ENCODE.block).to(tl.int64) * block_stride, tl.load(seal + ENCODE.slot)
    token = first + tl.arange(0, TOKENS)[None, :]
    z, points = find_plane(scratch, slot, target, C) + token, find_plane(scratch, slot, spare, C) + token

    squares = tl.full([STRIP, TOKENS], 0.0, tl.float32)
    for start in range(0, components, STRIP):
        part = tl.load(z + (start + tl.arange(0, STRIP)[:, None]) * PAGE).to(tl.float32)
        squares += part * part
    scale = saturate(tl.sqrt(tl.sum(squares, 0)[None, :] / tl.maximum(components, 1)) / gain, tl.float16)
    tl.store((record + offset).to(tl.pointer_type(tl.float16)) + token, scale)
    factor = 1 / tl.maximum(scale.to(tl.float32) * gain, 1e-30)

    for start in range(0, components, STRIP):
        group = start // G + tl.arange(0, STRIP // G)[:, None]
        width = tl.load(widths + group)
        size = 1 << width
        x = tl.load(z + group * G * PAGE).to(tl.float32) * factor
        if G == 1:
            code = _nearest_on_line(x, grids, size)
        else:
            code = _nearest_in_plane(x, tl.load(z + (group * G + 1) * PAGE).to(tl.float32) * factor, grids, size)
        _pack(record + tl.load(starts + group), code, width, first)
        for i in tl.static_range(G):
            tl.store(points + (group * G + i) * PAGE, tl.load(grids + (size + code) * G + i))


def encode(records: Records, work: Worklist, code: LayerCode, source: ExactPages, source_layer: int) -> None:
    if not len(work):
        return
    heads, scratch = records.heads, records.scratch
    pages, arena = source.arena.view(heads.dtype), records.arena.view(heads.dtype)
    rows = tile_rows(heads.width)
    for values, stage in enumerate(stages_of(code)):
        _subtract[(len(work) * heads.width // STRIP.value,)](
            pages, source.table, arena, scratch, work.data, records.rope, stage.mean, stage.predict,
            code.layer, source_layer, stage.predicted, stage.source, stage.spare,
            heads.width, heads.size, pages.stride(0), source.table.stride(0), arena.stride(0), values, num_warps=8,
        )  # fmt: skip
        tiles = stage.analyse.shape[1] // rows
        _analyse[(len(work) * tiles,)](
            scratch, work.data, stage.analyse, stage.gain, tiles, stage.target, stage.spare, heads.width, rows,
            num_warps=rows // 16,
        )  # fmt: skip
        _quantize[(len(work), PAGE.value // _TOKENS)](
            records.arena, scratch, work.data, stage.widths, stage.starts, stage.grids,
            stage.gain, stage.offset, stage.components, stage.target, stage.spare,
            heads.width, stage.grids.shape[1], records.arena.stride(0), _TOKENS, num_warps=8,
        )  # fmt: skip
        advance(records, work, stage)
