"""Times a kernel beside its baseline."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from aquaserve.kernels.check.result import relative_error, rounding_limit
from aquaserve.kernels.choose import best_device
from gpu.scale import BF16
from gpu.table import Row


def _seconds(call: Callable[[], object], repeats: int = 11) -> float:
    """The median time on the device. Reading 2 GiB first empties L2, and lets the host queue its launches ahead."""
    if not torch.cuda.is_available():
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    ballast = torch.zeros(1 << 29, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for begin, end in events:
        ballast.sum()
        begin.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(begin.elapsed_time(end) for begin, end in events) / 1e3


def fastest_attention(call: Callable[[], object], repeats: int = 5) -> SDPBackend:
    """Whichever of cuDNN's and flash attention is faster at a call of scaled_dot_product_attention."""

    def seconds(backend: SDPBackend) -> float:
        with sdpa_kernel(backend):
            call()
            return _seconds(call, repeats)

    return min([SDPBackend.FLASH_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * torch.cuda.is_available()], key=seconds)


def copy_bandwidth() -> float:
    """Bytes a second, read and written, of a large copy."""
    source = torch.rand(1 << (29 if torch.cuda.is_available() else 9), device=best_device())
    return 2 * source.nbytes / _seconds(partial(torch.empty_like(source).copy_, source))


def without_waiting(call: Callable[[], Tensor | None]) -> Tensor | None:
    """Raises if `call` makes torch wait for the device."""
    if not torch.cuda.is_available():
        return call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return call()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def race(
    name: str,
    ours: Callable[[], Tensor | None],
    baseline: Callable[[], Tensor],
    *,
    nbytes: int = 0,
    flops: int = 0,
    note: str = "",
) -> Row:
    """If `ours` gives a tensor, it must match the baseline's. `nbytes` and `flops` are the least the work needs."""
    got, want = without_waiting(ours), baseline()
    error = None if got is None else relative_error(got, want.reshape(got.shape))
    limit = None if got is None else 2 * rounding_limit(BF16)  # both sides round
    seconds = _seconds(ours)
    notes = [nbytes and f"{nbytes / seconds / 1e9:,.0f} GB/s", flops and f"{flops / seconds / 1e12:,.1f} TFLOP/s", note]
    return Row(name, error, limit, seconds, _seconds(baseline), ", ".join(map(str, filter(None, notes))))
