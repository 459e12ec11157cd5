"""Reads calls whose arguments are a JSON object, which streams as it is written."""

import json
import string
from collections.abc import Generator
from typing import Any

from aquaserve.tokenizer.tools.calls import CallDelta, Reader, ToolCallParser
from aquaserve.tokenizer.tools.formats import ARGS, CALL_ID

_ARGUMENTS = ("arguments", "parameters")
_CALL_KEYS = {"name", "type", "id", *_ARGUMENTS}


class JsonParser(ToolCallParser):
    """Each call is an object with a name and arguments, alone or in an array."""

    def _calls(self, character: str, tagged: bool) -> Reader:
        before = self.calls
        if character == "[":
            self._held += character
            character = yield from self._skip(string.whitespace)
        while character == "{":
            if not (yield from self._object(tagged)):
                return self._no_call("")
            character = yield from self._after_call(",;]")
        return self._no_call(character) if self.calls == before else character

    def _object(self, tagged: bool) -> Generator[None, str, bool]:
        """Parses an object after its `{`, and says if it is a call. Arguments stream if the name came first."""
        start, scanner, announced, due = len(self._held), _JsonScanner(), False, None
        self._held += "{"
        while scanner.depth:
            character = yield
            structural = scanner.push(character)
            if self.open:
                self._deltas.append(CallDelta(self.calls - 1, character))
                self.open = scanner.depth > 1
            elif announced:
                continue
            elif due and character == "{":
                self._announce(due, character)
                self.open = announced = True
            else:
                self._held += character
                due = due if character.isspace() else None
                if structural and character == ":" and scanner.depth == 1:
                    fields = _parsed(self._held[start:] + "0}")
                    if not fields or not fields.keys() <= _CALL_KEYS:
                        return False
                    due = self._valid_name(fields, tagged) if [*fields][-1] in _ARGUMENTS else None
        if announced:
            return True
        fields = _parsed(self._held[start:])
        arguments = next((fields[key] for key in _ARGUMENTS if key in fields), None)
        if not (name := self._valid_name(fields, tagged)) or (arguments is None and not tagged):
            return False
        self._announce(name, arguments if isinstance(arguments, str) else json.dumps(arguments or {}))
        return True

    def _valid_name(self, fields: dict[str, Any], tagged: bool) -> str | None:
        """The call's name, if valid. With no tag it must be a tool's, or any answer in JSON could be a call."""
        name = fields.get("name")
        return name if isinstance(name, str) and (tagged or name in self._calling.tools) else None


class MistralParser(JsonParser):
    """After the opener comes an array of calls or, in later models, one name, perhaps an id, and the arguments."""

    def _calls(self, character: str, tagged: bool) -> Reader:
        if character in "[{":
            return (yield from super()._calls(character, tagged))
        name, character = yield from self._name(character)
        found, character = yield from self._expect("[", character)
        if found and (character := (yield)) == CALL_ID[1]:
            found, character = yield from self._expect(CALL_ID[1:], character)
            if found:
                _, character = yield from self._name((yield))
                found, character = yield from self._expect("[", character)
        if found:
            found, character = yield from self._expect(ARGS[1:], character)
        if not (name and found and (character := (yield from self._skip(string.whitespace))) == "{"):
            return self._no_call(character)
        self._announce(name, character)
        self.open, scanner = True, _JsonScanner()
        while self.open:
            scanner.push(character := (yield))
            self._deltas.append(CallDelta(self.calls - 1, character))
            self.open = scanner.depth > 0
        return (yield from self._after_call(""))


class _JsonScanner:
    """Tracks the nesting depth of JSON text, starting just inside an object."""

    def __init__(self) -> None:
        self.depth = 1
        self._quoted = self._escaped = False

    def push(self, character: str) -> bool:
        """Reads a character, and returns whether it is outside every string."""
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")
            return True
        return False


def _parsed(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}
