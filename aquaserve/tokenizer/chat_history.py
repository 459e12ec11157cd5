"""Rewrites a chat's messages into ones that a template takes and shows whole."""

import hashlib
import json
from itertools import groupby
from typing import Any

from aquaserve.tokenizer.tools.calls import ID_LENGTH
from aquaserve.tokenizer.tools.formats import ToolFormat

Messages = list[dict[str, Any]]


def with_calls_as_content(message: dict[str, Any], format: ToolFormat) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = format.write([call["function"] for call in message["tool_calls"]])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, (message["content"], *calls)))}


def with_results_from_the_user(messages: Messages) -> Messages:
    """Turns each run of tool results into one user message, since many templates make the roles alternate."""
    turns: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += run
    return turns


def with_tools_described(messages: Messages, tools: list[dict[str, Any]], format: ToolFormat) -> Messages:
    """Describes the tools in the first message, since not every template takes a system message."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    (example,) = format.write([{"name": "the tool's name", "arguments": {"a parameter": "its value"}}])
    description = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
    first, *rest = messages
    if first["role"] == "assistant":
        return [{"role": "user", "content": description}, *messages]
    return [first | {"content": f"{description}\n\n{first['content']}"}, *rest]


def with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    def short(id: str) -> str:
        valid = len(id) == ID_LENGTH and id.isascii() and id.isalnum()
        return id if valid else hashlib.sha256(id.encode()).hexdigest()[:ID_LENGTH]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id", ""))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id", ""))} if message["role"] == "tool" else message


def with_one_call_a_turn(messages: Messages) -> Messages:
    """Gives each call a message of its own, followed by its result. Results with no known id come in order."""
    turns: Messages = []
    waiting: Messages = []  # calls that are yet to be written
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [one["tool_calls"][0].get("id") for one in waiting]
            turns.append(waiting.pop(ids.index(id) if (id := message.get("tool_call_id")) in ids else 0))
        elif message["role"] != "tool":
            turns += waiting
            waiting = []
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            waiting[0] = message | {"tool_calls": calls[:1]}
        else:
            turns.append(message)
    return turns + waiting


def with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's name for reasoning. Its template refuses that beside both content and a call."""
    if message["content"] and "tool_calls" in message:
        return {key: value for key, value in message.items() if not key.startswith("reasoning")}
    return message | {"thinking": message["reasoning"]} if "reasoning" in message else message


def with_system_first_only(messages: Messages) -> Messages:
    """Joins the system messages that open the chat. A later one stays in its place, as the user's."""
    count = next((i for i, one in enumerate(messages) if one["role"] != "system"), len(messages))
    first = [{"role": "system", "content": "\n\n".join(one["content"] for one in messages[:count])}] if count else []
    return first + [one | {"role": "user"} if one["role"] == "system" else one for one in messages[count:]]


def in_strict_turns(messages: Messages, takes_system: bool) -> Messages:
    """The chat as the strictest templates want it: roles alternate, and each call's arguments are an object."""
    runs: list[Messages] = []
    for one in with_system_first_only(messages):
        role, before = (
            "user" if one["role"] == "system" and not takes_system else one["role"],
            runs[-1][-1] if runs else {},
        )
        one = (
            one
            | {"role": role}
            | ({"tool_calls": list(map(_with_object, one["tool_calls"]))} if "tool_calls" in one else {})
        )
        if role == "user" and before.get("role") == "tool":
            runs[-1].append(before | {"content": one["content"]})
        elif role == before.get("role") and role != "tool" and "tool_calls" not in before:
            runs[-1].append(one)
        else:
            runs.append([one])
    return [run[-1] | {"content": "\n\n".join(one["content"] for one in run if one["content"])} for run in runs]


def _with_object(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if isinstance(function["arguments"], dict):
        return call
    return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}
