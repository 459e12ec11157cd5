"""Reads calls whose arguments are written one by one, in tags or as Python's. They come as JSON, at their end."""

import ast
import contextlib
import json
import re
import string
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain, islice, pairwise
from typing import Any

from aquaserve.tokenizer.tools.calls import CallDelta, Reader, ToolCallParser, well_formed

_TYPES = {dict: "object", list: "array", bool: "boolean", int: "number", float: "number", type(None): "null"}
_MOST_BRANCHES = 256  # of a schema, that are looked at for its types
_TAIL = 64  # characters in which a call's end is looked for
_QWEN_KEY, _QWEN_END = (
    re.compile(r"(?:^|</parameter>|\n)\s{0,8}<parameter=([^>\n]{1,256})>"),
    re.compile(r"</function>\s*$"),
)
_GLM_KEY = re.compile(r"(?:^|</arg_value>)\s{0,8}<arg_key>([^<]{1,256})</arg_key>\s{0,8}<arg_value>")


def branches(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The alternatives of a part of the JSON Schema `root`, through unions and local references."""
    pending = deque([schema])
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return
        if not isinstance(one := pending.popleft(), dict):
            continue
        unions = (one[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(one.get(key), list))
        inner = list(islice(chain.from_iterable(unions), max(_MOST_BRANCHES - len(pending), 1)))
        if isinstance(reference := one.get("$ref"), str):
            with contextlib.suppress(LookupError, TypeError):
                target = root
                for step in reference.split("/")[1:]:
                    target = target[step]
                inner.append(target)
        pending += inner
        if not inner or "type" in one:
            yield one


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a part of a schema allows, with integers as numbers. It is empty if that doesn't say."""
    found: set[str] = set()
    for one in branches(schema, root):
        named, values = one.get("type") or [], [one["const"]] if "const" in one else one.get("enum")
        found |= {str(name).replace("integer", "number") for name in (named if isinstance(named, list) else [named])}
        found |= {_TYPES.get(type(value), "string") for value in values} if isinstance(values, list) else set()
    return found


def _literal(text: str) -> Any:
    """A value in JSON or Python. Raises ValueError."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):  # which would quote the text
                value = ast.literal_eval(text.strip())
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError from error


def _typed(text: str, types: set[str]) -> Any:
    """A value that was written bare. Only its schema can tell the string 12 from the number."""
    if types != {"string"}:
        with contextlib.suppress(ValueError):
            value = _literal(text)
            if _TYPES.get(type(value)) in types or not ("string" in types or isinstance(value, str)):
                return value
    return text


def _as_json(arguments: dict[str, Any]) -> str:
    return well_formed(json.dumps(arguments, ensure_ascii=False))


class ParameterParser(ToolCallParser):
    """Qwen3-Coder's and GLM's calls: a name, and then each key and value in tags."""

    _body: list[str]  # of the open call, after its name
    _schema: Any

    def _calls(self, character: str, tagged: bool) -> Reader:
        format = self._calling.format
        assert format.parameters
        self._in_function = bool(head := "".join(format.parameters.before_name).strip())
        found, character = yield from self._expect(head, character)
        if not found:
            return self._no_call(character)
        name, character = yield from self._name(character or (yield))
        if not name or character not in (">" if head else "<\n") or (" " in name and name not in self._calling.tools):
            return self._no_call(character)
        self._announce(name, "")
        self.open, self._schema, self._body = True, self._calling.tools.get(name), [] if head else [character]
        while self.open:
            self._body.append(character := (yield))
            if character == ">" and (tail := "".join(self._body[-_TAIL:])).endswith(format.closer):
                self._finish(tail.removesuffix(format.closer), len(format.closer))
        character = yield from self._skip(string.whitespace)
        self._held = ""
        return character

    def flush(self) -> tuple[str, list[CallDelta]]:
        if self.open and self._in_function:  # a model may stop before the closer
            self._finish("".join(self._body[-_TAIL:]), 0)
        return super().flush()

    def _finish(self, tail: str, closer: int) -> None:
        """Ends the call, unless `tail`, the text before the last `closer` characters, lies inside a value."""
        body = self._body
        if self._in_function and not _QWEN_END.search(tail):
            return
        if not (
            self._in_function or tail.rstrip().endswith("</arg_value>") or (len(body) <= _TAIL and not tail.strip())
        ):
            return
        text = "".join(body[: len(body) - closer]).rstrip()
        if self._in_function:
            _, *parts = _QWEN_KEY.split(text.removesuffix("</function>").rstrip().removesuffix("</parameter>"))
            parts[1::2] = (value.removeprefix("\n").removesuffix("\n") for value in parts[1::2])
        else:
            _, *parts = _GLM_KEY.split(text.removesuffix("</arg_value>"))
        known = [
            one["properties"] for one in branches(self._schema, self._schema) if isinstance(one.get("properties"), dict)
        ]
        arguments = {
            key: _typed(value, types_of({"anyOf": [own.get(key) for own in known]}, self._schema))
            for key, value in zip(map(str.strip, parts[::2]), parts[1::2], strict=True)
        }
        self._deltas.append(CallDelta(self.calls - 1, _as_json(arguments)))
        self.open = False


class PythonParser(ToolCallParser):
    """Calls as in Python, with keywords only, in a list or one after another."""

    _pending: list[str] | None = None  # the arguments so far, of what may prove to be a call

    @property
    def cut_short(self) -> bool:
        return self._pending is not None or super().cut_short

    def flush(self) -> tuple[str, list[CallDelta]]:
        self._held += "".join(self._pending or ())
        return super().flush()

    def _calls(self, character: str, tagged: bool) -> Reader:
        if character == "[":
            self._held += character
            character = yield from self._skip(string.whitespace)
        while True:
            name, character = yield from self._name(character)
            if character != "(" or not (name in self._calling.tools or (tagged and name.isidentifier())):
                return self._no_call(character)
            if (arguments := (yield from self._arguments())) is None:
                return self._no_call("")
            self._announce(name, _as_json(arguments))
            if (character := (yield from self._after_call(",;"))) == "]":
                return (yield from self._after_call(""))
            if not character or self._held:
                return character

    def _arguments(self) -> Generator[None, str, dict[str, Any] | None]:
        """Reads and holds up to the closing bracket. None if they are not keywords with literal values."""
        self._pending = text = ["("]
        depth, quote, escaped, cuts = 1, "", False, [0]
        while depth:
            text.append(character := (yield))
            if quote:
                quote, escaped = "" if character == quote and not escaped else quote, character == "\\" and not escaped
            elif character in "'\"":
                quote = character
            else:
                depth += (character in "([{") - (character in ")]}")
                cuts += [len(text) - 1] * (not depth or (depth == 1 and character == ","))
        self._pending, self._held = None, self._held + (whole := "".join(text))
        pairs = [
            whole[start + 1 : end].partition("=") for start, end in pairwise(cuts) if whole[start + 1 : end].strip()
        ]
        try:
            return {key.strip(): _literal(value) for key, _, value in pairs}
        except ValueError:
            return None
