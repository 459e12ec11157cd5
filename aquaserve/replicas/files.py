"""Files of one node, for replicas on nodes that may not see them. No Ray."""

import fcntl
import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from aquaserve.system.cache_folder import cache_folder
from aquaserve.system.errors import UserError

logger = logging.getLogger("aquaserve")

PIECE_BYTES = 32 << 20
_MODEL_SUFFIXES = {".json", ".jinja", ".txt", ".model", ".safetensors"}

Read = Callable[[Path, int], bytes]  # `read_piece`, on the node that has the files


def read_piece(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(PIECE_BYTES)


@dataclass(frozen=True)
class Files:
    """A listing of files in one node's folder, by which another node finds or copies them."""

    folder: Path
    # Each name, size and time. Two fine-tunes at one path on two nodes differ only in the last.
    listing: tuple[tuple[str, int, int], ...]

    @classmethod
    def of(cls, folder: Path, names: Iterable[str]) -> Self:
        found = {name: (folder / name).stat() for name in sorted(names)}
        return cls(folder.absolute(), tuple((name, stat.st_size, int(stat.st_mtime)) for name, stat in found.items()))

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        return cls.of(folder, (file.name for file in folder.iterdir() if file.suffix in _MODEL_SUFFIXES))

    def here(self, read: Read) -> Path:
        """A folder of this node that holds them: their own, or else a copy that its replicas share."""
        try:
            if self == Files.of(self.folder, (name for name, _, _ in self.listing)):
                return self.folder
        except OSError:
            pass
        copies = cache_folder() / "copies"
        copy = copies / hashlib.sha256(repr(self).encode()).hexdigest()[:24]
        try:
            copies.mkdir(parents=True, exist_ok=True)
            with copy.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not copy.exists():
                    logger.info("This node lacks files of %s. Copying them to %s.", self.folder, copy)
                    self._copy(read, copy.with_suffix(".partial")).rename(copy)
        except OSError as error:
            raise UserError(f"Can't copy files of {self.folder} to {copies}: {error.strerror or error}.") from None
        return copy

    def _copy(self, read: Read, target: Path) -> Path:
        shutil.rmtree(target, ignore_errors=True)  # of a replica that died while copying
        target.mkdir()
        for name, size, _ in self.listing:
            with (target / name).open("wb") as file:
                file.writelines(read(self.folder / name, offset) for offset in range(0, size, PIECE_BYTES))
                if file.tell() != size:
                    raise UserError(f"{self.folder / name} has changed since the server started.")
                file.flush()
                os.fsync(file.fileno())
        return target
