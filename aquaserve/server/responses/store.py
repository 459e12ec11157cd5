"""Keeps finished responses in memory, so that a later request can go on from one."""

import threading
from typing import Any

from pydantic_core import from_json, to_json

from aquaserve.server.http.limits import MAX_BODY_BYTES

MAX_STORED_BYTES = 128 << 20
_ENTRY_BYTES = 1024  # charged beside an entry's length, which also bounds their number

Items = list[dict[str, Any]]


def response_of(item_id: str) -> str:
    """The id of the response that an output item, `kind_RESPONSE_index`, is from."""
    return "resp_" + "".join(item_id.split("_")[1:2])


class ResponseStore:
    """Each response's whole conversation, by its id. The least recently used go first. Threads may share it."""

    def __init__(self, capacity: int = MAX_STORED_BYTES) -> None:
        self._room, self._lock = capacity, threading.Lock()
        self._entries: dict[str, bytes] = {}

    def __contains__(self, id: str) -> bool:
        return id in self._entries

    def put(self, id: str, items: Items) -> None:
        """A conversation that no body could hold is not kept."""
        if len(entry := to_json(items)) > MAX_BODY_BYTES:
            return
        with self._lock:
            self._entries[id] = entry
            self._room -= len(entry) + _ENTRY_BYTES
            while self._room < 0:
                self._room += len(self._entries.pop(next(iter(self._entries)))) + _ENTRY_BYTES

    def get(self, id: str) -> Items | None:
        with self._lock:
            if (entry := self._entries.pop(id, None)) is None:
                return None
            self._entries[id] = entry
        return from_json(entry)
