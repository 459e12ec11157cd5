"""A step's operations, recorded once and replayed natively: the CPU's counterpart of a CUDA graph."""

import math
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class OpRecorder:
    """Collects a step's operations for replay, and lends them buffers.

    A buffer is lent again as soon as the step drops its last view of it. Operations replay in the order in which they
    were recorded, so that is as safe as freeing it, and all layers share a few buffers that stay in the CPU's caches.
    """

    def __init__(self) -> None:
        self.ops: list[Any] = []
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._buffers: dict[int, Tensor] = {}  # by address

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        spare = self._spare[size]
        buffer = spare.pop() if spare else torch.empty(size, dtype=torch.uint8)
        self._buffers[buffer.data_ptr()] = buffer
        loan = buffer.numpy()  # lives exactly as long as the tensors made from it
        weakref.finalize(loan, spare.append, buffer)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def alias(self, x: Tensor) -> Tensor:
        """The same memory as x, in a view that doesn't keep its buffer from being lent again."""
        buffer = self._buffers.get(x.untyped_storage().data_ptr())
        return x if buffer is None else buffer.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
