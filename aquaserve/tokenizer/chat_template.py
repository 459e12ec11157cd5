"""Renders a chat as the text of a prompt, in which only the template can write control tokens."""

import contextlib
import inspect
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.tokenizer import chat_history as history
from aquaserve.tokenizer.chat_history import Messages
from aquaserve.tokenizer.template_probe import TOOLS, Habits, probe
from aquaserve.tokenizer.tools.formats import FORMATS, choose_format

# Two Unicode noncharacters. Put inside a control token, they keep the tokenizer from matching it; our normalizer,
# which runs after that matching, deletes them, so the token's spelling is encoded as any other text is.
BREAK = "\ufdd0\ufdef"
_ESCAPED_BREAK = json.dumps(BREAK)[1:-1]  # as a template prints it from within a dict


@dataclass(frozen=True)
class ChatOptions:
    """The tools to offer the model, and how the rendered prompt ends."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    """Renders chats with a model's Jinja template, and adds tool support where the template has none."""

    def __init__(
        self,
        pretrained: Any,
        controls: list[str],
        source: str | None,
        tool_parser: str | None,
        defaults: dict[str, Any] | None = None,
    ) -> None:
        """`source` and `tool_parser` override the model's own template and format. `defaults` are variables."""
        self._pretrained = pretrained
        self._controls = controls
        self._initials = {control[0] for control in controls}
        templates = source or pretrained.chat_template
        templates = templates if isinstance(templates, dict) else {"default": templates}
        self.source: str = templates.get("default") or ""
        self._with_tools: str = templates.get("tool_use") or self.source
        self.lists_tools = _uses_variable(self._with_tools, "tools")
        self._habits, self._defaults = cache(self._probe), defaults or {}
        named = choose_format(tool_parser, self._with_tools)
        # A template that lists tools has told the model its own format, which only a grammar can overrule.
        self.knows_format = bool(named) or not self.lists_tools
        self.tool_format = named or FORMATS["hermes"]
        # Names that would steer the renderer, or replace what the operator chose, instead of being variables.
        self._reserved = {
            *inspect.signature(pretrained.apply_chat_template).parameters,
            *pretrained.SPECIAL_TOKENS_ATTRIBUTES,
            *("self", "messages", "conversations", "raise_exception", "strftime_now", "namespace", "range", "dict"),
        } - {"enable_thinking", "reasoning_effort"}
        if reserved := self._reserved & self._defaults.keys():
            raise UserError(f"--default-chat-template-kwargs cannot set {min(reserved)}.")

    def render(self, messages: Messages, variables: dict[str, Any], options: ChatOptions) -> str:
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
        """A chat that the template refuses gets a second try, in strict turns, so that any server's history replays."""
        messages, tools, variables = inputs
        source = self._with_tools if tools else self.source
        habits, refusal = self._habits(source), None
        messages = self._adapted(messages, tools, source, habits)
        takes_system = habits.takes_system and not habits.drops_system_after_result
        for strict in (habits.drops_system_after_result and bool(messages) and messages[-1]["role"] == "tool", True):
            try:
                own = history.in_strict_turns(messages, takes_system) if strict else messages
                return self._apply(source, own, tools, options, variables).replace(_ESCAPED_BREAK, BREAK)
            except Exception as error:  # a template is a program, and these are its inputs
                refusal = refusal or str(error)[:200]
        raise InvalidRequest(f"The chat template refused the messages: {refusal}", "messages")

    def _apply(
        self, source: str, messages: Messages, tools: Any, options: ChatOptions, variables: dict[str, Any]
    ) -> str:
        return self._pretrained.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=source,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            tokenize=False,
            **self._defaults | variables,
        )

    def _probe(self, source: str) -> Habits:
        def render(messages: Messages, opened: bool) -> str | None:
            with contextlib.suppress(Exception):
                return self._apply(source, messages, TOOLS, ChatOptions(add_generation_prompt=opened), {})
            return None

        return probe(render)

    def _adapted(self, messages: Messages, tools: Any, source: str, habits: Habits) -> Messages:
        words, format = _code_words(source), self.tool_format
        if "'developer'" not in source and '"developer"' not in source:
            messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
        if habits.drops_later_system:
            messages = history.with_system_first_only(messages)
        if habits.short_ids:
            messages = list(map(history.with_short_ids, messages))
        if habits.one_call_a_turn:
            messages = history.with_one_call_a_turn(messages)
        if format.syntax == "channels":
            messages = list(map(history.with_thinking, messages))
        if habits.drops_calls or "tool_calls" not in words:
            messages = [history.with_calls_as_content(one, format) for one in messages]
        if habits.result_role == "user" or not {"tools", "tool", "tool_calls"} & words:
            messages = history.with_results_from_the_user(messages)
        elif habits.result_role != "tool":
            messages = [one | {"role": habits.result_role} if one["role"] == "tool" else one for one in messages]
        return history.with_tools_described(messages, tools, format) if tools and not self.lists_tools else messages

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


def _uses_variable(source: str, name: str) -> bool:
    """Whether a template reads this variable, and not only a key or an attribute of that name."""
    try:
        code = [(kind, text) for _, kind, text in Environment().lex(source) if kind != "whitespace"]
    except TemplateSyntaxError:
        return False
    return any(this == ("name", name) and before[1] != "." for before, this in pairwise(code))
