"""What a request allows its output to be, as a grammar in llguidance's Lark syntax."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aquaserve.frontend.call_grammars import AllowedCalls, call_rules, property_schema, text_rules
from aquaserve.frontend.lark import (
    ANY_TEXT,
    MAX_GRAMMAR_LENGTH,
    TOO_LONG,
    Rules,
    TagIds,
    json_rule,
    quoted,
    tags,
    text_until,
)
from aquaserve.frontend.request import OutputFormat
from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.reasoning import CLOSE, GAP, OPEN, Thinking
from aquaserve.tokenizer.tools.formats import CHANNEL, END, MESSAGE, START

MAX_REGEX_LENGTH = 1 << 13


def refusal(param: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"Cannot enforce {param}: {cause_of(fault)}.", param)


def cause_of(fault: str) -> str:
    """A fault in a grammar, without the place and the quotation that llguidance adds to one."""
    lines = re.split(r"\n +\d+ \| |\n<non-verbose/>", fault)[0].splitlines()
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", lines[0])
    if cause.startswith(("invalid regex", "regex parse error")) and len(lines) > 1:
        cause = "invalid regex: " + next((line[7:] for line in lines if line.startswith("error: ")), "")
    if cause.startswith("panic"):
        cause = "the grammar's compiler fails on it"
    return "no text matches it" if cause.startswith("NoExtension") else cause[:240].rstrip(".")


@dataclass(frozen=True)
class Constraint:
    """An answer of some shape, tool calls, or a choice of the two. Its schemas are enforceable ones."""

    param: str  # the field to blame
    answer: OutputFormat | None = None
    calls: AllowedCalls | None = None
    thinking: Thinking = Thinking.NO

    def source(self, ids: TagIds) -> str:
        """The grammar, in which tags are tokens if they are in `ids`, and otherwise text. Raises InvalidRequest."""
        calls, rules, replies = self.calls, Rules(), []
        if self.answer and not (calls and calls.required):
            # In capitals it is one lexeme, which is much cheaper than a rule with an item for each choice.
            replies.append("ANSWER" if self.answer.choices else "answer")
            rules[replies[0]] = self._answer(self.answer)
        if calls and not (calls.required or self.answer):
            rules |= text_rules(calls.format, ids)
            replies.append("text")
        if self.thinking is Thinking.CHANNELS:
            replies = [f"{tags(ids, CHANNEL, 'final', MESSAGE)} {reply}" for reply in replies]
        if calls:
            rules |= call_rules(calls, ids)
            replies.append("calls")
        rules |= {"reply": " | ".join(replies)} | self._start(ids)
        source = "\n".join(['%llguidance {"no_forcing": true}', *(f"{name}: {rule}" for name, rule in rules.items())])
        if len(source) > MAX_GRAMMAR_LENGTH:
            raise self.refusal(TOO_LONG)
        return source

    def refusal(self, fault: str) -> InvalidRequest:
        return refusal(self.param, fault)

    def locate(self, fault: str, fault_of: Callable[[str], str]) -> str:
        """Adds the tool and the property that a fault lies in, by trying the grammars of parts with `fault_of`."""

        def fails(schema: dict[str, Any]) -> bool:
            return bool(fault_of(Constraint("", OutputFormat("", schema)).source({})))

        named = [(f"the tool {name[:64]!r}", own) for name, own in (self.calls.schemas.items() if self.calls else ())]
        named += [("", self.answer.json_schema)] if self.answer and self.answer.json_schema else []
        for place, schema in ((place, schema) for place, schema in named if fails(schema)):
            path: list[str] = []
            while isinstance(listed := schema.get("properties"), dict):
                if (key := next((key for key in listed if fails(property_schema(schema, key))), None)) is None:
                    break
                path, schema = [*path, key], property_schema(schema, key)
            places = [place, f"the property {'.'.join(path)[:64]!r}" * bool(path)]
            return f"in {', '.join(filter(None, places))}: {cause_of(fault)}" if any(places) else fault
        return fault

    def _start(self, ids: TagIds) -> Rules:
        if self.thinking is Thinking.NO:
            return {"start": "reply"}
        if self.thinking is Thinking.CHANNELS:
            thought = f"{tags(ids, CHANNEL, 'analysis', MESSAGE)} {ANY_TEXT} {tags(ids, END, START, 'assistant')}"
            return {"start": f"({thought})? reply"}
        opened = f"{tags(ids, OPEN)} thought"
        start = f"({opened})? reply" if self.thinking is Thinking.MAYBE else f"({opened} | thought) reply"
        return {"start": start, "thought": f"closed {quoted(GAP)}", **text_until("closed", CLOSE, ids)}

    def _answer(self, answer: OutputFormat) -> str:
        from llguidance import regex_to_lark

        if answer.choices is not None:
            return " | ".join(map(quoted, answer.choices))
        if answer.regex is not None:
            if len(answer.regex) > MAX_REGEX_LENGTH:
                raise self.refusal(f"its regex is longer than {MAX_REGEX_LENGTH} characters")
            return f"/{regex_to_lark(answer.regex, 'dw')}/" if answer.regex else '""'
        return json_rule(answer.json_schema or {})
