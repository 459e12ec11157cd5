"""The host tier: records in a GPU node's RAM, pinned so that copies overlap with compute."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor

_CHUNK = 256 << 20  # memory is taken as it is needed, in powers of two, since torch rounds pinned memory up to them


class HostStore:
    """An LRU store of pages in host memory. Its calls wait for their copies, so use a background thread."""

    def __init__(self, max_bytes: int, slot_bytes: int, device: torch.device) -> None:
        self._room, self._slot_bytes, self._device = max_bytes, slot_bytes, device
        self.max_bytes = max_bytes
        self._free: list[Tensor] = []
        self._entries: OrderedDict[bytes, tuple[int, list[Tensor]]] = OrderedDict()  # page 0 takes a second slot
        self._slots_used = 0
        self._lock = threading.Lock()

    def usage(self) -> tuple[int, int]:
        """The pages and bytes that are stored."""
        return len(self._entries), self._slots_used * self._slot_bytes

    def put(self, key: bytes, data: Tensor) -> None:
        parts = data.split(self._slot_bytes)
        with self._lock:
            if key in self._entries or not self._make_room(len(parts)):
                return
            slots = [self._free.pop() for _ in parts]
            for slot, part in zip(slots, parts, strict=True):
                slot[: len(part)].copy_(part)
            self._entries[key] = len(data), slots
            self._slots_used += len(slots)

    def get(self, key: bytes) -> Tensor | None:
        """Returns a copy of a page on the device, or None on a miss."""
        with self._lock:
            if key not in self._entries:
                return None
            size, slots = self._entries[key]
            data = torch.empty(size, dtype=torch.uint8, device=self._device)
            for slot, part in zip(slots, data.split(self._slot_bytes), strict=True):
                part.copy_(slot[: len(part)])
            return data

    def touch(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in keys:
                if key in self._entries:
                    self._entries.move_to_end(key)

    def _make_room(self, slots: int) -> bool:
        while len(self._free) < slots:
            size = min(max(_CHUNK, 2 << self._slot_bytes.bit_length()), 1 << self._room.bit_length() >> 1)
            if size >= self._slot_bytes:
                self._room -= size
                chunk = torch.empty(size, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
                self._free += chunk[: size - size % self._slot_bytes].split(self._slot_bytes)
            elif self._entries:
                _, (_, dropped) = self._entries.popitem(last=False)
                self._free += dropped
                self._slots_used -= len(dropped)
            else:
                return False
        return True
