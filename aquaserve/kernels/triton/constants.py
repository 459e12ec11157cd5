"""The numbers that kernels read as globals, which Triton accepts only as constexprs."""

from types import SimpleNamespace

import triton
import triton.language as tl

from aquaserve.config import paging
from aquaserve.kernels import layout, worklist

PAGE = tl.constexpr(paging.PAGE)
HALF_PAGE = tl.constexpr(paging.HALF_PAGE)
BAND = tl.constexpr(layout.BAND)
SINKS = tl.constexpr(paging.SINKS)
UNSEEN = tl.constexpr(layout.UNSEEN)
TAPS, STATE_COLUMNS = tl.constexpr(layout.TAPS), tl.constexpr(layout.STATE_COLUMNS)
CLAMPED_SLOPE, CLAMPED_LIMIT = tl.constexpr(layout.CLAMPED_SLOPE), tl.constexpr(layout.CLAMPED_LIMIT)
SILU, GELU, CLAMPED, SIGMOID = (tl.constexpr(int(activation)) for activation in layout.Activation)
STRIP = tl.constexpr(64)  # channels handled together. It divides every head size, so a strip lies within one head.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Offsets(tl.constexpr):
    """Where each field lies in a row of a work list, by the field's name, and the `stride` from row to row."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        offsets = {name: i for i, name in enumerate(fields)} | {"stride": len(fields)}
        super().__init__(SimpleNamespace(**offsets))  # for the compiler, and for the key of its cache
        self.__dict__.update(offsets)  # for the interpreter, which does not unwrap a constexpr


SEGMENT, SEALED_SEGMENT = Offsets(worklist.Segment._fields), Offsets(worklist.SealedSegment._fields)
ENCODE, HOT_ENCODE = Offsets(worklist.EncodeItem._fields), Offsets(worklist.HotEncodeItem._fields)
REBUILD, EXPAND = Offsets(worklist.RebuildItem._fields), Offsets(worklist.ExpandItem._fields)
DECODE, SPLIT = Offsets(worklist.Decode._fields), Offsets(worklist.Split._fields)
DRAW = Offsets(("seed_low", "seed_high", *(layout.DRAW.names or ())[1:]))
BLOCK_COPY, STATE_SEGMENT = Offsets(worklist.BlockCopy._fields), Offsets(worklist.StateSegment._fields)
