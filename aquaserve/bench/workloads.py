"""What the simulated users say. A workload is an endless run of conversations, most of them of one turn."""

import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from aquaserve.bench.prose import TextGenerator, sentence


@dataclass(frozen=True)
class WorkloadShape:
    """The token lengths and the number of turns of a synthetic workload's conversations."""

    input_tokens: int  # new in each turn
    output_tokens: int
    prefix_tokens: int = 0  # of a system prompt that all conversations share
    turns: int = 1
    request: str = " What happened next, and why?"


SHAPES = {
    "chat": WorkloadShape(256, 128),
    "documents": WorkloadShape(4096, 128, request=" Summarize the report above."),
    "shared-prefix": WorkloadShape(64, 64, prefix_tokens=2048),
    "turns": WorkloadShape(128, 64, turns=8),
}


@dataclass(frozen=True)
class Turn:
    """One request of a conversation."""

    messages: tuple[Mapping[str, Any], ...]  # what it adds to the conversation
    max_tokens: int


Conversation = Sequence[Turn]


def synthetic_conversations(
    shape: WorkloadShape, spread: float, prose: TextGenerator, rng: random.Random
) -> Iterator[Conversation]:
    def about(tokens: int) -> int:
        return max(1, round(tokens * rng.uniform(1 - spread, 1 + spread)))

    def turn(*before: Mapping[str, str]) -> Turn:
        said = {"role": "user", "content": prose.write(about(shape.input_tokens), shape.request)}
        return Turn((*before, said), about(shape.output_tokens))

    system = [{"role": "system", "content": prose.write(shape.prefix_tokens)}] if shape.prefix_tokens else []
    while True:
        yield [turn(*system), *(turn() for _ in range(shape.turns - 1))]


def repeated(turns: Sequence[Turn], rng: random.Random) -> Iterator[Conversation]:
    """Cycles through `turns`. Each later pass opens with its own sentence, so passes share no prefix."""
    yield from ([turn] for turn in turns)
    while True:
        opening = sentence(rng) + "\n"
        for turn in turns:
            first, *others = turn.messages
            content = first.get("content") or ""
            content = opening + content if isinstance(content, str) else [{"type": "text", "text": opening}, *content]
            yield [replace(turn, messages=({**first, "content": content}, *others))]


class Users:
    """Hands out the next turn: of a conversation whose last turn has been answered, or else of a new one."""

    def __init__(self, conversations: Iterator[Conversation]) -> None:
        self._new = conversations
        self._answered: deque[Conversation] = deque()

    def take(self) -> Conversation:
        """The next conversation. Its first turn is the one to send, and includes the history."""
        return self._answered.popleft() if self._answered else next(self._new)

    def answer(self, conversation: Conversation, text: str) -> None:
        sent, *later = conversation
        if later:
            history = (*sent.messages, {"role": "assistant", "content": text}, *later[0].messages)
            self._answered.append([replace(later[0], messages=history), *later[1:]])
