"""The lower tiers, which keep records after the arena evicts them: host memory, and then disk.

A record is written through to both as soon as it is encoded, so evicting it costs nothing. All the waiting is done by
background threads, on copies that they own, so a step never waits for a tier and an abort never races with one.
Whatever goes wrong here is only a miss.

Snapshots of recurrent states are kept in the same way. Pages that no snapshot follows are of no use to such a model.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from contextlib import ExitStack, contextmanager
from itertools import count
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kv_cache.cache import KVCache, stored_blocks
from aquaserve.kv_cache.disk import DiskStore
from aquaserve.kv_cache.host import HostStore
from aquaserve.kv_cache.layout import PageAddress
from aquaserve.kv_cache.stored import StoredForm, page_form, state_form

log = logging.getLogger("aquaserve")

READ_TIMEOUT_SECONDS = 2.0  # a request waits this long for a read, and then computes the pages instead
BACKLOG_STEPS = 3  # a page is copied once the step after its own has been queued, and the copying takes time
DISK_BACKLOG_BYTES = 1 << 30
PINNED_BUFFERS = 4
SNAPSHOT_BACKLOG = 4  # they are large, and each waits as a copy

Save = tuple[bytes, tuple[PageAddress, ...]]  # a key, and its page in each group or else a snapshot


class _WriteQueue:
    """One tier's writes, which a thread makes in order. Past a backlog they are dropped."""

    def __init__(self, name: str, backlog: int) -> None:
        self._name, self._dropping = name, False
        self._thread, self._room = ThreadPoolExecutor(1, "kv-write"), threading.Semaphore(backlog)

    def reserve(self) -> bool:
        """Takes room for one `submit`, if there is any."""
        if self._room.acquire(blocking=False):
            return True
        if not self._dropping:
            log.warning("The cache's %s can't keep up, so some pages will not be saved to it.", self._name)
        self._dropping = True
        return False

    def submit(self, job: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                job(*arguments)
            except Exception as error:
                log.warning("A page was not saved: %s", error)
            finally:
                self._room.release()

        self._thread.submit(run)

    def flush(self) -> None:
        self._thread.submit(int).result()


class TierManager:
    """Copies records between the arena and the lower tiers, when a step's plan says so. Only the leader has one."""

    def __init__(
        self, cache: KVCache, namespace: bytes, host: HostStore | None, disk: DiskStore | None, seqs: int
    ) -> None:
        """`namespace` identifies all that a record depends on, other than its tokens and the salt."""
        self.host, self.disk = host, disk
        self._cache, self._namespace, self._device = cache, namespace, cache.ops.device
        self._page_form, self._first_page_form = (page_form(cache.placement, first=first) for first in (False, True))
        self._state_form, self._peers = state_form(cache.placement), cache.ops.peers
        layout, on_gpu = cache.layout, self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if on_gpu else None
        self._buffers: SimpleQueue[Tensor] = SimpleQueue()  # that all copies to and from the device pass through
        self._snapshots = threading.Semaphore(SNAPSHOT_BACKLOG)
        self._window = min((group.heads.window for group in cache.groups if group.heads.window), default=0)
        for _ in range(PINNED_BUFFERS):
            size = max(layout.page.record + layout.page.sinks, layout.state) * layout.block_bytes * self._peers.workers
            self._buffers.put(torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu))
        backlog = BACKLOG_STEPS * layout.staging_pages + layout.held_pages + seqs
        self._to_host = _WriteQueue("host tier", backlog)  # all pages pass through it
        self._to_disk = _WriteQueue("disk tier", max(backlog, DISK_BACKLOG_BYTES // self._page_form.nbytes))
        self._readers, self._pages = ThreadPoolExecutor(2, "kv-read"), ThreadPoolExecutor(8, "kv-page")
        self._unencoded: list[Save] = []  # saves whose records are still to come
        self._reads: dict[Future[list[Tensor]], float] = {}  # unfinished ones, with their deadlines
        self._fetches: dict[int, Future[list[Tensor]] | None] = {}  # by id, until they are reported
        self._fetched: dict[int, list[Tensor]] = {}

    def save(self, saves: Sequence[Save]) -> None:
        """Starts saving these pages, and those of earlier calls, as far as their records have been encoded."""
        waiting, self._unencoded, ready = [*self._unencoded, *saves], [], []
        coming = self._cache.coming_blocks() if waiting else frozenset()
        for save in waiting:
            snapshot = self._is_snapshot(save[1])
            if not coming.isdisjoint(stored_blocks(save[1])):
                self._unencoded.append(save)
            elif snapshot and not self._snapshots.acquire(blocking=False):
                continue
            elif self._to_host.reserve():
                ready.append(save)
            elif snapshot:
                self._snapshots.release()
        if ready:
            numbers = [stored_blocks(pages) for _, pages in ready]
            copies = self._peers.run(self._cache.copies, np.concatenate(numbers))
            copied = torch.cuda.current_stream(self._device).record_event() if self._stream else None
            for save, own in zip(ready, copies.split_with_sizes(list(map(len, numbers)), 1), strict=True):
                self._to_host.submit(self._write, *save, own, copied)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks a prefix's pages as used: its start most recently, since the rest is useless without it."""
        if keys and self._to_host.reserve():
            kinds = (False, True) if self._state_form else (False,)
            stored = [self._stored_key(key, page, kind) for page, key in enumerate(keys) for kind in kinds]
            self._to_host.submit(self._touch, stored[::-1])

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
        return {id: max(len(found) - bool(self._state_form), 0) for id, found in self._fetched.items()}

    def install(self, id: int, pages: Sequence[Sequence[PageAddress]]) -> None:
        """Puts the records that a fetch found in their pages' blocks, and its snapshot in the state that ends them."""
        found = self._fetched.pop(id)
        assert len(found) == len(pages)
        for data in found if self._stream else ():
            data.record_stream(torch.cuda.current_stream(self._device))
        with self._peers.together(self._cache.install, pages):
            self._cache.install(pages, found)

    def wait(self, seconds: float) -> None:
        """Waits a moment for a read to end, in a step that has nothing else to do."""
        wait_for([read for read in self._reads if not read.done()], seconds, "FIRST_COMPLETED")

    def flush(self) -> None:
        """Waits until all that was saved is written."""
        self._to_host.flush()
        self._to_disk.flush()

    def clear(self, disk: bool) -> None:
        """Forgets every save and fetch that is under way, and empties the host tier and if asked the `disk`."""
        self._unencoded, self._fetches, self._fetched = [], {}, {}
        wait_for(self._reads, READ_TIMEOUT_SECONDS)  # what they find on disk goes to the host tier
        self._to_host.flush()
        if self.host:
            self.host.clear()
        if self.disk and disk:
            self._to_disk.flush()
            self.disk.clear()

    def _is_snapshot(self, pages: Sequence[PageAddress]) -> bool:
        return pages[0].group == len(self._cache.groups)

    def _form(self, page: int, snapshot: bool = False) -> StoredForm:
        return self._state_form if snapshot and self._state_form else self._page_form if page else self._first_page_form

    def _stored_key(self, key: bytes, page: int, snapshot: bool = False) -> bytes:
        """The key of a page, or of the snapshot after it. A page within every window doesn't depend on their size."""
        key += f" window {self._window}".encode() if 0 < self._window < (page + 1) * PAGE else b""
        return key + b" snapshot" if snapshot else key

    def _disk_key(self, key: bytes) -> bytes:
        return hashlib.sha256(self._namespace + key).digest()

    @contextmanager
    def _buffer(self, size: int) -> Iterator[Tensor]:
        """Lends a pinned buffer, and has copies go by the tiers' own stream."""
        buffer = self._buffers.get()
        try:
            with torch.cuda.stream(self._stream):
                yield buffer[:size]
        finally:
            self._buffers.put(buffer)

    def _write(self, key: bytes, pages: Sequence[PageAddress], blocks: Tensor, copied: torch.cuda.Event | None) -> None:
        snapshot = self._is_snapshot(pages)
        key = self._stored_key(key, pages[0].number, snapshot)
        with ExitStack() as backlog:
            if snapshot:
                backlog.callback(self._snapshots.release)
            if copied:
                copied.synchronize()
            with self._buffer(blocks.nbytes) as buffer:
                arrived = buffer.view(blocks.shape).copy_(blocks).numpy()
                held = (dict(zip(stored_blocks(pages), own, strict=True)) for own in arrived)
                data = np.concatenate([part for own in held for part in self._cache.stored_parts(pages, own)])
            data = self._form(pages[0].number, snapshot).join(data)
            if self.host:
                self.host.put(key, data)
            if self.disk and self._to_disk.reserve():
                self._to_disk.submit(_put, self.disk, self._disk_key(key), data, backlog.pop_all())

    def _touch(self, keys: Sequence[bytes]) -> None:
        if self.host:
            self.host.touch(keys)
        if self.disk and self._to_disk.reserve():
            self._to_disk.submit(self.disk.touch, [self._disk_key(key) for key in keys])

    def _read(self, keys: Sequence[bytes], first_page: int) -> list[Tensor]:
        # Most reads miss at once. After a hit the rest go together, since a disk is far quicker with a queue.
        if (first := self._read_page(keys[0], first_page)) is None:
            return []
        found = [first]
        for data in self._pages.map(self._read_page, keys[1:], count(first_page + 1)):
            if data is None:
                break
            found.append(data)
        while self._state_form and found:
            last = len(found) - 1
            if (
                state := self._get(self._stored_key(keys[last], first_page + last, True), self._state_form)
            ) is not None:
                return [*found, state]
            found.pop()
        return found

    def _read_page(self, key: bytes, page: int) -> Tensor | None:
        return self._get(self._stored_key(key, page), self._form(page))

    def _get(self, key: bytes, form: StoredForm) -> Tensor | None:
        if (data := self.host.get(key) if self.host else None) is None:
            raw = self.disk.get(self._disk_key(key)) if self.disk else None
            if raw is None or len(raw) != form.nbytes:
                return None
            data = np.frombuffer(raw, np.uint8)
            if self.host:
                self.host.put(key, data)
        held = form.split(data)
        if not self._stream:
            return torch.from_numpy(held)
        with self._buffer(held.size) as buffer:
            buffer.numpy()[:] = held.ravel()
            return buffer.to(self._device).view(held.shape)


def _put(disk: DiskStore, key: bytes, data: np.ndarray, afterwards: ExitStack) -> None:
    with afterwards:
        disk.put(key, data.data)
