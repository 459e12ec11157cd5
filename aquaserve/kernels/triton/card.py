"""What launches need to know of the GPU, and how one kernel starts before the last has ended.

From sm_90 a *dependent launch* may begin once every program of the kernel before it has called `let_next_begin`. Until
it calls `await_previous` it may touch only what no kernel of the step writes, such as weights. Every program must
make that call, even one with no work, or the kernel after it could overtake the one before.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from aquaserve.kernels.triton.constants import INTERPRETED


class Card(NamedTuple):
    """The GPU that kernels are launched on."""

    multiprocessors: int
    capability: int  # as in sm_90


@cache
def card() -> Card:
    if INTERPRETED:
        return Card(4, 0)
    count = torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_initialized() else 132
    return Card(count, triton.runtime.driver.active.get_current_target().arch)


def dependent() -> dict[str, bool]:
    """The arguments of a launch that is dependent where the GPU allows."""
    return dict.fromkeys(("DEPENDENT", "launch_pdl"), card().capability >= 90)


@triton.jit
def let_next_begin(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def await_previous(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        gdc_wait()


@triton.jit
def prefetch(lines: tl.tensor) -> None:
    """Starts bringing the 128 bytes at each pointer into the L2 cache."""
    tl.inline_asm_elementwise("{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }", "=r,l", [lines], tl.int32, False, 1)
