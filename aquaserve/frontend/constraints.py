"""Decides what a request's output is held to."""

import logging
from functools import lru_cache
from typing import Any

from aquaserve.frontend.call_grammars import AllowedCalls
from aquaserve.frontend.grammars import Constraint, refusal
from aquaserve.frontend.json_limits import excess
from aquaserve.frontend.lark import MAX_GRAMMAR_LENGTH, TOO_LONG, quoted
from aquaserve.frontend.request import Chat, OutputFormat, ToolSpec
from aquaserve.frontend.schemas import Relaxed
from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.chat_template import ChatTemplate
from aquaserve.tokenizer.reasoning import Thinking
from aquaserve.tokenizer.tools.calls import ToolCallOptions

logger = logging.getLogger("aquaserve")

_NO_PARAMETERS = {"additionalProperties": False}


@lru_cache(256)
def _log_once(subject: str, notes: str) -> None:
    logger.info("In the schema of %r, these are not enforced: %r", subject, notes)


def _check_size(param: str, *schemas: dict[str, Any]) -> None:
    if fault := excess(schemas):
        raise refusal(param, f"its schema {fault}")
    if len(quoted(schemas)) > MAX_GRAMMAR_LENGTH:
        raise refusal(param, TOO_LONG)


def _enforceable(schema: dict[str, Any], subject: str) -> dict[str, Any]:
    if (relaxed := Relaxed(schema)).notes:
        _log_once(subject[:64], "; ".join(relaxed.notes)[:400])
    return relaxed.schema


def _callable(chat: Chat) -> list[ToolSpec]:
    return [tool for tool in chat.tools if chat.allowed_tools is None or tool.name in chat.allowed_tools]


def calling_of(chat: Chat, template: ChatTemplate) -> ToolCallOptions | None:
    """How the reply's calls are to be read, if it may make any. Raises InvalidRequest."""
    choice, functions = chat.tool_choice, _callable(chat)
    if choice == "none" or (choice == "auto" and not (functions or chat.allowed_tools)):
        return None
    if not functions or (chat.allowed_tools or frozenset()) - {tool.name for tool in functions}:
        raise InvalidRequest("tool_choice asks for a function that tools doesn't have.", "tool_choice")
    if choice == "auto" and not template.knows_format:
        raise InvalidRequest(
            "tool_choice cannot be auto, since this model's format for tool calls is not known. Send required or "
            "name a function, or start the server with --tool-call-parser.",
            "tool_choice",
        )
    tools = {tool.name: tool.parameters for tool in functions}
    return ToolCallOptions(template.tool_format, tools, choice == "required", chat.parallel_tool_calls)


def constraint_of(
    answer: OutputFormat | None,
    chat: Chat | None = None,
    calling: ToolCallOptions | None = None,
    thinking: Thinking = Thinking.NO,
) -> Constraint | None:
    """The constraint of an answer's format and a chat's tools, if they need one. Raises InvalidRequest."""
    if answer and answer.json_schema:
        _check_size(answer.param, answer.json_schema)
        answer = answer._replace(json_schema=_enforceable(answer.json_schema, answer.param))
    if not (chat and calling):
        return Constraint(answer.param, answer, None, thinking) if answer else None
    functions = _callable(chat)
    if not (answer or calling.required or len(functions) < len(chat.tools) or any(tool.strict for tool in functions)):
        return None
    held = {tool.name: tool.parameters or _NO_PARAMETERS for tool in functions if calling.required or tool.strict}
    _check_size("tools", *held.values())
    schemas = {tool.name: _enforceable(held.get(tool.name, {}), tool.name) for tool in functions}
    calls = AllowedCalls(calling.format, schemas, calling.required, calling.parallel)
    return Constraint(answer.param if answer and not calls.required else "tools", answer, calls, thinking)
