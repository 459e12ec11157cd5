"""Reads the files that users hand us, however their editor saved them."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from aquaserve.system.errors import UserError

_MARKS = (  # UTF-32's first, since one of them begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JINJA = ("{{", "{%")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, and no tokenizer takes it


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Any line ending becomes a newline."""
    try:
        raw = Path(os.path.expanduser(path)).read_bytes()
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
    """Reads JSON Lines as (line number, value) pairs. Blank lines are skipped."""
    return list(_json_lines(read_text(path), path))


def read_corpus(path: Path) -> str:
    """Reads plain text as it is, or the texts of JSON records with a blank line between them.

    A file is taken for records if its name or its first line says so. A .txt file is, only if all of it is records.
    """
    text, suffix = read_text(path), path.suffix.lower()
    if suffix != ".txt" and isinstance(array := _json_or_none(text), list):
        texts = [_text_of(record, f"{path}, item {number},") for number, record in enumerate(array, 1)]
    elif suffix in (".jsonl", ".ndjson") or isinstance(_json_or_none(text.lstrip().partition("\n")[0]), dict):
        try:
            texts = [_text_of(record, f"{path}, line {number},") for number, record in _json_lines(text, path)]
        except UserError as error:
            if suffix == ".txt":
                return text
            raise UserError(f"{error} To use the file as plain text, name it .txt.") from None
    else:
        return text
    if not (texts := [one for one in texts if one.strip()]):
        raise UserError(f"{path} has no text.")
    return _LONE_SURROGATE.sub("\ufffd", "\n\n".join(texts))


def read_chat_template(given: str) -> str:
    """Reads --chat-template: a file or the template itself, as in vLLM, or a tokenizer's JSON that holds one."""
    if any(mark in given for mark in _JINJA) and not os.path.exists(given):
        return _checked_template(given, "--chat-template")
    template = read_text(Path(given))
    if isinstance(fields := _json_or_none(template), dict):
        template = fields.get("chat_template", "")
    if not isinstance(template, str) or not any(mark in template for mark in _JINJA):
        raise UserError(f"{given} holds neither a Jinja template nor a JSON object with one as its chat_template.")
    return _checked_template(template, given)


def _checked_template(template: str, source: str) -> str:
    """Returns the template if it is valid Jinja. Otherwise the server would start, and then refuse every chat."""
    import jinja2  # `--help` can do without it

    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)  # a tag that transformers adds
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{source}, line {error.lineno}, is not valid Jinja: {error.message}") from None
    return template


def _json_lines(text: str, path: Path) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(text.split("\n"), 1):  # not splitlines: U+2028 is legal in a string
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number}, is not JSON: {error.msg} at column {error.colno}.") from None
        except (ValueError, RecursionError):
            raise UserError(f"{path}, line {number}, has too long a number or too deep a nesting.") from None


def _json_or_none(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _text_of(record: object, where: str) -> str:
    match record:
        case str(text) | {"text": str(text)} | {"content": str(text)}:
            return text
        case {"prompt": str(prompt), "completion": str(completion)}:
            return prompt + completion
        case {"prompt": str(prompt)}:
            return prompt
        case {"messages": list(messages)}:
            return "\n\n".join(text for message in messages for text in _texts_of_message(message, where))
    has = f" Its fields are: {', '.join(map(repr, record))[:200]}." if isinstance(record, dict) and record else ""
    raise UserError(f"{where} needs a string named text, content or prompt, or a list named messages.{has}")


def _texts_of_message(message: object, where: str) -> list[str]:
    match message:
        case {"content": list(parts)}:
            return [_text_of(part, where) for part in parts]
        case {"tool_calls": list(), **rest} if not rest.get("content"):
            return []
    return [_text_of(message, where)]


def refuse_lfs_pointer(path: Path) -> None:
    """Raises UserError if a file is the stub that a clone without Git LFS leaves in its place."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.")
