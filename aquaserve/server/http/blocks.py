"""A reply as a list of blocks, which is how both Responses and Messages have it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json

from aquaserve.frontend.request import ChoiceOutput
from aquaserve.server.http.errors import named_event

Events = Iterator[dict[str, Any]]


@dataclass
class Block:
    """A run of reasoning or of text, or one tool call."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """A ReplyWriter for one choice. A dialect gives the events around each block, and the whole reply."""

    def __init__(self, streams: bool, prompt_tokens: int) -> None:
        self.streams, self.prompt_tokens = streams, prompt_tokens
        self.blocks: list[Block] = []
        self.last: ChoiceOutput | None = None
        self.generated = self.cached = self.reasoning_tokens = 0
        self._space = ""  # which alone opens no block of text

    @abstractmethod
    def opening(self) -> Events: ...

    @abstractmethod
    def block_start(self, block: Block) -> Events: ...

    @abstractmethod
    def block_delta(self, block: Block, piece: str) -> Events: ...

    @abstractmethod
    def block_end(self, block: Block) -> Events: ...

    @abstractmethod
    def ending(self) -> Events: ...

    @abstractmethod
    def finished(self) -> dict[str, Any]:
        """The whole reply. It is asked for once."""

    def write(self, events: Events) -> bytes:
        return b"".join(map(named_event, events))

    def chunks(self, outputs: list[ChoiceOutput], generated: int, cached: int) -> bytes:
        self.cached = cached
        return self.write(event for output in outputs for event in self._take(output))

    def end_of_stream(self, generated: int, cached: int) -> bytes:
        return self.write(self.ending())

    def whole(self, choices: list[ChoiceOutput], generated: int, cached: int) -> bytes:
        self.cached = cached
        list(self._take(choices[0]))
        return to_json(self.finished())

    def _take(self, output: ChoiceOutput) -> Events:
        self.generated += output.num_tokens
        self.reasoning_tokens += output.num_reasoning_tokens
        if output.first:
            yield from self.opening()
        text = self._space + output.text
        in_text = bool(self.blocks) and self.blocks[-1].kind == "text"
        self._space, text = ("", text) if in_text or text.strip() else (text, "")
        if output.reasoning:
            yield from self._add(Block(len(self.blocks), "reasoning"), output.reasoning)
        if text:
            yield from self._add(Block(len(self.blocks), "text"), text)
        for call in output.calls:
            yield from self._add(Block(len(self.blocks), "call", call.id, call.name), call.arguments)
        if (
            output.finish
            and not any(block.kind != "reasoning" for block in self.blocks)
            and (self._space or output.finish == "stop")
        ):
            yield from self._add(Block(len(self.blocks), "text"), self._space)
        if output.finish:
            self.last = output
            yield from self.block_end(self.blocks[-1]) if self.blocks else ()

    def _add(self, block: Block, piece: str) -> Events:
        """Adds to the last block, unless this one is of another kind or is a new call."""
        if block.call_id or not self.blocks or self.blocks[-1].kind != block.kind:
            yield from self.block_end(self.blocks[-1]) if self.blocks else ()
            self.blocks.append(block)
            yield from self.block_start(block)
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from self.block_delta(self.blocks[-1], piece)
