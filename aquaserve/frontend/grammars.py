"""What a request allows its output to be, as a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aquaserve.frontend.json_limits import excess
from aquaserve.frontend.request import OutputFormat, ToolSpec
from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.reasoning import CLOSE, GAP, OPEN, Thinking
from aquaserve.tokenizer.tool_calls import ToolFormat

MAX_GRAMMAR_LENGTH = 1 << 18
MAX_REGEX_LENGTH = 1 << 13

# Enough to indent JSON, and too little for a model to get lost in.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
_NO_PARAMETERS = {"additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class AllowedCalls:
    """The tool calls that a reply may make."""

    format: ToolFormat
    functions: list[ToolSpec]
    required: bool
    parallel: bool


@dataclass(frozen=True)
class Constraint:
    """An answer of some shape, tool calls, or a choice of the two."""

    param: str  # the field to blame
    answer: OutputFormat | None = None
    calls: AllowedCalls | None = None
    thinking: Thinking = Thinking.NO

    def source(self, tag_ids: Mapping[str, int]) -> str:
        """The grammar, in which tags are tokens if they are in `tag_ids`, and otherwise text. Raises InvalidRequest."""
        calls, rules, replies = self.calls, {}, []
        if self.answer and not (calls and calls.required):
            # In capitals it is one lexeme, which is much cheaper than a rule with an item for each choice.
            replies.append("ANSWER" if self.answer.choices else "answer")
            rules[replies[0]] = self._answer(self.answer)
        if calls:
            rules |= self._calls(calls, tag_ids)
            replies.append("calls")
            if not (calls.required or self.answer):
                rules |= _text_before(calls.format, tag_ids)
                replies.append("text")
        rules["reply"] = " | ".join(replies)
        rules["start"] = "reply"
        if self.thinking is not Thinking.NO:
            rules["thought"] = f"{_ANY_TEXT} {_tag(CLOSE, tag_ids)} {_json(GAP)}"
            opened = f"{_tag(OPEN, tag_ids)} thought"
            rules["start"] = f"({opened})? reply" if self.thinking is Thinking.MAYBE else f"({opened} | thought) reply"
        source = "\n".join(['%llguidance {"no_forcing": true}', *(f"{name}: {rule}" for name, rule in rules.items())])
        if len(source) > MAX_GRAMMAR_LENGTH:
            raise self.refusal(f"its grammar is longer than {MAX_GRAMMAR_LENGTH} characters")
        return source

    def refusal(self, fault: str) -> InvalidRequest:
        """The error for a fault in the grammar, without the place and the quotation that llguidance adds to one."""
        lines = re.split(r"\n +\d+ \| |\n<non-verbose/>", fault)[0].splitlines()
        cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?| Enable 'coerce_one_of'.*", "", lines[0])
        if cause.startswith("invalid regex"):
            cause = "invalid regex: " + next((line[7:] for line in lines if line.startswith("error: ")), "")
        cause = "no text matches it" if cause.startswith("NoExtension") else cause[:200].rstrip(".")
        return InvalidRequest(f"Cannot enforce {self.param}: {cause}.", self.param)

    def _answer(self, answer: OutputFormat) -> str:
        from llguidance import regex_to_lark

        if answer.choices is not None:
            return " | ".join(map(_json, answer.choices))
        if answer.regex is not None:
            if len(answer.regex) > MAX_REGEX_LENGTH:
                raise self.refusal(f"its regex is longer than {MAX_REGEX_LENGTH} characters")
            return f"/{regex_to_lark(answer.regex, 'dw')}/" if answer.regex else '""'
        return _json_rule(self._checked(answer.json_schema or {}))

    def _calls(self, calls: AllowedCalls, tag_ids: Mapping[str, int]) -> dict[str, str]:
        """The rule `calls`, and `rest`, which is what follows its first tag."""
        format = calls.format
        schema: dict[str, Any] = {"anyOf": [self._call(calls, number) for number in range(len(calls.functions))]}
        if format.listed:
            schema = {"type": "array", "items": schema, "minItems": 1} | ({} if calls.parallel else {"maxItems": 1})
        opener, rest = _tag(format.openers[0], tag_ids), "call"
        if format.closer:
            rest = f'"\\n" call "\\n" {_tag(format.closer, tag_ids)}'
            rest += f' ("\\n" {opener} {rest})*' if calls.parallel else ""
        if not format.tagged:
            opener = f"{opener}?" if format.openers[0] in tag_ids else ""
        return {"call": _json_rule(schema), "rest": rest, "calls": f"{opener} rest"}

    def _call(self, calls: AllowedCalls, number: int) -> dict[str, Any]:
        function = calls.functions[number]
        parameters = self._checked(function.parameters or _NO_PARAMETERS)
        if not (calls.required or function.strict):
            parameters = {}
        # With an id of its own, a schema's references still start from its root.
        arguments = {"$id": f"urn:tool:{number}"} | parameters | {"type": "object"}
        properties = {"name": {"const": function.name}, calls.format.arguments: arguments}
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    def _checked(self, schema: dict[str, Any]) -> dict[str, Any]:
        if fault := excess([schema]):
            raise self.refusal(f"its schema {fault}")
        return schema


def _text_before(format: ToolFormat, tag_ids: Mapping[str, int]) -> dict[str, str]:
    """The rule `text`: anything, and then calls if the model opens one."""
    opener = format.openers[0]
    if not format.tagged:
        return {"text": r"/(\s*[^\s{](?s:.*))?/"}
    if opener in tag_ids:
        return {"text": f"{_ANY_TEXT} calls?"}
    return {"text": f"{_ANY_TEXT} | opened rest", "opened[lazy]": f"{_ANY_TEXT} {_json(opener)}"}


def _tag(tag: str, tag_ids: Mapping[str, int]) -> str:
    return f"<[{tag_ids[tag]}]>" if tag in tag_ids else _json(tag)


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + _json(schema | {"x-guidance": _JSON_OPTIONS})  # a client's own options could lift the bound


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark's strings take no raw DEL
