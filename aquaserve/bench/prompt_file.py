"""Reads a user's own workload: text with a prompt on each line, JSON Lines, or a JSON array."""

import json
from pathlib import Path

from aquaserve.bench.workloads import Turn
from aquaserve.system.errors import UserError
from aquaserve.system.user_files import read_json_lines, read_text


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str | list | None)


def _turn(value: object, where: str, max_tokens: int, chat: bool) -> Turn:
    fields = {name: field for name, field in value.items() if field is not None} if isinstance(value, dict) else {}
    if ("prompt" in fields) == ("messages" in fields):
        raise UserError(f'{where} must be an object with either "prompt" or "messages".')
    if "prompt" in fields:
        if not isinstance(fields["prompt"], str) or not fields["prompt"].strip():
            raise UserError(f'{where} has a "prompt" that is empty, or is not a string.')
        messages = [{"role": "user", "content": fields["prompt"]}]
    elif not chat:
        raise UserError(f'{where} has "messages", which --endpoint completions can\'t send.')
    elif not (isinstance(messages := fields["messages"], list) and messages and all(map(_is_message, messages))):
        raise UserError(f'{where} has "messages" that are not a list of objects with a "role" and a "content".')
    limit = fields.get("max_completion_tokens", fields.get("max_tokens", max_tokens))
    if type(limit) not in (int, float) or limit < 1 or limit % 1:  # a data frame with gaps writes 16.0
        raise UserError(f'{where} has a "max_tokens" of {limit!r}, which is not a whole number above 0.')
    return Turn(tuple(messages), int(limit))


def _array(text: str, path: Path) -> list[object] | None:
    """The items of a file that is one JSON array. Text may start with a bracket too, unless it is named .json."""
    if not text.lstrip().startswith("["):
        return None
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json":
            raise UserError(f"{path} is not valid JSON: {error}.") from None
        return None
    if not items:
        raise UserError(f"{path} has no prompts.")
    return list(items)


def read_prompts(path: Path, max_tokens: int, chat: bool) -> list[Turn]:
    suffix, text = path.suffix.lower(), read_text(path)
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path} is a table. Give text with a prompt on each line, or JSON Lines.")
    if suffix != ".txt" and (items := _array(text, path)) is not None:
        records = ({"prompt": item} if isinstance(item, str) else item for item in items)
        return [_turn(one, f"{path}, item {number},", max_tokens, chat) for number, one in enumerate(records, 1)]
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and text.lstrip().startswith("{")):
        return [_turn(value, f"{path}, line {number},", max_tokens, chat) for number, value in read_json_lines(path)]
    lines = filter(None, map(str.strip, text.split("\n")))
    return [Turn(({"role": "user", "content": line},), max_tokens) for line in lines]
