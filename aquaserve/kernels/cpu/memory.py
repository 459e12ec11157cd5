"""Memory in huge pages. Decoding streams every weight once a token, and with 4 KiB pages it waits on the TLB."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CHUNK = 64 << 20


def allocate(size: int) -> Tensor:
    """Allocates uint8 [size] in huge pages. It takes no real memory until it is written."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError, ValueError):  # not every system has them
        region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return whole[start : start + size]


class BumpAllocator:
    """Lays long-lived tensors side by side in huge pages, since most are smaller than one."""

    def __init__(self) -> None:
        self._room = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], *, dtype: torch.dtype) -> Tensor:
        """A contiguous tensor in the next free bytes."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._room):
            self._room = allocate(max(size, _CHUNK))
        own, self._room = self._room[:size], self._room[size + -size % 64 :]
        return own.view(dtype).view(shape)

    def copy(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
