"""The body of /v1/messages, and its translation into a chat."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from aquaserve.frontend.request import Chat, GenerationRequest, OutputFormat, ToolSpec
from aquaserve.server.http.json_body import JsonObject, validated
from aquaserve.server.openai.agent_body import AgentBody
from aquaserve.server.openai.messages import MAX_MESSAGES, MAX_TOOLS, Message, ToolCall, effort_variables
from aquaserve.server.openai.output_formats import ResponseFormat
from aquaserve.server.openai.requests import MAX_STOP_LENGTH, MAX_STOPS
from aquaserve.worker.request import SamplingParams

BILLING_HEADER = "x-anthropic-billing-header"  # starts a system block that changes with each request
_READ = "text", "thinking", "tool_use", "tool_result"


def _as_blocks(content: Any) -> Any:
    return [{"text": content}] if isinstance(content, str) else content


class ContentBlock(JsonObject):
    """Text, thinking, a call or its result. Media are refused, and what another server's own tools left is skipped."""

    type: str = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str = ""
    content: Annotated[list["ContentBlock"], Field(fail_fast=True), BeforeValidator(_as_blocks)] = []
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_read(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or (kind := fields.get("type") or "text") in _READ:
            return fields
        source = fields["source"] if isinstance(fields.get("source"), dict) else {}
        if kind == "document" and source.get("type") == "text":
            return {"text": source.get("data")}
        if kind in ("image", "document", "search_result", "container_upload"):
            raise ValueError(f"only text is supported, not {kind}")
        return {"text": fields.get("tool_name")} if kind == "tool_reference" else {"type": kind}


_Blocks = Annotated[list[ContentBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class Turn(JsonObject):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: _Blocks


class AnthropicTool(JsonObject):
    """A function. One of Anthropic's own kinds is skipped."""

    type: str = "custom"
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False


class AnthropicToolChoice(JsonObject):
    """Whether a tool must be called, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(JsonObject):
    """Whether to think first. A budget is a hint."""

    type: str = "disabled"


class OutputOptions(JsonObject):
    """The format of the answer, and how hard to think."""

    format: ResponseFormat = ResponseFormat()
    effort: str | None = None


class MessagesBody(AgentBody):
    """The body of /v1/messages, and of /v1/messages/count_tokens."""

    refused: ClassVar = AgentBody.refused | {"mcp_servers": ([],)}

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: _Blocks = []
    stop_sequences: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    tools: list[AnthropicTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputOptions = OutputOptions()
    output_format: ResponseFormat = ResponseFormat()  # its earlier place

    def to_request(self, defaults: SamplingParams) -> GenerationRequest:
        schema = next(
            (one.wanted for one in (self.output_config.format, self.output_format) if one.wanted is not None), None
        )
        answer = None if schema is None else OutputFormat("output_config.format", schema)
        request = self._chat_request(self.to_chat(), defaults, None, answer)
        return replace(request, stop=tuple(filter(None, self.stop_sequences)) or request.stop)

    def to_chat(self) -> Chat:
        turns, choice, thinks = self._turns(), self.tool_choice, self.thinking.type != "disabled"
        continues = bool(turns and turns[-1].role == "assistant" and turns[-1].content and not turns[-1].tool_calls)
        tools = [
            ToolSpec(one.name, one.description, one.input_schema, one.strict)
            for one in self.tools
            if one.type == "custom"
        ]
        return self._chat(
            turns, "messages", effort_variables((self.output_config.effort or "medium") if thinks else "none"),
            add_generation_prompt=not continues, continue_final_message=continues, include_reasoning=thinks,
            tools=tools, tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            allowed_tools=frozenset([choice.name]) if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
        )  # fmt: skip

    def _turns(self) -> list[Message]:
        system = "\n\n".join(
            block.text for block in self.system if block.text and not block.text.startswith(BILLING_HEADER)
        )
        turns = [Message(role="system", content=system)] if system else []
        for turn in self.messages:
            blocks, fields = turn.content, dict[str, Any]()
            for result in (results := [block for block in blocks if block.type == "tool_result"]):
                text = "Error: " * result.is_error + _text(result.content)
                turns.append(Message(role="tool", content=text, tool_call_id=result.tool_use_id))
            if turn.role == "assistant":
                calls = (
                    {"id": one.id, "function": {"name": one.name, "arguments": one.input}}
                    for one in blocks
                    if one.type == "tool_use"
                )
                fields["tool_calls"] = list(map(ToolCall.model_validate, calls))
                fields["reasoning"] = "\n".join(block.thinking for block in blocks if block.thinking) or None
            if (text := _text(blocks)) or any(fields.values()) or (turn.role == "user" and not results):
                turns.append(validated(Message, {"role": turn.role, "content": text, **fields}))
        return turns


def _text(blocks: list[ContentBlock]) -> str:
    return "\n".join(block.text for block in blocks if block.text)
