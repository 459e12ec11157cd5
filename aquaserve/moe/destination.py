"""The folder that a conversion writes, which is also all that it needs to resume.

A file appears whole or not at all. `config.json` comes last, and no loader takes a folder without one for a model.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors.torch import save
from torch import Tensor

from aquaserve.models.loading.configs import read_json
from aquaserve.system.atomic import replacing
from aquaserve.system.errors import UserError

UNFINISHED = ".unfinished"


class Destination:
    """Writes a conversion's files atomically, and records its settings so that it can be resumed."""

    def __init__(self, folder: Path, settings: Mapping[str, object]) -> None:
        self.folder, self.scratch, self._settings = folder, folder / UNFINISHED, settings
        self._record = self.scratch / "settings.json"

    @property
    def begun(self) -> bool:
        return self._record.exists()

    def check_settings(self) -> None:
        recorded = read_json(self._record) if self.begun else self._settings
        for name, value in self._settings.items():
            if recorded.get(name) != value:
                raise UserError(
                    f"{self.folder} holds an unfinished conversion whose {name} was {recorded.get(name)}, not {value}. "
                    "Repeat its settings to resume it, or delete the folder."
                )

    def check_room(self, size: int) -> None:
        """Raises UserError unless the disk can hold `size` bytes in all, counting those already written."""
        needed = size - sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())
        free = shutil.disk_usage(self.folder).free
        if free < needed:
            raise UserError(
                f"{self.folder} needs {needed / 2**20:,.0f} MiB more, but its disk has {free / 2**20:,.0f} MiB free."
            )

    def write(self, path: Path, content: bytes) -> None:
        if not self.begun:  # only now, so that a run which achieved nothing doesn't bind the next to its settings
            self._replace(self._record, json.dumps(self._settings).encode())
        self._replace(path, content)

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        self.write(path, save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, {"format": "pt"}))

    def write_json(self, name: str, content: Mapping[str, object]) -> None:
        self.write(self.folder / name, json.dumps(content, indent=2).encode() + b"\n")

    def _replace(self, path: Path, content: bytes) -> None:
        draft = self.scratch / "draft"
        try:
            with replacing(path, draft):
                draft.write_bytes(content)
        except OSError as error:
            raise UserError(f"Can't write {path}: {error.strerror}. The same command will resume from here.") from None


@contextmanager
def open_destination(folder: Path, settings: Mapping[str, object]) -> Iterator[Destination]:
    """Locks the output folder, which must be new, empty, or an interrupted run's with the same `settings`."""
    destination, existed = Destination(folder, settings), os.path.lexists(folder)
    lock = FileLock(destination.scratch / "lock", blocking=False)
    try:
        if existed and not destination.scratch.is_dir() and (not folder.is_dir() or _has_files(folder)):
            raise UserError(f"{folder} is occupied. Give --out a new or an empty folder.")
        destination.scratch.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another conversion is writing to {folder}.") from None
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}.") from None
    try:
        destination.check_settings()
        yield destination
        shutil.rmtree(destination.scratch, ignore_errors=True)
    except BaseException:
        if not destination.begun:
            shutil.rmtree(destination.scratch, ignore_errors=True)
            if not existed:
                with suppress(OSError):
                    folder.rmdir()
        raise
    finally:
        lock.release()


def _has_files(folder: Path) -> bool:
    return any(entry.name != "lost+found" for entry in folder.iterdir())  # which an empty volume has
