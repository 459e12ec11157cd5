"""The body of /v1/responses, and its translation into a chat."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from aquaserve.frontend.request import GenerationRequest, OutputFormat, ToolSpec
from aquaserve.server.http.json_body import JsonObject, validated
from aquaserve.server.openai.agent_body import AgentBody
from aquaserve.server.openai.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Message,
    ToolCall,
    effort_variables,
)
from aquaserve.server.openai.output_formats import ResponseFormat
from aquaserve.server.openai.requests import unsupported
from aquaserve.server.responses.store import ResponseStore, response_of
from aquaserve.system.errors import InvalidRequest
from aquaserve.worker.request import SamplingParams

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class InputPart(JsonObject):
    """A piece of an item's text."""

    type: str = "input_text"
    text: str = ""
    refusal: str = ""

    @field_validator("type")
    @classmethod
    def _is_text(cls, kind: str) -> str:
        if kind not in _TEXT_PARTS:
            raise ValueError(f"only text parts are supported, not {kind[:40]}")
        return kind


def _listed(key: str, **others: str) -> BeforeValidator:
    """Takes a string for a list of one object that has it under `key`."""
    return BeforeValidator(lambda value: [{key: value, **others}] if isinstance(value, str) else value)


_Parts = Annotated[list[InputPart], Field(fail_fast=True), _listed("text")]


class InputItem(JsonObject):
    """A message, some reasoning, a call or its output, or a reference to an earlier item. Other kinds are skipped."""

    type: str = ""
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Parts = []
    summary: _Parts = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: str = ""  # of a custom tool
    output: _Parts = []

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_read(cls, fields: Any) -> Any:
        read = "message", "reasoning", "item_reference", "function_call", "function_call_output", None
        kind = fields.get("type") if isinstance(fields, dict) else None
        return fields if kind in read or str(kind).startswith("custom_tool_call") else {"type": kind}

    @model_validator(mode="after")
    def _has_a_kind(self) -> Self:
        self.type = self.type or ("item_reference" if self.id and not self.role else "message")
        if self.type == "message" and not self.role:
            raise ValueError("a message needs a role")
        return self


class ResponsesTool(JsonObject):
    """A function, or a namespace of them. A tool of any other type is skipped."""

    type: str = "function"
    name: str = Field("", max_length=256)
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    namespace: str = ""  # only in tool_choice
    mode: Literal["auto", "required"] = "auto"  # only of allowed_tools
    tools: list["ResponsesTool"] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type in ("function", "namespace") and not self.name:
            raise ValueError(f"a {self.type} needs a name")
        return self

    def functions(self) -> Iterator[tuple[str, "ResponsesTool"]]:
        """Each function in it, with its namespace."""
        namespace, tools = (self.name, self.tools) if self.type == "namespace" else (self.namespace, [self])
        return ((namespace, tool) for tool in tools if tool.type == "function")


class TextOptions(JsonObject):
    """The format of the answer."""

    format: ResponseFormat = ResponseFormat()


class ReasoningOptions(JsonObject):
    """How hard to think."""

    effort: str | None = None


def qualified(namespace: str, name: str) -> str:
    """The one name by which the model knows a function in a namespace."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ResponsesBody(AgentBody):
    """The body of /v1/responses."""

    refused: ClassVar = AgentBody.refused | {"background": (False,), "conversation": (), "prompt": ()}

    input: Annotated[
        list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True), _listed("content", role="user")
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=0, lt=2**63)
    tools: list[ResponsesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ResponsesTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Any] = {}

    @cached_property
    def functions(self) -> dict[str, tuple[str, ResponsesTool]]:
        return {qualified(space, one.name): (space, one) for tool in self.tools for space, one in tool.functions()}

    def with_history(self, store: ResponseStore) -> Self:
        """The body with the earlier response's items before its own, and its references looked up."""
        stored: dict[str, dict[Any, Any]] = {}

        def referred(id: str) -> dict[str, Any]:
            if (owner := response_of(id)) not in stored:
                stored[owner] = {
                    item.get("id"): item for item in store.get(owner) or () if response_of(item.get("id", "")) == owner
                }
            if id not in stored[owner]:
                raise InvalidRequest("An item that input refers to is not stored. Send the item itself.", "input")
            return stored[owner].pop(id)  # so that a few references can't stand for a huge input

        earlier = store.get(self.previous_response_id) if self.previous_response_id else []
        if earlier is None:
            message = "That response is not stored, or no longer. Send the whole conversation as input."
            raise InvalidRequest(message, "previous_response_id", "previous_response_not_found")
        own = [validated(InputItem, referred(one.id)) if one.type == "item_reference" else one for one in self.input]
        if len(earlier) + len(own) > MAX_MESSAGES:
            raise InvalidRequest(f"A conversation has at most {MAX_MESSAGES} items.", "input")
        return self.model_copy(update={"input": [validated(InputItem, item) for item in earlier] + own})

    def to_request(self, defaults: SamplingParams) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include: message.output_text.logprobs")
        tools = [
            ToolSpec(name, one.description, one.parameters, one.strict) for name, (_, one) in self.functions.items()
        ]
        choice, allowed, parallel = self.tool_choice, None, self.parallel_tool_calls
        if isinstance(choice, ResponsesTool):
            several = choice.type == "allowed_tools"
            listed = (pair for tool in (choice.tools if several else [choice]) for pair in tool.functions())
            allowed = frozenset(qualified(namespace, tool.name) for namespace, tool in listed)
            choice, parallel = choice.mode if several else "required", parallel and several
        chat = self._chat(
            self._messages(), "input", effort_variables(self.reasoning.effort),
            tools=tools, tool_choice=choice, allowed_tools=allowed, parallel_tool_calls=parallel,
        )  # fmt: skip
        schema = self.text.format.wanted
        answer = None if schema is None else OutputFormat("text.format", schema)
        return self._chat_request(chat, defaults, self.max_output_tokens, answer)

    def _messages(self) -> list[Message]:
        turns = [Message(role="system", content=self.instructions)] if self.instructions else []
        for item in self.input:
            if item.type == "message" and item.role:
                turns.append(
                    Message(role="system" if item.role == "developer" else item.role, content=_text(item.content))
                )
            elif item.type == "reasoning" and (thought := _text(item.content or item.summary)):
                turns.append(Message(role="assistant", reasoning=thought))
            elif item.type in ("function_call", "custom_tool_call"):
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                function = {"name": qualified(item.namespace, item.name), "arguments": arguments}
                call = ToolCall.model_validate({"id": item.call_id, "function": function})
                turns.append(Message(role="assistant", tool_calls=[call]))
            elif item.type in ("function_call_output", "custom_tool_call_output"):
                turns.append(Message(role="tool", content=_text(item.output), tool_call_id=item.call_id))
        if not turns:
            raise InvalidRequest("input has no message.", "input")
        return turns


def _text(parts: list[InputPart]) -> str:
    return "\n".join(part.text or part.refusal for part in parts)
