"""Keeps a batch's results as they come, beside its output, so that a run which was killed can go on."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from aquaserve.server.batch.rows import Row
from aquaserve.system.atomic import replacing
from aquaserve.system.errors import UserError


class Journal:
    """Lines of output, in the order in which their rows ended."""

    def __init__(self, file: BinaryIO, path: Path, output: Path) -> None:
        self._file, self._path, self._output = file, path, output
        self._places: dict[str, tuple[int, int]] = {}  # each row's offset and length
        self.failed: set[str] = set()
        self._end = 0
        file.seek(0)
        for line in file:
            if line.endswith(b"\n"):  # or a kill cut it short
                self._note(line)
        file.truncate(self._end)

    def __contains__(self, row: Row) -> bool:
        return row.id in self._places

    def add(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        self._note(line)

    def finish(self, rows: Sequence[Row]) -> None:
        """Writes the output, whole and in the order of the rows, and deletes the journal."""
        draft = self._path.with_suffix(".draft")
        with replacing(self._output, draft), draft.open("wb") as out:
            for offset, length in (self._places[row.id] for row in rows):
                out.write(os.pread(self._file.fileno(), length, offset))
        self._path.unlink()

    def _note(self, line: bytes) -> None:
        with suppress(ValueError, LookupError, TypeError):  # a damaged line's row is run again
            fields = json.loads(line)
            (self.failed.add if fields["error"] else self.failed.discard)(fields["id"])
            self._places[fields["id"]] = self._end, len(line)
        self._end += len(line)


def journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    """Raises UserError if the output can't be written, now or later. An empty journal is not left behind."""
    if output.exists() and not output.is_file():
        raise UserError(f"{output} is not a plain file. Name one, to write the results to.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with (path := journal_path(output)).open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                yield Journal(file, path, output)
            finally:
                if not os.fstat(file.fileno()).st_size:
                    path.unlink(missing_ok=True)
    except BlockingIOError:
        raise UserError(f"Another run is writing {output}.") from None
    except OSError as error:
        raise UserError(f"Can't write {error.filename or output}: {error.strerror}.") from None
