"""The numbers that kernels read as globals, which Triton accepts only as constexprs."""

import triton
import triton.language as tl

from aquaserve.config import paging

PAGE = tl.constexpr(paging.PAGE)
SINKS = tl.constexpr(paging.SINKS)
STRIP = tl.constexpr(64)  # channels handled together. It divides every head size, so a strip lies within one head.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
