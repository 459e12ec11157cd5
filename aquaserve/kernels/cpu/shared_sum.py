"""All-reduce for workers on CPUs, through shared memory. A step makes two a layer, and gloo takes milliseconds each."""

import mmap
import os

import torch
from torch import Tensor


class SharedSum:
    """Overwrites a tensor with the sum of all workers'. It raises once the first byte of their file is set."""

    def __init__(self, file: int, rank: int, workers: int) -> None:
        """`file` is the descriptor of one that all workers have, and that started empty."""
        from aquaserve.kernels.cpu import _native

        os.ftruncate(file, size := _native.SharedSum.bytes(workers))
        self._memory = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
        self._sum = _native.SharedSum(self._memory, rank, workers)

    def __call__(self, x: Tensor) -> None:
        values = x.float().contiguous()
        self._sum(values, values.numel())
        if values is not x:
            x.copy_(values)
