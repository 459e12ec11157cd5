"""Hot copies: making them and attending to them. `layout.HotCode` has the maths and the layout."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.kernels.layout import BAND, ExactPages, HotBasis, HotCode, HotPages, PartialAttention
from aquaserve.kernels.reference import exact
from aquaserve.kernels.worklist import Worklist

_FP16_MAX = torch.finfo(torch.float16).max


class _Half(NamedTuple):
    """The keys or the values in a hot slab."""

    steps: Tensor
    bands: list[tuple[int, Tensor]]  # each one's width and words
    keys: bool  # a word then runs along a token, and otherwise across tokens


def _slab(hot: HotPages, code: HotCode, entry: int, head: int) -> tuple[Tensor, _Half, _Half]:
    """Views of a head's hot slab: the keys' mean, the keys and the values."""
    size, (part, start) = hot.heads.size, code.places[head].tolist()
    data = hot.arena[int(hot.table[entry, part]), start : start + code.slab_bytes()[head]]
    halves, words = data[: 2 * size + 4 * PAGE].view(torch.float16), data[2 * size + 4 * PAGE :].view(torch.int32)
    mean, key_steps, value_steps = halves.split([size, PAGE, PAGE])
    widths, count = code.keys.widths[head].tolist() + code.values.widths[head].tolist(), size // BAND
    bands = list(zip(widths, words.split([width * BAND * PAGE // 32 for width in widths]), strict=True))
    return mean, _Half(key_steps, bands[:count], True), _Half(value_steps, bands[count:], False)


def _shifts(width: int, device: torch.device) -> Tensor:
    i = torch.arange(32 // width, dtype=torch.int32, device=device)[:, None]
    return i % 2 * 16 + i // 2 * width


def _pack(codes: Tensor, width: int) -> Tensor:
    return (codes.unflatten(0, (-1, 32 // width)) << _shifts(width, codes.device)).sum(1, dtype=torch.int32)


def _unpack(words: Tensor, width: int) -> Tensor:
    return (words[:, None] >> _shifts(width, words.device) & 2**width - 1).flatten(0, 1)


def _write(x: Tensor, basis: HotBasis, head: int, half: _Half, reach: float) -> None:
    z = x @ basis.analyse[head].float()
    squares = (z * basis.steps()[head]).square()
    half.steps[:] = torch.maximum(squares.mean(1), squares.amax(1) / reach**2).sqrt().clamp(max=_FP16_MAX)
    levels = (z / half.steps.float().clamp(min=1e-30)[:, None]).floor()
    for (width, words), band in zip(half.bands, levels.split(BAND, 1), strict=True):
        codes = (band + 2 ** (width - 1)).clamp(0, 2**width - 1).int()
        words[:] = _pack(codes.T if half.keys else codes, width).flatten()


def _read(half: _Half, basis: HotBasis, head: int) -> Tensor:
    centred = []
    for width, words in half.bands:
        codes = _unpack(words.view(-1, PAGE), width).T if half.keys else _unpack(words.view(-1, BAND), width)
        centred.append(codes - (2**width - 1) / 2)
    return (torch.cat(centred, 1) * half.steps.float()[:, None]) @ basis.synthesize[head].float()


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
            mean, key_half, value_half = _slab(hot, code, item.target, head)
            mean[:] = means.split(size)[head]
            _write(keys, code.keys, head, key_half, code.reach)
            _write(values, code.values, head, value_half, code.reach)


def read(hot: HotPages, code: HotCode, entry: int) -> tuple[Tensor, Tensor]:
    """Decodes a hot copy's keys and values, both fp32 [PAGE, C]."""
    k, v = [], []
    for head in range(hot.heads.kv):
        mean, keys, values = _slab(hot, code, entry, head)
        k.append(_read(keys, code.keys, head) + mean)
        v.append(_read(values, code.values, head))
    return torch.cat(k, 1), torch.cat(v, 1) + code.mean


def attend(q: Tensor, hot: HotPages, segments: Worklist, code: HotCode, into: PartialAttention) -> None:
    page = cache(partial(read, hot, code))  # a prompt's segments share theirs
    for s in segments.rows():
        k, v = map(torch.cat, zip(*(page(s.start + p) for p in exact.sealed_pages(hot.heads, s)), strict=True))
        exact.merge_sealed(q, k, v, hot, code.layer, s, into)
