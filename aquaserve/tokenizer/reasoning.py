"""Splits a reply's reasoning from its answer. Where the tags are tokens, text that only spells one is plain text."""

import re
from enum import Enum, auto
from typing import NamedTuple, Protocol

from aquaserve.tokenizer.detokenizer import Vocabulary
from aquaserve.tokenizer.tools.calls import CallDelta, first_delta
from aquaserve.tokenizer.tools.formats import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, START

OPEN, CLOSE = "<think>", "</think>"
GAP = "\n\n"  # between the thought and the answer, and part of neither


class Thinking(Enum):
    """Whether a reply starts inside a reasoning block."""

    NO = auto()
    MAYBE = auto()  # if the reply starts with OPEN
    YES = auto()  # until CLOSE
    CHANNELS = auto()  # the reply is in gpt-oss's channels, one of which is reasoning


def thinking_after(prompt: tuple[int, ...], vocabulary: Vocabulary, parser: str) -> Thinking:
    """The state after a prompt, whose template may open the reasoning, or close an empty one to switch it off."""
    if CLOSE not in vocabulary.added:
        end = b"".join(map(vocabulary.bytes_of, prompt[-2 * len(OPEN) :]))
        return Thinking.YES if end.rstrip().endswith(OPEN.encode()) else Thinking.NO
    last = next((token for token in reversed(prompt) if vocabulary.bytes_of(token).strip()), None)
    if last == vocabulary.added[CLOSE]:
        return Thinking.NO
    return Thinking.YES if last == vocabulary.added[OPEN] or parser == "deepseek_r1" else Thinking.MAYBE


def thinking_within(message: str) -> Thinking:
    """The state at the end of a message that the reply continues."""
    return Thinking.YES if message.rfind(OPEN) > message.rfind(CLOSE) else Thinking.NO


class Split(NamedTuple):
    """What a piece of a reply adds to each of its parts."""

    reasoning: str = ""
    answer: str = ""
    calls: tuple[CallDelta, ...] = ()


class Splitter(Protocol):
    """Follows one reply."""

    in_thought: bool

    def tag(self, token: int) -> str:
        """The tag that this token is, if it is one here."""

    def split(self, text: str, tag: str, last: bool) -> Split:
        """Takes the reply's next text, and the tag that came after it, if any."""


class ThoughtSplitter:
    """A Splitter for reasoning between OPEN and CLOSE."""

    def __init__(self, thinking: Thinking, vocabulary: Vocabulary) -> None:
        self.in_thought = thinking is Thinking.YES
        self._tags = {} if thinking is Thinking.NO else {vocabulary.added[tag]: tag for tag in (OPEN, CLOSE)}
        self._gap = 0  # how many newlines may yet be dropped, after a tag
        self._blank = True  # the text so far is only white space

    def tag(self, token: int) -> str:
        tag = self._tags.get(token, "")
        return tag if (self._blank if tag == OPEN else self.in_thought) else ""

    def split(self, text: str, tag: str, last: bool) -> Split:
        while self._gap and text:
            text, self._gap = (text[1:], self._gap - 1) if text[0] == "\n" else (text, 0)
        self._blank = self._blank and not text.strip()
        found = Split(reasoning=text) if self.in_thought else Split(answer=text)
        if tag:
            self.in_thought, self._gap = (True, 1) if tag == OPEN else (False, len(GAP))
            self._tags = self._tags if tag == OPEN else {}
        return found


class SpelledSplitter:
    """A Splitter for a thought that the prompt opened, where CLOSE is plain text, as in OLMo 3."""

    def __init__(self) -> None:
        self.in_thought, self._held, self._in_gap = True, "", True

    def tag(self, token: int) -> str:
        return ""

    def split(self, text: str, tag: str, last: bool) -> Split:
        thought = ""
        if self.in_thought:
            thought, closed, text = (self._held + text).partition(CLOSE)
            held = 0 if closed or last else max(n for n in range(len(CLOSE)) if thought.endswith(CLOSE[:n]))
            thought, self._held = thought[: len(thought) - held], thought[len(thought) - held :]
            self.in_thought = not closed
        text = text.lstrip("\n") if self._in_gap else text
        self._in_gap = self._in_gap and not text
        return Split(thought, text)


class ChannelSplitter:
    """A Splitter for gpt-oss, whose reply is several messages. Each one's header names its channel, or a tool."""

    def __init__(self, vocabulary: Vocabulary, may_call: bool) -> None:
        tags = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL
        self._tags, self._may_call = {vocabulary.added[tag]: tag for tag in tags if tag in vocabulary.added}, may_call
        self.in_thought, self.calls = True, 0
        self._header: list[str] | None = []  # None within a message
        self._in_call = self._tagged = False

    def tag(self, token: int) -> str:
        return self._tags.get(token, "")

    def split(self, text: str, tag: str, last: bool) -> Split:
        self._tagged |= bool(tag)
        if self._header is None:
            self._header = [tag] if tag in (START, CHANNEL, END, CALL) else None
            if self._in_call:
                return Split(calls=(CallDelta(self.calls - 1, text),) if text else ())
            return Split(reasoning=text) if self.in_thought else Split(answer=text)
        self._header += text, tag
        if tag != MESSAGE:  # a reply with no tag at all is an answer
            return Split(answer="".join(self._header)) if last and not self._tagged else Split()
        header, self._header = "".join(self._header), None
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
        self._in_call = bool(recipient and self._may_call)
        self.in_thought = not self._in_call and bool(recipient or f"{CHANNEL}analysis" in header)
        if not (recipient and self._in_call):
            return Split()
        self.calls += 1
        return Split(calls=(first_delta(self.calls - 1, recipient[1], ""),))
