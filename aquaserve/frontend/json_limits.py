"""Limits on the shape of a client's JSON, since its size alone bounds too little.

Parsed, `[],` takes twenty times its bytes, and the parser holds the GIL. A template that indents its tools then writes
each value behind spaces for every level above it.
"""

import json
import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

MAX_PARTS = 1 << 18
MAX_DEPTH = 64

_PART = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[{]', re.DOTALL)  # numbers go free, since token ids are many


def check_parts(*texts: str | bytes) -> None:
    """Raises ValueError if these have too many parts between them. It builds none, and stops at the limit."""
    if sum(map(len, texts)) <= MAX_PARTS:
        return
    decoded = (one if isinstance(one, str) else one.decode(json.detect_encoding(one), "replace") for one in texts)
    if next(islice(chain.from_iterable(map(_PART.finditer, decoded)), MAX_PARTS, None), None):
        raise ValueError(f"it has more than {MAX_PARTS} strings, arrays and objects")


def excess(values: Iterable[Any]) -> str:
    """How these parsed values are too large or too deep, or an empty string."""
    count = 0
    for _ in range(MAX_DEPTH + 1):
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return ""
        if (count := count + sum(map(len, level))) > MAX_PARTS:
            return f"has more than {MAX_PARTS} values"
        values = chain.from_iterable(one.values() if isinstance(one, dict) else one for one in level)
    return f"is nested more than {MAX_DEPTH} deep"
