"""Records: encoding them, rebuilding them and attending to them. A scratch slot is fp32 [PAGE, 2C]."""

import torch
from torch import Tensor

from aquaserve.kernels.layout import ExactPages, LayerCode, Partial, Records, Worklist
from aquaserve.kernels.reference import dense, exact, quantize
from aquaserve.paging import PAGE, SINKS


def sinks_of(records: Records, block: int, layer: int) -> Tensor:
    """A view [2, SINKS, C]."""
    size = records.heads.sink_bytes
    return records.arena[block, layer * size : (layer + 1) * size].view(records.heads.dtype).view(2, SINKS, -1)


def encode(records: Records, work: Worklist, code: LayerCode, source: ExactPages, source_layer: int) -> None:
    for entry, page, block, slot, sinks in work.rows():
        k, v = exact.read(source, entry, source_layer)
        if page == 0:
            sinks_of(records, sinks, code.layer).copy_(torch.stack([k[:SINKS], v[:SINKS]]))
        k = dense.rotate(k, page * PAGE + torch.arange(PAGE, device=k.device), records.rope, inverse=True)
        state = records.scratch[slot]
        for x, part, half in zip((k, v), (code.keys, code.values), state.chunk(2, 1), strict=True):
            x = x - part.mean
            if page == 0:
                x[:SINKS] = 0
            guess = quantize.predict(state, part)
            scales, codes = quantize.quantize(x - guess, part)
            quantize.write(records.arena[block], scales, codes, part)
            half.copy_(guess + quantize.dequantize(scales, codes, part))


def rebuild(records: Records, work: Worklist, code: LayerCode) -> None:
    for block, slot in work.rows():
        state = records.scratch[slot]
        for part, half in zip((code.keys, code.values), state.chunk(2, 1), strict=True):
            scales, codes = quantize.read(records.arena[block], part)
            half.copy_(quantize.predict(state, part) + quantize.dequantize(scales, codes, part))


def attend(q: Tensor, records: Records, segments: Worklist, code: LayerCode, into: Partial) -> None:
    for row, size, pages, slot, sinks in segments.rows():
        k, v = records.scratch[slot : slot + pages].flatten(0, 1).chunk(2, 1)
        k = dense.rotate(k + code.keys.mean, torch.arange(len(k), device=k.device), records.rope)
        v = v + code.values.mean
        k[:SINKS], v[:SINKS] = sinks_of(records, sinks, code.layer)
        rows = slice(row, row + size)
        new = exact.attention(q[rows], k, v, records.heads, causal=False)
        share = torch.sigmoid(new.lse - into.lse[rows]).repeat_interleave(records.heads.size, 1)
        into.out[rows] = torch.lerp(into.out[rows], new.out, share)
        into.lse[rows] = torch.logaddexp(into.lse[rows], new.lse)
