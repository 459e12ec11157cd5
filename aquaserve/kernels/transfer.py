"""Small copies between the host and the device. An upload never waits, and a download only for earlier work."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def _staged(values: np.ndarray, device: torch.device) -> Tensor:
    """A host tensor to copy from. For a GPU it is pinned, and torch keeps it from reuse until it has been read."""
    source = torch.from_numpy(values)
    return source.pin_memory() if device.type == "cuda" else source


def upload(target: Tensor, values: ArrayLike | bytes) -> None:
    """Overwrites the start of an int32 tensor."""
    found = np.frombuffer(bytearray(values), np.int32) if isinstance(values, bytes) else np.asarray(values, np.int32)
    flat = found.ravel()
    if target.is_cpu:
        target.numpy().ravel()[: len(flat)] = flat
    elif len(flat):
        target.view(-1)[: len(flat)].copy_(_staged(flat, target.device), non_blocking=True)


def on_device(values: ArrayLike, device: torch.device, dtype: type[np.generic] = np.int64) -> Tensor:
    return _staged(np.array(values, dtype), device).to(device, non_blocking=True)


class Download:
    """An asynchronous copy to the host of a tensor as it will be once the work queued so far is done."""

    def __init__(self, source: Tensor) -> None:
        self._host = source.to("cpu", non_blocking=True)  # from a GPU, into pinned memory
        self._arrived = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

    def wait(self) -> list:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tolist()
