"""The log, as text or as JSON. A thread writes it, so a pipe that nobody reads costs lines and holds up nothing."""

import json
import logging
import os
import queue
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

FORMATS = ("text", "json")
BACKLOG_LINES = 10_000
_FLUSH_SECONDS = 1.0
_INHERITED = "_AQUASERVE_LOG"  # the format and the level, for child processes


class _Formatter(logging.Formatter):
    """One line for each record. The `fields` that `log_fields` gives a record are keys of its JSON."""

    def __init__(self, form: str, source: str) -> None:
        super().__init__()
        self._json, self._source = form == "json", source

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        if not self._json:
            return f"{when} {record.levelname} {self._source and f'{self._source}: '}{super().format(record)}"
        line = {"time": when, "level": record.levelname, "source": self._source, "message": record.getMessage()}
        line["exception"] = self.formatException(record.exc_info) if record.exc_info else ""
        return json.dumps({key: value for key, value in line.items() if value} | getattr(record, "fields", {}))


class _BackgroundHandler(logging.Handler):
    """Queues lines for standard error. When the queue is full it drops them, and later says how many."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(BACKLOG_LINES)
        self._dropped = 0
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
            if self._dropped:
                notice = {"levelname": "WARNING", "msg": f"{self._dropped} lines were dropped, since none was read."}
                line = f"{self.format(logging.makeLogRecord(notice))}\n{line}"
            self._lines.put_nowait(line)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        """Waits a bounded time for the queued lines to be written."""
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, _FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            data = f"{self._lines.get()}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while data:  # not by sys.stderr, whose lock a blocked write would keep from the interpreter's exit
                    data = data[os.write(2, data) :]
            self._lines.task_done()


def configure(form: str = "", level: str = "", *, source: str = "", force: bool = False) -> None:
    """Sets up this process's log. With no `form` and `level` it takes its parent's. `source` marks its lines."""
    inherited_form, _, inherited_level = os.environ.get(_INHERITED, "text INFO").partition(" ")
    form, level = form or inherited_form, level or inherited_level
    os.environ[_INHERITED] = f"{form} {level}"
    logging.getLogger("aquaserve").setLevel(level)
    if force or not logging.root.handlers:
        (handler := _BackgroundHandler()).setFormatter(_Formatter(form, source))
        logging.basicConfig(handlers=[handler], force=True)
        logging.captureWarnings(True)


def flush() -> None:
    for handler in logging.root.handlers:
        handler.flush()


def log_fields(logger: logging.Logger, title: str, **fields: Any) -> None:
    """Logs a line of key=value pairs. A value that is not one plain word is quoted, so it can't forge a line."""

    def shown(value: object) -> str:
        text = f"{value:.3f}s" if isinstance(value, float) else "-" if value is None else str(value)
        return text if text.isascii() and text.isprintable() and not {*' "'} & {*text} else json.dumps(text)

    pairs = "".join(f" {key}={shown(value)}" for key, value in fields.items() if key not in ("id", "path"))
    logger.info("%s%s", title, pairs, extra={"fields": fields})
