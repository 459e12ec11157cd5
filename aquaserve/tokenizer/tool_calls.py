"""The formats in which models write tool calls, and one streaming parser for them all."""

import json
import secrets
import string
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

_ARGUMENTS = ("arguments", "parameters")
_CALL_KEYS = {"name", "type", "id", *_ARGUMENTS}
_ID_LENGTH = 9  # Mistral's template takes no other


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls: what surrounds the JSON object with each call's name and arguments."""

    openers: tuple[str, ...]  # the first is the one that we write
    closer: str = ""
    arguments: str = "arguments"
    listed: bool = False  # the calls are one JSON array
    tagged: bool = True  # otherwise a reply may start with its call, and has only one

    def write(self, calls: list[dict[str, Any]]) -> tuple[str, ...]:
        """Returns the text of each call, or one text for all of them if the format is `listed`."""
        objects = [{"name": call["name"], self.arguments: call["arguments"]} for call in calls]
        texts = [json.dumps(one, ensure_ascii=False) for one in ([objects] if self.listed else objects)]
        opener = self.openers[0] if self.tagged else ""
        return tuple(f"{opener}\n{text}\n{self.closer}" if self.closer else opener + text for text in texts)


FORMATS = {
    "hermes": ToolFormat(("<tool_call>",), closer="</tool_call>"),
    "llama3_json": ToolFormat(("<|python_tag|>",), arguments="parameters", tagged=False),
    "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), listed=True),
}


@dataclass(frozen=True, slots=True)
class CallDelta:
    """A piece of a streamed tool call: more of the arguments of the call with this index."""

    index: int
    arguments: str
    id: str = ""  # this and the name are in a call's first delta
    name: str = ""


@dataclass(frozen=True)
class ToolCallOptions:
    """A request's settings for parsing tool calls: their format, the tools' names and how many calls it wants."""

    format: ToolFormat
    names: frozenset[str]
    required: bool
    parallel: bool


_Reader = Generator[None, str, str]  # is sent characters, and returns the first that it didn't use, if it has one


class ToolCallParser:
    """Splits a reply into content and calls, a character at a time, so that where its pieces end makes no difference.

    Text is held only while it could still be the head of a call. What turns out not to be one is content.
    """

    def __init__(self, calling: ToolCallOptions) -> None:
        self.calls = 0
        self.open = False  # a call has been announced, and its arguments are not complete
        self._calling = calling
        self._held = ""
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []
        self._reader = self._reply()
        next(self._reader)

    @property
    def done(self) -> bool:
        """Whether the only call that was wanted is complete. Any further text is ignored."""
        return self.calls > 0 and not (self.open or self._calling.parallel)

    def push(self, text: str) -> tuple[str, list[CallDelta]]:
        for character in text:
            if self.done:
                break
            self._reader.send(character)
        content, deltas = "".join(self._content), join_calls(self._deltas)
        self._content, self._deltas = [], []
        return content, deltas

    def flush(self) -> str:
        """Ends the reply, and returns the held text as content, unless a call was made or required."""
        return "" if self.calls or self._calling.required else self._held

    @property
    def cut_short(self) -> bool:
        return self.open or (self._calling.required and not self.calls)

    def _reply(self) -> _Reader:
        format = self._calling.format
        bare = "[" if format.listed else "" if format.tagged else "{"
        character = yield from self._skip(string.whitespace)
        if character == bare:
            character = yield from self._calls(character, tagged=False)
        while True:
            self._held += character or (yield)
            character = ""
            if self._held.endswith(format.openers):
                character = yield from self._calls((yield from self._skip(string.whitespace)), tagged=True)
                continue
            start = self._held.rfind("<")
            if start < 0 or not any(opener.startswith(self._held[start:]) for opener in format.openers):
                start = len(self._held)
            self._release(len(self._held[:start].rstrip()))  # the space before a call belongs to it

    def _calls(self, character: str, tagged: bool) -> _Reader:
        format, before = self._calling.format, self.calls
        if character == "[":
            self._held += character
            character = yield from self._skip(string.whitespace)
        while character == "{":
            if not (yield from self._object(tagged)):
                self._release(len(self._held))
                return ""
            character = yield from self._skip(string.whitespace + ",;]")
            self._held = ""
            while character and format.closer.startswith(self._held + character):
                self._held += character
                character = yield
                if self._held == format.closer:
                    self._held = ""
                    return character
        if self.calls == before:
            self._release(len(self._held))
        return character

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
                    due = self._name(fields, tagged) if [*fields][-1] in _ARGUMENTS else None
        if announced:
            return True
        fields = _parsed(self._held[start:])
        arguments = next((fields[key] for key in _ARGUMENTS if key in fields), None)
        if not (name := self._name(fields, tagged)) or (arguments is None and not tagged):
            return False
        self._announce(name, arguments if isinstance(arguments, str) else json.dumps(arguments or {}))
        return True

    def _name(self, fields: dict[str, Any], tagged: bool) -> str | None:
        """The call's name, if valid. With no tag it must be a tool's, or any answer in JSON could be a call."""
        name = fields.get("name")
        if not isinstance(name, str) or not (tagged or name in self._calling.names):
            return None
        return name.encode(errors="replace").decode()  # an escape can make a lone surrogate

    def _announce(self, name: str, arguments: str) -> None:
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        self._deltas.append(CallDelta(self.calls, arguments.encode(errors="replace").decode(), id, name))
        self.calls += 1
        self._held = ""

    def _skip(self, characters: str) -> _Reader:
        while (character := (yield)) in characters:
            self._held += character
        return character

    def _release(self, length: int) -> None:
        self._content.append(self._held[:length])
        self._held = self._held[length:]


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


def join_calls(deltas: list[CallDelta]) -> list[CallDelta]:
    """Merges the deltas of each call into one."""
    runs: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        runs.setdefault(delta.index, []).append(delta)
    return [
        CallDelta(index, "".join(delta.arguments for delta in run), run[0].id, run[0].name)
        for index, run in runs.items()
    ]
