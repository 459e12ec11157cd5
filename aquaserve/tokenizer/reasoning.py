"""Decides whether a reply starts with reasoning. The tags are tokens, so text that only spells one is plain text."""

from enum import Enum, auto

from aquaserve.tokenizer.detokenizer import Vocabulary

OPEN, CLOSE = "<think>", "</think>"
GAP = "\n\n"  # between the thought and the answer, and part of neither


class Thinking(Enum):
    """Whether a reply starts inside a reasoning block."""

    NO = auto()
    MAYBE = auto()  # if the reply starts with OPEN
    YES = auto()  # until CLOSE


def thinking_after(prompt: tuple[int, ...], vocabulary: Vocabulary, parser: str) -> Thinking:
    """The state after a prompt, whose template may open the reasoning, or close an empty one to switch it off."""
    last = next((token for token in reversed(prompt) if vocabulary.bytes_of(token).strip()), None)
    if last == vocabulary.added[CLOSE]:
        return Thinking.NO
    return Thinking.YES if last == vocabulary.added[OPEN] or parser == "deepseek_r1" else Thinking.MAYBE


def thinking_within(message: str) -> Thinking:
    """The state at the end of a message that the reply continues."""
    return Thinking.YES if message.rfind(OPEN) > message.rfind(CLOSE) else Thinking.NO
