"""Pieces of a grammar in llguidance's Lark syntax."""

import json
from collections.abc import Mapping
from typing import Any

MAX_GRAMMAR_LENGTH = 1 << 18
TOO_LONG = f"its grammar is longer than {MAX_GRAMMAR_LENGTH} characters"
ANY_TEXT = "/(?s:.*)/"
# Enough to indent JSON, and too little for a model to get lost in.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,24}"}

Rules = dict[str, str]
TagIds = Mapping[str, int]


def quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark's strings take no raw DEL


def tags(tag_ids: TagIds, *texts: str) -> str:
    """These in turn, each as its token if it has one."""
    return " ".join(
        f"<[{tag_ids[text]}]>" if text in tag_ids and not text.isspace() else quoted(text) for text in texts if text
    )


def json_rule(schema: dict[str, Any]) -> str:
    return "%json " + quoted(schema | {"x-guidance": _JSON_OPTIONS})  # a client's own options could lift the bound


def text_until(name: str, tag: str, tag_ids: TagIds) -> Rules:
    """A rule for any text up to the first `tag`, which it includes."""
    return {name if tag in tag_ids else f"{name}[lazy]": f"{ANY_TEXT} {tags(tag_ids, tag)}"}
