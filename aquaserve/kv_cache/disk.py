"""The disk tier's store: a file for each page, in a private folder that several servers can share. No torch.

Everything lives in `aquaserve-kv`, inside the operator's folder. A page's file is named `<key in hex>.page`, and its
modification time is when it was last used. Version 1, which every later release must read, is little-endian:

    offset  size
         0     8  "AQUAPAGE"
         8     4  the version; every version starts with these two fields
        12    32  the key, so that a file under another's name is no hit
        44     8  the data's length
        52     4  the CRC-32 of bytes 0 to 51 followed by the data
        56        the data

Readers take no lock and delete nothing. Writers take turns, by `flock` on the file `ledger`, which holds the number
of pages and their files' bytes (8 bytes each, signed) and the CRC-32 of the two. A writer blanks the ledger, evicts,
writes `incoming`, renames it and fills the ledger in again. So whoever finds the ledger blank knows that a writer
died, and counts the folder anew. Nothing is synced: what a power cut tears fails its checksum.

A count also lists the pages by age. Whatever is stored or used later, by any server, is younger than all of that
list, so its oldest unchanged page is the least recently used of all. The folder is counted again only when the list
runs out, which takes a use or an eviction for each page on it. That count also mends what changed behind our back.

With a `max_age`, a thread removes from that list the pages that have gone unused for longer.
"""

import errno
import fcntl
import logging
import os
import re
import stat
import struct
import threading
import time
import uuid
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from aquaserve.system.errors import UserError

logger = logging.getLogger("aquaserve")

SUBFOLDER = "aquaserve-kv"
_LEDGER = "ledger"
_INCOMING = "incoming"
_PAGE_NAME = re.compile(r"[0-9a-f]{64}\.page")

_MAGIC = b"AQUAPAGE"
_VERSION = 1
_FIELDS = struct.Struct("<8sI32sQ")  # magic, version, key, length
_HEADER_BYTES = _FIELDS.size + 4
_TOTALS = struct.Struct("<qq")  # pages, bytes
_LEDGER_BYTES = _TOTALS.size + 4

_LOCK_SECONDS = 5.0  # a frozen server must not hang the others
_WARNING_INTERVAL_SECONDS = 60.0  # between two warnings of one kind
_SWEEP_SECONDS = 60.0  # at most, between two searches for expired pages


class _StoreError(Exception):
    """A fault that the OS doesn't report. Its message must be constant, since warnings are throttled by it."""


class DiskStore:
    """An LRU store of pages on disk. Thread-safe. After start-up nothing raises: a fault is a miss and a warning."""

    def __init__(self, folder: Path, max_bytes: int, max_age: float | None = None) -> None:
        self.path = folder.absolute() / SUBFOLDER
        self.max_bytes, self.max_age = max_bytes, max_age
        self._damaged: set[bytes] = set()  # keys whose files look whole but failed their checksum
        self._warned: dict[tuple[str, str], float] = {}
        self._last_use = 0
        self._state_lock = threading.Lock()  # guards the two above, and is never held across I/O
        self._write_lock = threading.Lock()  # guards the rest
        self._usage = (0, 0)
        self._by_age: list[tuple[int, str]] = []  # (last use, name) at the last count, the oldest last
        try:
            with self._folder(make=True) as directory, self._write_access(directory, recount=True):
                self._make_room(directory, 0)
        except (OSError, _StoreError) as error:
            if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.ETIMEDOUT):
                raise UserError(f"Cannot keep the KV cache in {self.path}: {_cause(error)}.") from None
            self._warn("count its pages", error)  # these pass, and meanwhile pages can be read
        if max_age:
            self.expire()
            pause = min(max_age / 10, _SWEEP_SECONDS)
            threading.Thread(target=_sweep, args=(weakref.ref(self), pause), name="kv-expiry", daemon=True).start()

    def get(self, key: bytes) -> bytearray | None:
        with self._warn_on_error("read a page"), self._folder() as directory, suppress(FileNotFoundError):
            with _open_page(directory, key) as (file, header, length):
                data = bytearray(length)
                if file.readinto(data) != length or header != _header(key, data):
                    self._damaged.add(key)
                    raise _StoreError("its checksum is wrong")
            with suppress(OSError):  # a disk that has turned read-only still gives hits
                self._mark_used(directory, _name(key))
            return data
        return None

    def put(self, key: bytes, data: bytes | memoryview) -> None:
        """Stores a page or, if it is already stored, only marks it as used."""
        with self._warn_on_error("store a page"), self._folder(make=True) as directory:
            if self._refresh(directory, key):
                return
            header = _header(key, data)
            size = len(header) + memoryview(data).nbytes
            if size > self.max_bytes:
                raise _StoreError("it is larger than the cap")
            with self._write_access(directory):
                if self._refresh(directory, key):  # stored while we waited
                    return
                self._drop(directory, _name(key))
                self._make_room(directory, size)
                self._write(directory, _name(key), header, data)
                self._add(1, size)
                self._damaged.discard(key)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks pages as used, the last most recently. Absent ones are ignored."""
        with self._warn_on_error("mark pages as used"), self._folder() as directory:
            for key in keys:
                with suppress(FileNotFoundError):
                    self._mark_used(directory, _name(key))

    def expire(self) -> None:
        """Removes the pages that no server has used for `max_age` seconds."""
        assert self.max_age
        limit = time.time_ns() - int(self.max_age * 1e9)
        with self._warn_on_error("remove old pages"), self._folder(make=True) as directory:  # noqa: SIM117
            with self._write_access(directory):
                self._remove_older(directory, limit)
                if not self._by_age:
                    self._recount(directory)
                    self._remove_older(directory, limit)

    def _remove_older(self, directory: int, limit: int) -> None:
        while self._by_age and self._by_age[-1][0] < limit:
            _, name = self._by_age.pop()
            if (status := _file_status(directory, name)) and status.st_mtime_ns < limit:
                self._drop(directory, name)

    def clear(self) -> None:
        """Removes every page, of all servers."""
        with self._warn_on_error("remove its pages"), self._folder(make=True) as directory:  # noqa: SIM117
            with self._write_access(directory, recount=True):
                while self._by_age:
                    self._drop(directory, self._by_age.pop()[1])

    def usage(self) -> tuple[int, int]:
        """The pages and bytes in the folder, of all servers, as of this one's last write. Never blocks."""
        return self._usage

    @contextmanager
    def _folder(self, make: bool = False) -> Iterator[int]:
        """Opens and checks the folder. Each call does so, since anyone may delete it and make it again."""
        if make and not os.path.lexists(self.path):
            with suppress(FileExistsError):
                self.path.mkdir(0o700, parents=True)
                self.path.chmod(0o700)
        try:
            directory = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            if self.path.is_symlink():
                raise _StoreError("the folder is a symbolic link") from None
            raise
        try:
            status = os.fstat(directory)
            if status.st_uid != os.geteuid():
                raise _StoreError("the folder belongs to another user")
            if status.st_mode & stat.S_IWOTH:
                raise _StoreError("the folder is not private, since anyone can write to it")
            if status.st_mode & 0o077:  # Kubernetes opens a volume to the pod's group at each start
                os.fchmod(directory, 0o700)
            yield directory
        finally:
            os.close(directory)

    @contextmanager
    def _write_access(self, directory: int, recount: bool = False) -> Iterator[None]:
        """Takes the exclusive right to add and remove files. The holder must keep `_usage` up to date."""
        with self._write_lock, _locked_ledger(directory) as ledger:
            totals = _read_totals(ledger)
            os.pwrite(ledger, bytes(_LEDGER_BYTES), 0)
            if recount or totals is None:
                self._recount(directory)
            else:
                self._usage = totals
            try:
                yield
            finally:  # or on a full disk each put would count the folder
                packed = _TOTALS.pack(*self._usage)
                os.pwrite(ledger, packed + _checksum(packed), 0)

    def _recount(self, directory: int) -> None:
        if _remove(directory, _INCOMING):
            self._warn("finish a write", _StoreError("its server died, and the partial file is now removed"))
        by_age, size = [], 0
        for name in filter(_PAGE_NAME.fullmatch, os.listdir(directory)):
            if status := _file_status(directory, name):
                by_age.append((status.st_mtime_ns, name))
                size += status.st_size
        self._by_age = sorted(by_age, reverse=True)
        self._usage = (len(by_age), size)

    def _make_room(self, directory: int, size: int) -> None:
        just_counted = False  # then no page is spared for being used since, or busy readers could hold us for ever
        while self._usage[1] > max(0, self.max_bytes - size):
            if not self._by_age:
                self._recount(directory)
                just_counted = True
                continue
            last_use, name = self._by_age.pop()
            status = _file_status(directory, name)
            if status and (just_counted or status.st_mtime_ns == last_use):
                self._drop(directory, name)

    def _drop(self, directory: int, name: str) -> None:
        status = _file_status(directory, name)
        if _remove(directory, name) and status:
            self._add(-1, -status.st_size)

    def _add(self, pages: int, size: int) -> None:
        self._usage = (self._usage[0] + pages, self._usage[1] + size)

    def _write(self, directory: int, name: str, header: bytes, data: bytes | memoryview) -> None:
        try:
            with open(_open_private(directory, _INCOMING, os.O_WRONLY | os.O_EXCL), "wb") as file:
                file.write(header)
                file.write(data)
            self._mark_used(directory, _INCOMING)
            os.rename(_INCOMING, name, src_dir_fd=directory, dst_dir_fd=directory)
        except BaseException:
            _remove(directory, _INCOMING)
            raise

    def _refresh(self, directory: int, key: bytes) -> bool:
        """Marks the page as used if, as far as its header tells, it is stored."""
        if key not in self._damaged:
            with suppress(OSError, _StoreError), _open_page(directory, key):
                self._mark_used(directory, _name(key))
                return True
        return False

    def _mark_used(self, directory: int, name: str) -> None:
        with self._state_lock:  # the kernel's own stamps are too coarse to order the pages of a prefix
            now = self._last_use = max(time.time_ns(), self._last_use + 1)
        os.utime(name, ns=(now, now), dir_fd=directory, follow_symlinks=False)

    @contextmanager
    def _warn_on_error(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(action, error)

    def _warn(self, action: str, error: Exception) -> None:
        kind, now = (action, _cause(error)), time.monotonic()
        with self._state_lock:
            if kind in self._warned and now - self._warned[kind] < _WARNING_INTERVAL_SECONDS:
                return
            self._warned[kind] = now
        logger.warning("The KV cache in %s could not %s: %s.", self.path, *kind)


def _sweep(store: "weakref.ref[DiskStore]", pause: float) -> None:
    """Has a store expire its pages, for as long as anything else uses it."""
    while True:
        time.sleep(pause)
        if not (alive := store()):
            return
        alive.expire()
        del alive


def _name(key: bytes) -> str:
    return f"{key.hex()}.page"


def _checksum(head: bytes, data: bytes | bytearray | memoryview = b"") -> bytes:
    return zlib.crc32(data, zlib.crc32(head)).to_bytes(4, "little")


def _header(key: bytes, data: bytes | bytearray | memoryview) -> bytes:
    fields = _FIELDS.pack(_MAGIC, _VERSION, key, memoryview(data).nbytes)
    return fields + _checksum(fields, data)


@contextmanager
def _open_page(directory: int, key: bytes) -> Iterator[tuple[BufferedReader, bytes, int]]:
    """Yields a page's file, at the start of its data, its header and the data's length. Checks all but the CRC."""
    # Without O_NONBLOCK, opening a FIFO waits for a writer.
    descriptor = os.open(_name(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise _StoreError("something else is in its file's place")
        with open(descriptor, "rb", closefd=False) as file:
            header = file.read(_HEADER_BYTES)
            magic, version, owner, length = _FIELDS.unpack_from(header.ljust(_HEADER_BYTES, b"\0"))
            if magic == _MAGIC and version > _VERSION:
                raise _StoreError("a newer release wrote it")
            if (magic, version, _HEADER_BYTES + length) != (_MAGIC, _VERSION, status.st_size):
                raise _StoreError("its file is damaged or cut short")
            if owner != key:
                raise _StoreError("its file holds another page")
            yield file, header, length
    finally:
        os.close(descriptor)


@contextmanager
def _locked_ledger(directory: int) -> Iterator[int]:
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.lstat(_LEDGER, dir_fd=directory).st_mode):
            _remove(directory, _LEDGER)
    ledger = _open_private(directory, _LEDGER, os.O_RDWR)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise OSError(errno.ETIMEDOUT, "another server keeps the folder locked")
            time.sleep(0.001)
        yield ledger
    finally:
        os.close(ledger)


def _read_totals(ledger: int) -> tuple[int, int] | None:
    raw = os.pread(ledger, _LEDGER_BYTES, 0)
    if raw[_TOTALS.size :] != _checksum(raw[: _TOTALS.size]):
        return None
    pages, size = _TOTALS.unpack_from(raw)
    return (pages, size) if min(pages, size) >= 0 else None


def _open_private(directory: int, name: str, flags: int) -> int:
    descriptor = os.open(name, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=directory)
    with suppress(OSError):  # this only gives back what the umask took from the owner
        os.fchmod(descriptor, 0o600)
    return descriptor


def _file_status(directory: int, name: str) -> os.stat_result | None:
    """The `lstat` of the regular file with this name, or None if there is none."""
    try:
        status = os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _remove(directory: int, name: str) -> bool:
    """Removes a file, and returns whether it existed. A folder of that name isn't ours, so it is only renamed."""
    try:
        if stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
            os.rename(name, f"{name}.{uuid.uuid4().hex}", src_dir_fd=directory, dst_dir_fd=directory)
        else:
            os.unlink(name, dir_fd=directory)
    except FileNotFoundError:
        return False
    return True


def _cause(error: Exception) -> str:
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else str(error)
