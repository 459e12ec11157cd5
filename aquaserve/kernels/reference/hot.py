"""Hot copies: making them and attending to them. `layout.HotCode` has the maths and the layout."""

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.layout import HOT_STEPS, ExactPages, HotBasis, HotCode, HotPages, PartialAttention
from aquaserve.kernels.reference import exact
from aquaserve.kernels.worklist import Worklist

_FP16_MAX = torch.finfo(torch.float16).max


def _slab(hot: HotPages, code: HotCode, entry: int, head: int) -> tuple[Tensor, ...]:
    """Views of the keys' mean, the keys' steps, the values' steps, the keys' words and the values' words."""
    size, (part, start) = hot.heads.size, code.places[head].tolist()
    data = hot.arena[int(hot.table[entry, part]), start : start + code.slab_bytes]
    halves, words = data[: 2 * size + 4 * PAGE].view(torch.float16), data[2 * size + 4 * PAGE :].view(torch.int32)
    keys = size * PAGE * code.keys.width // 32
    return *halves.split([size, PAGE, PAGE]), words[:keys].view(-1, PAGE), words[keys:].view(-1, size)


def _shifts(width: int, device: torch.device) -> Tensor:
    i = torch.arange(32 // width, dtype=torch.int32, device=device)[:, None]
    return i % 2 * 16 + i // 2 * width


def _pack(codes: Tensor, width: int) -> Tensor:
    return (codes.unflatten(0, (-1, 32 // width)) << _shifts(width, codes.device)).sum(1, dtype=torch.int32)


def _unpack(words: Tensor, width: int) -> Tensor:
    return (words[:, None] >> _shifts(width, words.device) & 2**width - 1).flatten(0, 1)


def _quantize(x: Tensor, basis: HotBasis, head: int) -> tuple[Tensor, Tensor]:
    z = x @ basis.analyse[head].float()
    steps = (z.square().mean(1).sqrt() * HOT_STEPS[basis.width]).clamp(max=_FP16_MAX).half()
    codes = (z / steps.float().clamp(min=1e-30)[:, None]).floor() + 2 ** (basis.width - 1)
    return steps, codes.clamp(0, 2**basis.width - 1).int()


def _dequantize(steps: Tensor, codes: Tensor, basis: HotBasis, head: int) -> Tensor:
    return ((codes - (2**basis.width - 1) / 2) * steps.float()[:, None]) @ basis.synthesize[head].float()


def encode(hot: HotPages, work: Worklist, code: HotCode, source: ExactPages, source_layer: int) -> None:
    size = hot.heads.size
    for item in work.rows():
        k, v = exact.read(source, item.entry, source_layer)
        if item.page == 0 and item.sinks >= 0:
            exact.sinks(hot, item.sinks, code.layer).copy_(torch.stack([k[:SINKS], v[:SINKS]]))
        first = 0 if item.page else SINKS
        means = k[first:].mean(0).clamp(-_FP16_MAX, _FP16_MAX).half()
        k, v = k - means, v - code.mean
        k[:first] = v[:first] = 0
        for head, (keys, values) in enumerate(zip(k.split(size, 1), v.split(size, 1), strict=True)):
            mean, key_steps, value_steps, key_words, value_words = _slab(hot, code, item.target, head)
            mean[:] = means.split(size)[head]
            key_steps[:], codes = _quantize(keys, code.keys, head)
            key_words[:] = _pack(codes.T, code.keys.width)
            value_steps[:], codes = _quantize(values, code.values, head)
            value_words[:] = _pack(codes, code.values.width)


def read(hot: HotPages, code: HotCode, entry: int) -> tuple[Tensor, Tensor]:
    """Decodes a hot copy's keys and values, both fp32 [PAGE, C]."""
    k, v = [], []
    for head in range(hot.heads.kv):
        mean, key_steps, value_steps, key_words, value_words = _slab(hot, code, entry, head)
        k.append(_dequantize(key_steps, _unpack(key_words, code.keys.width).T, code.keys, head) + mean)
        v.append(_dequantize(value_steps, _unpack(value_words, code.values.width), code.values, head))
    return torch.cat(k, 1), torch.cat(v, 1) + code.mean


def attend(q: Tensor, hot: HotPages, segments: Worklist, code: HotCode, into: PartialAttention) -> None:
    for s in segments.rows():
        k, v = map(torch.cat, zip(*(read(hot, code, s.start + p) for p in range(s.pages)), strict=True))
        k[:SINKS], v[:SINKS] = exact.sinks(hot, s.sinks, code.layer)
        exact.merge_sealed(q, k, v, hot.heads, s, into)
