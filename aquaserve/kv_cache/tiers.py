"""The lower tiers, which keep records after the arena evicts them: host memory, and then disk.

A record is written through to both as soon as it is sealed, so evicting it costs nothing. All the waiting is done by
background threads, on copies that they own, so a step never waits for a tier and an abort never races with one.
Whatever goes wrong here is only a miss.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from itertools import count
from typing import Any

import torch
from torch import Tensor

from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.disk import DiskStore
from aquaserve.kv_cache.host import HostStore
from aquaserve.kv_cache.layout import PageAddress

log = logging.getLogger("aquaserve")

READ_TIMEOUT_SECONDS = 2.0  # a request waits this long for a read, and then computes the pages instead
BACKLOG_BYTES = 256 << 20  # of records waiting to be written. More are not saved.


class TierManager:
    """Copies records between the arena and the lower tiers, when a step's plan says so."""

    def __init__(self, cache: KVCache, namespace: bytes, host: HostStore | None, disk: DiskStore | None) -> None:
        """`namespace` identifies all that a record depends on, other than its tokens and the salt."""
        self.host, self.disk = host, disk
        self._cache, self._namespace, self._device = cache, namespace, cache.ops.device
        self._record_bytes, self._sink_bytes = cache.stored_sizes()
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._readers, self._writer = ThreadPoolExecutor(2, "kv-read"), ThreadPoolExecutor(1, "kv-write")
        self._pages = ThreadPoolExecutor(8, "kv-page")
        self._backlog = threading.Semaphore(max(64, BACKLOG_BYTES // self._record_bytes))
        self._reads: dict[Future[list[Tensor]], float] = {}  # unfinished ones, with their deadlines
        self._fetches: dict[int, Future[list[Tensor]] | None] = {}  # by id, until they are reported
        self._fetched: dict[int, list[Tensor]] = {}
        self._dropping = False

    def save(self, key: bytes, page: Sequence[PageAddress]) -> None:
        if self._reserve():
            data = torch.cat(self._cache.stored_parts(page))
            gathered = torch.cuda.current_stream(self._device).record_event() if self._stream else None
            self._write_later(self._write, key, data, gathered)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks a prefix's pages as used: its start most recently, since the rest is useless without it."""
        if keys and self._reserve():
            self._write_later(self._touch, keys[::-1])

    def fetch(self, id: int, keys: Sequence[bytes], first_page: int) -> None:
        """Starts reading consecutive pages, as far as the first miss. `finished_fetches` gives the result."""
        now = time.monotonic()
        self._reads = {read: deadline for read, deadline in self._reads.items() if not read.done()}
        hangs = any(deadline < now for deadline in self._reads.values())  # then don't queue behind it
        self._fetches[id] = read = None if hangs else self._readers.submit(self._read, keys, first_page)
        if read:
            self._reads[read] = now + READ_TIMEOUT_SECONDS

    def finished_fetches(self) -> dict[int, int]:
        """Maps each ended fetch's id to the pages that it found. They can be installed until the next call."""
        self._fetched = {}
        for id, read in list(self._fetches.items()):
            if read and not read.done() and time.monotonic() < self._reads[read]:
                continue
            del self._fetches[id]
            self._fetched[id] = []
            if read and (fault := read.exception() if read.done() else "a read is slow"):
                log.warning("Cached pages will be computed again: %s.", fault)
                read.cancel()
            elif read:
                self._fetched[id] = read.result()
        return {id: len(records) for id, records in self._fetched.items()}

    def install(self, id: int, pages: Sequence[Sequence[PageAddress]]) -> None:
        """Puts the records that a fetch found in their pages' blocks."""
        for page, data in zip(pages, self._fetched.pop(id), strict=True):
            if self._stream:
                data.record_stream(torch.cuda.current_stream(self._device))
            parts = self._cache.stored_parts(page)
            torch.split_with_sizes_copy(data, [len(part) for part in parts], out=parts)

    def wait(self, seconds: float) -> None:
        """Waits a moment for a read to end, in a step that has nothing else to do."""
        wait_for([read for read in self._reads if not read.done()], seconds, "FIRST_COMPLETED")

    def flush(self) -> None:
        """Waits until all that was saved is written."""
        self._writer.submit(int).result()

    def _reserve(self) -> bool:
        if self._backlog.acquire(blocking=False):
            return True
        if not self._dropping:
            log.warning("The cache's lower tiers can't keep up, so some pages will not be saved to them.")
        self._dropping = True
        return False

    def _write_later(self, job: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                job(*arguments)
            except Exception as error:
                log.warning("A page was not saved: %s", error)
            finally:
                self._backlog.release()

        self._writer.submit(run)

    def _disk_key(self, key: bytes) -> bytes:
        return hashlib.sha256(self._namespace + key).digest()

    def _write(self, key: bytes, data: Tensor, gathered: torch.cuda.Event | None) -> None:
        if gathered:
            gathered.synchronize()
        with torch.cuda.stream(self._stream):
            if self.host:
                self.host.put(key, data)
            if self.disk:
                self.disk.put(self._disk_key(key), data.cpu().numpy().data)

    def _touch(self, keys: Sequence[bytes]) -> None:
        if self.host:
            self.host.touch(keys)
        if self.disk:
            self.disk.touch([self._disk_key(key) for key in keys])

    def _read(self, keys: Sequence[bytes], first_page: int) -> list[Tensor]:
        # Most reads miss at once. After a hit the rest go together, since a disk is far quicker with a queue.
        if (first := self._read_page(keys[0], first_page)) is None:
            return []
        found = [first]
        for data in self._pages.map(self._read_page, keys[1:], count(first_page + 1)):
            if data is None:
                break
            found.append(data)
        return found

    def _read_page(self, key: bytes, page: int) -> Tensor | None:
        with torch.cuda.stream(self._stream):
            if self.host and (data := self.host.get(key)) is not None:
                return data
            raw = self.disk.get(self._disk_key(key)) if self.disk else None
            if raw is None or len(raw) != self._record_bytes + (not page) * self._sink_bytes:
                return None
            data = torch.frombuffer(raw, dtype=torch.uint8)
            if self.host:
                self.host.put(key, data)
            return data.to(self._device)
