"""Finds what a chat template does with tool calls and system messages, by rendering a few."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aquaserve.tokenizer.chat_history import Messages

# Renders messages, with or without a generation prompt. None if the template refuses them.
Render = Callable[[Messages, bool], str | None]

TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}},
    }
]
_USER = {"role": "user", "content": "probe-question"}


class Habits(NamedTuple):
    """What a template gets wrong or refuses. The defaults are those of one that does neither."""

    drops_calls: bool = False
    result_role: str = "tool"  # under which it shows a tool's result
    one_call_a_turn: bool = False
    short_ids: bool = False
    takes_system: bool = True
    drops_system_after_result: bool = False
    drops_later_system: bool = False


def _round_trip(calls: int, role: str = "tool", id: str = "abcdefgh") -> Messages:
    def call(n: int) -> dict[str, Any]:
        return {"id": f"{id}{n}", "type": "function", "function": {"name": "f", "arguments": {"a": f"probe-call-{n}"}}}

    results = [{"role": role, "content": "probe-result", "tool_call_id": f"{id}{n}"} for n in range(calls)]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": list(map(call, range(calls)))}, *results]


def probe(render: Render) -> Habits:
    def shown(messages: Messages) -> str:
        return render(messages, True) or ""

    first, later = ({"role": "system", "content": f"probe-{name}"} for name in ("first", "later"))
    opened, both = (
        shown([first, _USER]),
        render([first, _USER, {"role": "assistant", "content": "a"}, later, _USER], True),
    )
    habits = Habits(
        takes_system=bool(opened),
        drops_later_system=bool(
            "probe-first" in opened and both and not ("probe-first" in both and "probe-later" in both)
        ),
    )
    if "probe-question" not in (text := shown(_round_trip(1))):  # it refuses, or shows so little that nothing is learnt
        return habits
    role = next((role for role in ("tool", "tool_response") if "probe-result" in shown(_round_trip(1, role))), "user")
    if text == render(_round_trip(1), False) and shown([_USER]) != render([_USER], False):
        return habits._replace(drops_calls=True, result_role="user")  # it opens no turn after a result
    drops = "probe-call-0" not in text or role == "user"
    return habits._replace(
        drops_calls=drops,
        result_role=role,
        drops_system_after_result="probe-first" in opened and "probe-first" not in shown([first, *_round_trip(1)]),
        one_call_a_turn=not drops and "probe-call-1" not in shown(_round_trip(2)),
        short_ids=not shown(_round_trip(1, id="call_of_another_server")),
    )
