"""Writes a message, whole or as events."""

import contextlib
from typing import Any

from pydantic_core import from_json

from aquaserve.server.http.blocks import Block, BlockReply, Events

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # some clients send thinking back only if it has one


class MessagesReply(BlockReply):
    """Each block is a content block."""

    def __init__(self, id: str, model: str, streams: bool, prompt_tokens: int) -> None:
        super().__init__(streams, prompt_tokens)
        self._head = {"id": id, "type": "message", "role": "assistant", "model": model}

    def opening(self) -> Events:
        yield {"type": "message_start", "message": self._head | self._stop() | {"content": [], "usage": self._usage()}}

    def block_start(self, block: Block) -> Events:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def block_delta(self, block: Block, piece: str) -> Events:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def block_end(self, block: Block) -> Events:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def ending(self) -> Events:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def finished(self) -> dict[str, Any]:
        return self._head | self._stop() | {"content": list(map(_content, self.blocks)), "usage": self._usage()}

    def _stop(self) -> dict[str, Any]:
        last = self.last
        if last and last.finish == "stop" and isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return {"stop_reason": _STOP_REASONS[str(last.finish)] if last else None, "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        """Here the input's tokens leave out those that were cached."""
        cache = {"cache_read_input_tokens": self.cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": self.prompt_tokens - self.cached, "output_tokens": self.generated, **cache}


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE * bool(block.pieces)}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = None
    with contextlib.suppress(ValueError):
        arguments = from_json(block.text, allow_inf_nan=False, allow_partial=True)  # a call may be cut short
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": arguments if isinstance(arguments, dict) else {},
    }
