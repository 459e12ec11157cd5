"""Small copies between the host and the device. An upload never waits, and a download only for earlier work."""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_ALIGNMENT = 16
_RESERVED_EACH = 8  # buffers of each size. Two steps are under way at once, and each has a few copies.


def reserve_pinned(largest: int) -> None:
    """Fills torch's pool of pinned memory, which holds powers of two. Pinning more later would stall every launch."""
    sizes = [1 << power for power in range(largest.bit_length() + 1) for _ in range(_RESERVED_EACH)]
    held = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
    del held


def _staged(parts: list[np.ndarray], starts: list[int], device: torch.device) -> Tensor:
    """These arrays' bytes in one host tensor. For a GPU it is pinned, and torch keeps it until it has been read."""
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = staged.numpy()
    for start, part in zip(starts, parts, strict=False):
        target[start : start + part.nbytes] = part.reshape(-1).view(np.uint8)
    return staged


def on_device(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Sends arrays to the device in one copy."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    starts = [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]
    sent = _staged(list(arrays), starts, device).to(device, non_blocking=True)
    return [
        sent[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for start, array in zip(starts[:-1], arrays, strict=True)
    ]


class Uploads:
    """Writes to the starts of int32 tensors, which are collected and then reach the device together."""

    def __init__(self) -> None:
        self._targets: list[Tensor] = []
        self._parts: list[np.ndarray] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def add(self, target: Tensor, values: ArrayLike | bytes) -> None:
        flat = np.frombuffer(values, np.int32) if isinstance(values, bytes) else np.asarray(values, np.int32).ravel()
        if target.is_cpu:
            target.numpy().ravel()[: len(flat)] = flat
        elif len(flat):
            self._targets.append(target.view(-1)[: len(flat)])
            self._parts.append(flat)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Adds a write whose values are on the device already."""
        self._copies.append((target[: len(source)], source))

    def send(self) -> None:
        """Takes one copy and one kernel, however many tensors there are."""
        targets, parts, copies = self._targets, self._parts, self._copies
        self._targets, self._parts, self._copies = [], [], []
        if targets:
            device, starts = targets[0].device, [0, *accumulate(part.nbytes for part in parts)]
            staged = _staged(parts, starts, device).view(torch.int32)
            if len(targets) == 1 and not copies:
                targets[0].copy_(staged, non_blocking=True)
                return
            sent = staged.to(device, non_blocking=True).split_with_sizes(list(map(len, parts)))
            copies += zip(targets, sent, strict=True)
        if copies:
            torch._foreach_copy_([target for target, _ in copies], [source for _, source in copies])


def upload(target: Tensor, values: ArrayLike | bytes) -> None:
    """Overwrites the start of an int32 tensor."""
    uploads = Uploads()
    uploads.add(target, values)
    uploads.send()


class Download:
    """An asynchronous copy to the host of a tensor as it will be once the work queued so far is done."""

    def __init__(self, source: Tensor) -> None:
        self._host = source.to("cpu", non_blocking=True)  # from a GPU, into pinned memory
        self._arrived = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

    def wait(self) -> list:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tolist()
