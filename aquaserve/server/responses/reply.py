"""Writes a response, whole or as events."""

import time
from itertools import count
from typing import Any

from aquaserve.server.http.blocks import Block, BlockReply, Events
from aquaserve.server.responses.request import ResponsesBody
from aquaserve.server.responses.store import ResponseStore

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "previous_response_id", "store", "max_output_tokens", "parallel_tool_calls", "metadata"}


class ResponsesReply(BlockReply):
    """Each block is an output item. The finished response is stored before its last event goes out."""

    def __init__(self, id: str, model: str, body: ResponsesBody, prompt_tokens: int, store: ResponseStore) -> None:
        super().__init__(body.stream, prompt_tokens)
        self._id, self._body, self._store, self._numbers = id, body, store, count()
        tools = [
            {"type": "function", "name": tool.name, **tool.model_dump(include={"description", "parameters", "strict"})}
            for tool in body.tools
            if tool.type == "function"
        ]
        choice = (
            body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.model_dump(exclude_unset=True)
        )
        self._head = {"id": id, "object": "response", "created_at": int(time.time()), "model": model, "error": None}
        self._head |= body.model_dump(include=_ECHOED | {"temperature", "top_p"}) | {
            "tools": tools,
            "tool_choice": choice,
        }

    def write(self, events: Events) -> bytes:
        return super().write(one | {"sequence_number": next(self._numbers)} for one in events)

    def opening(self) -> Events:
        response = self._head | {"status": "in_progress", "output": [], "incomplete_details": None, "usage": None}
        return ({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def block_start(self, block: Block) -> Events:
        item: dict[str, Any] = self._item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def block_delta(self, block: Block, piece: str) -> Events:
        yield self._about(block, f"{_STREAMS[block.kind]}.delta", delta=piece)

    def block_end(self, block: Block) -> Events:
        item = self._item(block, self._status(block))
        if block.kind == "call":
            yield self._about(block, f"{_STREAMS[block.kind]}.done", name=item["name"], arguments=block.text)
        else:
            yield self._about(block, f"{_STREAMS[block.kind]}.done", text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ending(self) -> Events:
        response = self.finished()
        yield {"type": f"response.{response['status']}", "response": response}

    def finished(self) -> dict[str, Any]:
        output, cut = [self._item(block, self._status(block)) for block in self.blocks], self._is_cut
        if self._body.store:
            self._store.put(self._id, [item.model_dump(exclude_defaults=True) for item in self._body.input] + output)
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": 0},
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated,
        }
        status, details = ("incomplete", {"reason": "max_output_tokens"}) if cut else ("completed", None)
        return self._head | {"status": status, "output": output, "incomplete_details": details, "usage": usage}

    @property
    def _is_cut(self) -> bool:
        return bool(self.last and self.last.finish == "length")

    def _status(self, block: Block) -> str:
        return "incomplete" if self._is_cut and block is self.blocks[-1] else "completed"

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id.removeprefix('resp_')}_{block.index}"

    def _about(self, block: Block, event: str, **fields: Any) -> dict[str, Any]:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if event.startswith("output_text") else {}
        return {"type": f"response.{event}", "item_id": self._item_id(block), "output_index": block.index, **fields}

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        namespace, tool = self._body.functions.get(block.name, ("", None))
        named = {"name": tool.name, "namespace": namespace} if namespace and tool else {"name": block.name}
        return {"type": "function_call", **item, "call_id": block.call_id, **named, "arguments": block.text}


def _part(block: Block) -> dict[str, Any]:
    return {"type": _STREAMS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})
