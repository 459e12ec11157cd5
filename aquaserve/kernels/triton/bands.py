"""Finds the bands of a hot slab. `layout.HotCode` has the layout.

Heads differ in their widths, and one launch serves them all, so a width can't be a constant. Attention reads every band
as if it were 8 bits wide, in *quads* of four codes. A narrower band's word holds several quads, and is read once for
each. So the kernels don't branch, and only the narrow words cross the memory bus.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.config import paging
from aquaserve.kernels import layout
from aquaserve.kernels.layout import HotBasis, HotCode
from aquaserve.kernels.triton.constants import BAND, INTERPRETED, PAGE


@dataclass(frozen=True)
class BandedCode(HotCode):
    """A HotCode in the form that the Triton kernels take."""

    bands: (
        Tensor  # int32 [J, 2, D / 4]: for each quad, its band's first word + 16 · (the quad's number % 4) + the width
    )
    steps: Tensor  # fp32 [J, 2, D]


def pack_codes(codes: Sequence[HotCode], device: torch.device) -> list[HotCode]:
    """Moves codes to the device, with their tables. Each tensor is a slice of a stack, so one launch can reach all."""

    def stacked(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return torch.stack(list(tensors)).to(device).unbind()

    def bases(own: list[HotBasis]) -> Iterator[HotBasis]:
        return map(HotBasis, *map(stacked, zip(*((b.widths, b.analyse, b.synthesize) for b in own), strict=True)))

    if not codes:
        return []
    heads = len(codes[0].places)
    places = stacked(F.pad(code.places, (0, 0, 0, heads % 2)) for code in codes)  # so that all are aligned alike
    fields = (
        [code.layer for code in codes],
        bases([code.keys for code in codes]),
        bases([code.values for code in codes]),
        stacked(code.mean for code in codes),
        [own[:heads] for own in places],
        stacked(map(_quads, codes)),
        stacked(torch.stack([code.keys.steps(), code.values.steps()], 1) for code in codes),
    )
    return list(map(partial(BandedCode, reach=codes[0].reach), *fields))


def _quads(code: HotCode) -> Tensor:
    widths = torch.cat([code.keys.widths, code.values.widths], 1)
    bands = (widths.cumsum(1) - widths) * (layout.BAND * paging.PAGE // 32) + widths
    return (bands[..., None] + 16 * torch.arange(4)).int().view(len(widths), 2, -1)


def banded(code: HotCode) -> BandedCode:
    if not isinstance(code, BandedCode):
        raise TypeError("Triton's kernels take a code that their back end has packed.")
    return code


@triton.jit
def find_band(bands: tl.tensor, component: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first word and the width of each component's band."""
    fields = tl.load(bands + component // 4)
    return (fields >> 7) * 128, fields & 15


@triton.jit
def widths_of(bands: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Each component's width, [1, D]. A load of that size would force its own layout on all that is made from it."""
    _, widths = find_band(bands, tl.arange(0, D // BAND)[:, None] * BAND)
    return tl.reshape(tl.broadcast_to(widths, [D // BAND, BAND]), [1, D])


@triton.jit
def key_quads(bands: tl.tensor, quad: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The word with components 4·quad onward of a token."""
    first, width = find_band(bands, 4 * quad)
    return first + quad % 4 * width // 8 * PAGE + token


@triton.jit
def value_quads(bands: tl.tensor, quad: tl.tensor, component: tl.tensor) -> tl.tensor:
    """The word with a component of tokens 4·quad onward."""
    first, width = find_band(bands, component)
    return first + quad * width // 8 * BAND + component % BAND


@triton.jit
def loaded_turns(bands: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Each row's number mod 4, [ROWS, 1]. Triton unpacks in registers only if all that is mixed in was loaded."""
    return tl.load(bands + tl.arange(0, ROWS)[:, None] % 4) >> 4 & 3


@triton.jit
def _expose_pair(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The code c at bit 1 of each half of a word, centred and in fp16, along a new axis.

    0x6000 | 2c is 512 + c, which spares a slow integer conversion, and 0x6000 | mask / 2 is 512 plus the centre.
    """
    centres = mask >> 1 | 0x60006000
    if INTERPRETED:
        both, centre = words & mask | 0x60006000, centres.to(tl.int16).to(tl.float16, bitcast=True)
        low = both.to(tl.int16).to(tl.float16, bitcast=True) - centre
        high = (both >> 16).to(tl.int16).to(tl.float16, bitcast=True) - centre
    else:  # the same in two instructions
        PTX: tl.constexpr = (
            "{ .reg .b32 x; lop3.b32 x, $2, $3, 0x60006000, 0xea; sub.f16x2 x, x, $4; mov.b32 {$0, $1}, x; }"
        )
        low, high = tl.inline_asm_elementwise(
            PTX, "=h,=h,r,r,r", [words, mask, centres], (tl.float16, tl.float16), True, 1
        )
    return tl.join(low, high)


@triton.jit
def expose_quads(words: tl.tensor, turn: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Unpacks [rows, columns] of quads to centred codes in fp16. Code i of a quad is at […, i % 2, i // 2].

    `turn` is each row's number mod 4, which says where in a narrow band's word its quad lies.
    """
    quads, mask = words >> (2 * turn * width & 15), ((2 << width) - 2) * 0x10001
    return tl.join(_expose_pair(quads << 1, mask), _expose_pair(quads >> (width - 1), mask))
