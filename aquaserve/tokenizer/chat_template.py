"""Renders a chat as the text of a prompt, in which only the template can write control tokens."""

import inspect
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.tool_calls import FORMATS, ToolFormat

# Two Unicode noncharacters. Put inside a control token, they keep the tokenizer from matching it; our normalizer,
# which runs after that matching, deletes them, so the token's spelling is encoded as any other text is.
BREAK = "\ufdd0\ufdef"
_ESCAPED_BREAK = json.dumps(BREAK)[1:-1]  # as a template prints it from within a dict

_Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class ChatOptions:
    """The tools to offer the model, and how the rendered prompt ends."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    """Renders chats with a model's Jinja template, and adds tool support where the template has none."""

    def __init__(self, pretrained: Any, controls: list[str], source: str | None, tool_parser: str | None) -> None:
        """`source` and `tool_parser`, if given, override the model's own template and tool-call format."""
        self._pretrained = pretrained
        self._controls = controls
        self._initials = {control[0] for control in controls}
        templates = source or pretrained.chat_template
        templates = templates if isinstance(templates, dict) else {"default": templates}
        self.source: str = templates.get("default") or ""
        self._with_tools: str = templates.get("tool_use") or self.source
        self.lists_tools = "tools" in _code_words(self._with_tools)
        named = tool_parser or _suggested_parser(self._with_tools)
        # A template that lists tools has told the model its own format, which only a grammar can overrule.
        self.knows_format = bool(named) or not self.lists_tools
        self.tool_format = FORMATS[named or "hermes"]
        # Names that would steer the renderer, or replace what the operator chose, instead of being variables.
        self._reserved = {
            *inspect.signature(pretrained.apply_chat_template).parameters,
            *pretrained.SPECIAL_TOKENS_ATTRIBUTES,
            *("self", "messages", "conversations", "raise_exception", "strftime_now", "namespace", "range", "dict"),
        }

    def render(self, messages: _Messages, variables: dict[str, Any], options: ChatOptions) -> str:
        """Returns the prompt's text, with any control tokens in the inputs made plain text. Raises InvalidRequest.

        Breaking the control tokens that a client spelled is not enough, since a template that cuts or joins texts can
        put one together from parts. Breaking after each character that starts one is enough, but it hides tags such
        as `</think>` from the template. So that text is used only if the two differ in their control tokens.
        """
        if not self.source:
            raise InvalidRequest("This model has no chat template. Use /v1/completions.", "messages")
        if reserved := self._reserved & variables.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        inputs = [messages, options.tools, variables]
        guarded = self._with_breaks(inputs, self._initials)
        safe = self._render(guarded, options)
        if guarded == inputs:
            return safe
        text = self._render(self._with_breaks(inputs, self._controls), options)
        return text if all(text.count(control) == safe.count(control) for control in self._controls) else safe

    def _render(self, inputs: list[Any], options: ChatOptions) -> str:
        messages, tools, variables = inputs
        source = self._with_tools if tools else self.source
        if "'developer'" not in source and '"developer"' not in source:
            messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
        if "tool_calls" not in _code_words(source):
            messages = [_with_calls_as_content(one, self.tool_format) for one in messages]
            if not {"tools", "tool"} & _code_words(source):
                messages = _with_results_from_the_user(messages)
        if tools and not self.lists_tools:
            messages = _with_tools_described(messages, tools, self.tool_format)
        try:
            text: str = self._pretrained.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and these are its inputs
            raise InvalidRequest(f"The chat template refused the messages: {str(error)[:200]}", "messages") from None
        return text.replace(_ESCAPED_BREAK, BREAK)

    def _with_breaks(self, value: Any, spellings: Iterable[str]) -> Any:
        """Copies a JSON value, with BREAK after the first character of every occurrence of one of `spellings`."""
        if isinstance(value, dict):
            return {
                self._with_breaks(key, spellings): self._with_breaks(item, spellings) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._with_breaks(item, spellings) for item in value]
        if isinstance(value, str) and any(initial in value for initial in self._initials):
            for spelling in spellings:
                for _ in spelling[:2]:  # twice, if it can overlap itself
                    value = value.replace(spelling, spelling[0] + BREAK + spelling[1:])
        return value


@cache
def _code_words(source: str) -> frozenset[str]:
    """The names and string literals in a template's code, which show what it supports. Its prose is left out."""
    try:
        return frozenset(text.strip("'\"") for _, kind, text in Environment().lex(source) if kind in ("name", "string"))
    except TemplateSyntaxError:
        return frozenset()  # rendering will say what is wrong


def _suggested_parser(source: str) -> str | None:
    if "<|tool_call|>" in source:
        return "granite"
    if "<tool_call>" in source and "<function=" not in source and "<arg_key>" not in source:  # those aren't JSON
        return "hermes"
    return "llama3_json" if "ipython" in source else None


def _with_calls_as_content(message: dict[str, Any], format: ToolFormat) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = format.write([call["function"] for call in message["tool_calls"]])
    return message | {"content": "\n".join(filter(None, (message["content"], *calls)))}


def _with_results_from_the_user(messages: _Messages) -> _Messages:
    """Turns each run of tool results into one user message, since many templates make the roles alternate."""
    turns: _Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += run
    return turns


def _with_tools_described(messages: _Messages, tools: list[dict[str, Any]], format: ToolFormat) -> _Messages:
    """Describes the tools in the first message, since not every template takes a system message."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    (example,) = format.write([{"name": "the tool's name", "arguments": {"a parameter": "its value"}}])
    description = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
    first, *rest = messages
    if first["role"] == "assistant":
        return [{"role": "user", "content": description}, *messages]
    return [first | {"content": f"{description}\n\n{first['content']}"}, *rest]
