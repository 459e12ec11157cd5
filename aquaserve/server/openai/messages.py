"""The tools and messages of a chat completion. The other dialects translate theirs into these."""

import contextlib
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from aquaserve.frontend.json_limits import excess
from aquaserve.server.http.json_body import JsonObject, load_json
from aquaserve.system.errors import InvalidRequest

MAX_MESSAGES = 8192
MAX_TOOLS = 512  # and calls in a message

Name = Annotated[str, Field(min_length=1, max_length=256)]


class Function(JsonObject):
    """A function that the model may call, with a JSON Schema of its parameters."""

    name: Name
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(JsonObject):
    """A tool that is offered to the model or, in tool_choice, the one that it must call."""

    type: Literal["function"] = "function"
    function: Function


class ToolList(JsonObject):
    """The tools that may be called, and whether one must be."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(JsonObject):
    """A tool_choice of some of the tools. The others stay in the prompt, so that its cached prefix does."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolList


class CalledFunction(JsonObject):
    """The name and the arguments of a function that the assistant called."""

    name: str
    arguments: Any = ""

    def parsed_arguments(self) -> Any:
        """The arguments as templates take them. Those that were cut short, or are past the limits, stay text."""
        if isinstance(self.arguments, str):
            with contextlib.suppress(InvalidRequest):
                if not excess([parsed := load_json(self.arguments.encode())]):
                    return parsed or {}
        return self.arguments or {}


class ToolCall(JsonObject):
    """A tool call in an earlier message of the assistant's."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(JsonObject):
    """One message of a chat. Its content is a string or a list of text parts."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its older name
    tool_calls: list[ToolCall] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    refusal: str = Field(default="", exclude=True)
    function_call: None = None
    audio: None = None

    def for_template(self) -> dict[str, Any]:
        """The message as templates take it. They ask whether a field is there, so an empty one is left out."""
        fields = self.model_dump(exclude_none=True)
        fields["content"] = self.content or self.refusal
        for dumped, call in zip(fields["tool_calls"], self.tool_calls, strict=True):
            dumped["function"]["arguments"] = call.function.parsed_arguments()
        if not self.tool_calls:
            del fields["tool_calls"]
        if thought := self.reasoning or self.reasoning_content:
            fields["reasoning"] = fields["reasoning_content"] = thought
        return fields

    @model_validator(mode="before")
    @classmethod
    def _reasoning_in_any_shape(cls, fields: Any) -> Any:
        """Other servers give it as `thinking`, as `reasoning_details` or as parts of the content."""
        if not isinstance(fields, dict):
            return fields
        content, details = fields.get("content"), fields.get("reasoning_details")
        parts = [part for part in content if _is_thought(part)] if isinstance(content, list) else []
        own = (
            {"content": [part for part in content if not _is_thought(part)]}
            if parts and isinstance(content, list)
            else {}
        )
        holders = [{"thinking": fields.get("thinking")}, *parts, *(details if isinstance(details, list) else ())]
        texts = [one.get(key) for one in holders if isinstance(one, dict) for key in ("thinking", "text", "summary")]
        thought = "\n".join(text for text in texts if isinstance(text, str))
        return (
            fields | own | ({"reasoning_content": thought} if thought and not fields.get("reasoning_content") else {})
        )

    @field_validator("function_call", "audio", mode="before")
    @classmethod
    def _only_text(cls, value: Any) -> None:
        if value:
            raise ValueError("not supported by this server")

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = []
        for part in content:
            kind = part.get("type", "text") if isinstance(part, dict) else "text"
            if kind == "refusal":
                kind, part = "text", {"text": part.get("refusal")}
            if kind != "text":
                raise ValueError(f"only text parts are supported, not {str(kind)[:40]}")
            if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                raise ValueError('each part must be {"type": "text", "text": a string}')
            texts.append(part["text"])
        return "\n".join(texts)


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")


def effort_variables(effort: str | None) -> dict[str, Any]:
    """What a chat template is told of a reasoning effort. Those that read it know low, medium and high."""
    if not effort:
        return {}
    level = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}.get(effort, "high")
    return {"enable_thinking": effort != "none", "reasoning_effort": level}
