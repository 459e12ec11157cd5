"""The formats in which models write tool calls."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"  # Mistral's
START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL = (
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")
)  # gpt-oss's


class Parameters(NamedTuple):
    """The texts and tags around a call's name, and each parameter's, where values are not in one JSON object."""

    before_name: tuple[str, ...]
    after_name: tuple[str, ...]
    before_key: tuple[str, ...]
    after_key: tuple[str, ...]
    after_value: tuple[str, ...]
    after_all: tuple[str, ...]


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls."""

    openers: tuple[str, ...]  # the first is the one that we write
    closer: str = ""
    arguments: str = "arguments"
    listed: bool = False  # the calls are in one pair of square brackets
    tagged: bool = True  # otherwise a reply starts with its call, and has only one unless they are listed
    bare: str = ""  # a reply that starts with this character may be a call with no opener
    syntax: Literal["json", "mistral", "parameters", "python", "channels"] = "json"
    parameters: Parameters | None = None

    @property
    def tags(self) -> tuple[str, ...]:
        """All that a parser must be shown, even if it is a special token."""
        around = [text for texts in self.parameters or () for text in texts]
        return *self.openers, self.closer, *around, *(ARGS, CALL_ID) * ("[TOOL_CALLS]" in self.openers)

    def write(self, calls: list[dict[str, Any]]) -> tuple[str, ...]:
        """Returns the text of each call, or one text for all of them if the format is `listed`."""
        texts, opener = [self._call(call["name"], call["arguments"]) for call in calls], self.openers[0] * self.tagged
        gap = "\n" * bool(self.closer and self.syntax == "json")
        return tuple(
            opener + gap + text + gap + self.closer * self.tagged
            for text in ([f"[{', '.join(texts)}]"] if self.listed else texts)
        )

    def _call(self, name: str, arguments: Any) -> str:
        if self.syntax == "json":
            return _json({"name": name, self.arguments: arguments})
        if self.syntax == "mistral":
            return name + ARGS + _json(arguments)
        if self.syntax == "channels":
            return f"commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}{_json(arguments)}{CALL}"
        pairs = (arguments if isinstance(arguments, dict) else {"arguments": arguments}).items()
        if not self.parameters:
            return f"{name}({', '.join(f'{key}={_json(value)}' for key, value in pairs)})"
        head, named, before, between, after, tail = map("".join, self.parameters)
        written = (before + key + between + (one if isinstance(one, str) else _json(one)) + after for key, one in pairs)
        return head + name + named + "".join(written) + tail


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_TAGS = ("<tool_call>",), "</tool_call>"
_QWEN = Parameters(
    ("\n<function=",), (">\n",), ("<parameter=",), (">\n",), ("\n</parameter>", "\n"), ("</function>\n",)
)
_GLM = Parameters((), ("\n",), ("<arg_key>",), ("</arg_key>", "\n", "<arg_value>"), ("</arg_value>", "\n"), ())
FORMATS = {
    "hermes": ToolFormat(*_TAGS),
    "llama3_json": ToolFormat(("<|python_tag|>",), arguments="parameters", tagged=False, bare="{"),
    "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), listed=True, bare="["),
    "mistral": ToolFormat(("[TOOL_CALLS]",), listed=True),
    "mistral_args": ToolFormat(("[TOOL_CALLS]",), syntax="mistral"),
    "qwen3_coder": ToolFormat(*_TAGS, syntax="parameters", parameters=_QWEN),
    "glm45": ToolFormat(*_TAGS, syntax="parameters", parameters=_GLM),
    "pythonic": ToolFormat(
        ("<|python_start|>", "<|python_tag|>"), "<|python_end|>", listed=True, tagged=False, bare="[", syntax="python"
    ),
    "olmo3": ToolFormat(("<function_calls>",), "</function_calls>", syntax="python"),
    "openai": ToolFormat((CHANNEL,), syntax="channels"),
}
# In order, what in a template's source shows each format.
_SIGNS = {
    CHANNEL: "openai",
    "[TOOL_CALLS]": "mistral",
    "<function_calls>": "olmo3",
    "<|tool_call|>": "granite",
    "<arg_key>": "glm45",
    "<parameter=": "qwen3_coder",
    "<tool_call>": "hermes",
    "<|python_start|>": "pythonic",
    "[func_name1(": "pythonic",
    "ipython": "llama3_json",
}


def choose_format(parser: str | None, template: str) -> ToolFormat | None:
    """The format that --tool-call-parser names, or else the one that a chat template's source suggests, if any."""
    name = parser or next((name for sign, name in _SIGNS.items() if sign in template), None)
    if name == "mistral" and ARGS in template:
        name = "mistral_args"
    return FORMATS["qwen3_coder" if name == "qwen3_xml" else name] if name else None
