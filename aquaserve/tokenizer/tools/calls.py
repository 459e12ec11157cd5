"""What all parsers of tool calls share: what they give, and how they tell a call from the text around it."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from aquaserve.tokenizer.tools.formats import ToolFormat

ID_LENGTH = 9  # Mistral's template takes no other


@dataclass(frozen=True, slots=True)
class CallDelta:
    """A piece of a streamed tool call: more of the arguments of the call with this index."""

    index: int
    arguments: str
    id: str = ""  # this and the name are in a call's first delta
    name: str = ""


@dataclass(frozen=True)
class ToolCallOptions:
    """A request's settings for parsing tool calls: their format, the tools, and how many calls it wants."""

    format: ToolFormat
    tools: Mapping[str, Any]  # each one's JSON Schema, by its name
    required: bool
    parallel: bool


def first_delta(index: int, name: str, arguments: str) -> CallDelta:
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
    return CallDelta(index, well_formed(arguments), id, well_formed(name))


def well_formed(text: str) -> str:
    """The text without any lone surrogate, which an escape can make."""
    return text.encode(errors="replace").decode()


Reader = Generator[None, str, str]  # is sent characters, and returns the first that it didn't use, if it has one


class ToolCallParser(ABC):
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

    def flush(self) -> tuple[str, list[CallDelta]]:
        """Ends the reply. The held text is content, unless a call was made or required."""
        return "" if self.calls or self._calling.required else self._held, self._deltas

    @property
    def cut_short(self) -> bool:
        return self.open or (self._calling.required and not self.calls)

    def _reply(self) -> Reader:
        format = self._calling.format
        character = yield from self._skip(string.whitespace)
        if character == format.bare:
            character = yield from self._calls(character, tagged=False)
        while True:
            self._held += character or (yield)
            character = ""
            if self._held.endswith(format.openers):
                character = yield from self._calls((yield from self._skip(string.whitespace)), tagged=True)
                continue
            start = self._held.rfind(format.openers[0][0])
            if start < 0 or not any(opener.startswith(self._held[start:]) for opener in format.openers):
                start = len(self._held)
            self._release(len(self._held[:start].rstrip()))  # the space before a call belongs to it

    @abstractmethod
    def _calls(self, character: str, tagged: bool) -> Reader:
        """Reads the calls that start with this character, after an opener or with none. All before it is held."""

    def _after_call(self, separators: str) -> Reader:
        """Drops what follows a call, and the closer if that is next. Returns "" after a closer."""
        character, closer = (yield from self._skip(string.whitespace + separators)), self._calling.format.closer
        self._held = ""
        while closer.startswith(self._held + character):
            self._held += character
            if self._held == closer:
                self._held = ""
                return ""
            character = yield
        return character

    def _announce(self, name: str, arguments: str) -> None:
        self._deltas.append(first_delta(self.calls, name, arguments))
        self.calls += 1
        self._held = ""

    def _name(self, character: str) -> Generator[None, str, tuple[str, str]]:
        """Holds and returns the name that starts with this character, and the character after it."""
        start = len(self._held)
        while character not in "<>[](){}\n" and len(self._held) - start < 256:
            self._held += character
            character = yield
        return self._held[start:].strip(), character

    def _expect(self, text: str, character: str) -> Generator[None, str, tuple[bool, str]]:
        """Holds `text` if it comes next, from this character on. If not, also returns the character that differs."""
        for wanted in text:
            if (character := character or (yield)) != wanted:
                return False, character
            self._held, character = self._held + character, ""
        return True, character

    def _no_call(self, character: str) -> str:
        self._release(len(self._held))
        return character

    def _skip(self, characters: str) -> Reader:
        while (character := (yield)) in characters:
            self._held += character
        return character

    def _release(self, length: int) -> None:
        self._content.append(self._held[:length])
        self._held = self._held[length:]


def join_calls(deltas: list[CallDelta]) -> list[CallDelta]:
    """Merges the deltas of each call into one."""
    runs: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        runs.setdefault(delta.index, []).append(delta)
    return [
        CallDelta(index, "".join(delta.arguments for delta in run), run[0].id, run[0].name)
        for index, run in runs.items()
    ]
