"""Reads the files that users hand us, however their editor saved them."""

import codecs
import json
from pathlib import Path

from aquaserve.errors import UserError

_MARKS = (  # UTF-32's first, since one of them begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Any line ending becomes a newline."""
    try:
        raw = path.expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not {encoding.upper()} text: see byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} has NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    # Files that were joined with `cat` each bring their own mark.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")
    if not text.strip():
        raise UserError(f"{path} has no text.")
    return text


def read_json_lines(path: Path) -> list[tuple[int, object]]:
    """Each value, with the number of its line. Blank lines are skipped."""
    values = []
    for number, line in enumerate(read_text(path).split("\n"), 1):  # not splitlines: U+2028 is legal in a string
        if line.strip():
            try:
                values.append((number, json.loads(line)))
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, line {number}, is not JSON: {error.msg} at column {error.colno}.") from None
    return values
