"""The host tier: records in a GPU node's RAM. It is not pinned, since pinning memory stalls every launch."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

_CHUNK = 256 << 20  # memory is taken as it is needed


class HostStore:
    """An LRU store of pages in host memory."""

    def __init__(self, max_bytes: int, slot_bytes: int) -> None:
        self._room, self._slot_bytes = max_bytes, slot_bytes
        self.max_bytes = max_bytes
        self._free: list[np.ndarray] = []
        self._entries: OrderedDict[bytes, tuple[int, list[np.ndarray]]] = OrderedDict()  # page 0 takes a second slot
        self._slots_used = 0
        self._lock = threading.Lock()

    def usage(self) -> tuple[int, int]:
        """The pages and bytes that are stored."""
        return len(self._entries), self._slots_used * self._slot_bytes

    def put(self, key: bytes, data: np.ndarray) -> None:
        parts = np.split(data, range(self._slot_bytes, len(data), self._slot_bytes))
        with self._lock:
            if key in self._entries or not self._make_room(len(parts)):
                return
            slots = [self._free.pop() for _ in parts]
            for slot, part in zip(slots, parts, strict=True):
                slot[: len(part)] = part
            self._entries[key] = len(data), slots
            self._slots_used += len(slots)

    def get(self, key: bytes) -> np.ndarray | None:
        """Returns a copy of a page, or None on a miss."""
        with self._lock:
            if key not in self._entries:
                return None
            size, slots = self._entries[key]
            return np.concatenate(slots)[:size]

    def touch(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in keys:
                if key in self._entries:
                    self._entries.move_to_end(key)

    def clear(self) -> None:
        with self._lock:
            self._free += [slot for _, slots in self._entries.values() for slot in slots]
            self._entries.clear()
            self._slots_used = 0

    def _make_room(self, slots: int) -> bool:
        while len(self._free) < slots:
            size = min(max(_CHUNK, self._slot_bytes), self._room) // self._slot_bytes * self._slot_bytes
            if size:
                self._room -= size
                self._free += list(np.empty(size, np.uint8).reshape(-1, self._slot_bytes))
            elif self._entries:
                _, (_, dropped) = self._entries.popitem(last=False)
                self._free += dropped
                self._slots_used -= len(dropped)
            else:
                return False
        return True
