"""Records: encoding them, rebuilding them and attending to them. A scratch slot is fp32 [PAGE, 2C]."""

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.layout import ExactPages, LayerCode, PartialAttention, Records
from aquaserve.kernels.reference import dense, exact, quantize
from aquaserve.kernels.worklist import Worklist


def encode(records: Records, work: Worklist, code: LayerCode, source: ExactPages, source_layer: int) -> None:
    for item in work.rows():
        k, v = exact.read(source, item.entry, source_layer)
        if item.page == 0 and item.sinks >= 0:
            exact.sinks(records, item.sinks, code.layer).copy_(torch.stack([k[:SINKS], v[:SINKS]]))
        k = dense.rotate(k, item.page * PAGE + torch.arange(PAGE, device=k.device), records.rope, inverse=True)
        state = records.scratch[item.slot]
        for x, part, half in zip((k, v), (code.keys, code.values), state.chunk(2, 1), strict=True):
            x = x - part.mean
            if item.page == 0:
                x[:SINKS] = 0
            guess = quantize.predict(state, part)
            scales, codes = quantize.quantize(x - guess, part)
            quantize.write(records.arena[item.block], scales, codes, part)
            half.copy_(guess + quantize.dequantize(scales, codes, part))


def rebuild(records: Records, work: Worklist, code: LayerCode) -> None:
    for item in work.rows():
        state = records.scratch[item.slot]
        for part, half in zip((code.keys, code.values), state.chunk(2, 1), strict=True):
            scales, codes = quantize.read(records.arena[item.block], part)
            half.copy_(quantize.predict(state, part) + quantize.dequantize(scales, codes, part))


def _decoded(records: Records, slot: int, pages: int, first_page: int, code: LayerCode) -> tuple[Tensor, Tensor]:
    k, v = records.scratch[slot : slot + pages].flatten(0, 1).chunk(2, 1)
    positions = first_page * PAGE + torch.arange(len(k), device=k.device)
    return dense.rotate(k + code.keys.mean, positions, records.rope), v + code.values.mean


def expand(records: Records, work: Worklist, code: LayerCode, target: ExactPages) -> None:
    for item in work.rows():
        k, v = (x.split(records.heads.size, 1) for x in _decoded(records, item.slot, 1, item.page, code))
        for head in range(records.heads.kv):
            keys, values = exact.slab(target, item.entry, 0, head)
            keys[:], values[:] = k[head], v[head]


def attend(q: Tensor, records: Records, segments: Worklist, code: LayerCode, into: PartialAttention) -> None:
    for segment in segments.rows():
        pages = exact.sealed_pages(records.heads, segment)
        k, v = _decoded(records, segment.start + pages.start, len(pages), pages.start, code)
        exact.merge_sealed(q, k, v, records, code.layer, segment, into)
