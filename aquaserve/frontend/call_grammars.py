"""Grammars of tool calls, in each format."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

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
from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.tools.formats import ARGS, CALL_ID, CHANNEL, CONSTRAIN, MESSAGE, Parameters, ToolFormat
from aquaserve.tokenizer.tools.keyword_calls import branches, types_of

_REFERENCE = re.compile(r'"\$ref": "([^"]*)"')


@dataclass(frozen=True)
class AllowedCalls:
    """The tool calls that a reply may make."""

    format: ToolFormat
    schemas: Mapping[str, dict[str, Any]]  # that each function's arguments are held to, by its name. {} is any.
    required: bool
    parallel: bool


def call_rules(calls: AllowedCalls, ids: TagIds) -> Rules:
    """The rule `calls`, and `rest`, which is what follows its first tag."""
    format = calls.format
    opener, closer = tags(ids, format.openers[0]), tags(ids, format.closer)
    if format.syntax == "channels":
        return _in_channels(calls, ids)
    rules = _json_calls(calls) if format.syntax == "json" else _named_calls(calls, ids)

    def repeated(one: str, between: str) -> str:
        return f"{one} ({between} {one})*" if calls.parallel else one

    if format.syntax == "python":
        rest = f'"[" {repeated("call", quoted(", "))} "]"' if format.listed else repeated("call", quoted("\n"))
        rest += f" {closer}" if format.tagged else f" {closer}?" * (format.closer in ids)
    elif format.syntax == "mistral":
        rest = repeated("call", opener)
    elif format.closer:
        gap = quoted("\n")
        rest = repeated(
            f"{gap} call {gap} {closer}" if format.syntax == "json" else f"call {closer}", f"{gap} {opener}"
        )
    else:
        rest = "call"
    if not format.tagged:
        opener = f"{opener}?" if format.openers[0] in ids else ""
    return rules | {"rest": rest, "calls": f"{opener} rest"}


def text_rules(format: ToolFormat, ids: TagIds) -> Rules:
    """The rule `text`: anything, and then calls if the model opens one."""
    opener = format.openers[0]
    if format.syntax == "channels":
        return {"text": ANY_TEXT}
    if not format.tagged:
        return {"text": rf"/(\s*[^\s\{format.bare}](?s:.*))?/"}
    if opener in ids:
        return {"text": f"{ANY_TEXT} calls?"}
    return {"text": f"{ANY_TEXT} | opened rest", **text_until("opened", opener, ids)}


def _arguments(number: int, schema: dict[str, Any]) -> dict[str, Any]:
    # With an id of its own, a schema's references still start from its root.
    return {"$id": f"urn:tool:{number}"} | schema | {"type": "object"}


def _json_calls(calls: AllowedCalls) -> Rules:
    def call(number: int, name: str) -> dict[str, Any]:
        properties = {"name": {"const": name}, calls.format.arguments: _arguments(number, calls.schemas[name])}
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    schema: dict[str, Any] = {"anyOf": [call(*one) for one in enumerate(calls.schemas)]}
    if calls.format.listed:
        schema = {"type": "array", "items": schema, "minItems": 1} | ({} if calls.parallel else {"maxItems": 1})
    return {"call": json_rule(schema)}


def _in_channels(calls: AllowedCalls, ids: TagIds) -> Rules:
    """A header may name its tool before the channel or after it."""
    rules, kind = {}, f'" "? {tags(ids, CONSTRAIN)}? "json" {tags(ids, MESSAGE)}'
    for number, (name, schema) in enumerate(calls.schemas.items()):
        to, channel = quoted(f" to=functions.{name}"), tags(ids, CHANNEL, "commentary")
        rules[f"call{number}"] = f"({channel} {to} | {to} {channel}) {kind} arguments{number}"
        rules[f"arguments{number}"] = json_rule(_arguments(number, schema))
    return rules | {"calls": " | ".join(f"call{number}" for number in range(len(calls.schemas)))}


def _named_calls(calls: AllowedCalls, ids: TagIds) -> Rules:
    """The rule `call`, for formats in which a name is followed by its arguments."""
    format, rules = calls.format, {"any_value": json_rule({})}
    around = format.parameters
    if around:
        rules |= text_until("bare", around.after_value[0], ids)
    for number, (name, schema) in enumerate(calls.schemas.items()):
        own = f"arguments{number}"
        if format.syntax == "mistral":
            id = f"({tags(ids, CALL_ID)} /[a-zA-Z0-9]{{9}}/)?" * (CALL_ID in ids)
            rules |= {
                f"call{number}": f"{quoted(name)} {id} {tags(ids, ARGS)} {own}",
                own: json_rule(_arguments(number, schema)),
            }
        elif around:
            head = f"{tags(ids, *around.before_name)} {quoted(name)} {tags(ids, *around.after_name)}"
            rules |= {f"call{number}": f"{head} {own} {tags(ids, *around.after_all)}"} | _in_tags(
                own, schema, around, ids
            )
        else:
            rules |= {f"call{number}": f'{quoted(name + "(")} {own} ")"'} | _as_keywords(own, schema)
    return rules | {"call": " | ".join(f"call{number}" for number in range(len(calls.schemas)))}


def _properties(schema: dict[str, Any]) -> list[tuple[str, dict[str, Any], bool]] | None:
    """Each property's name, a schema of its own, and whether it is required. None if the schema lists none."""
    listed, required = schema.get("properties"), schema.get("required")
    if not (isinstance(listed, dict) and listed):
        return [] if schema.get("additionalProperties") is False else None
    found, length = [], 0
    needed = set(map(str, required)) if isinstance(required, list) else set()
    for key in listed:
        found.append((key, own := property_schema(schema, key), key in needed))
        if (length := length + len(quoted(own))) > MAX_GRAMMAR_LENGTH:
            raise InvalidRequest(f"Cannot enforce tools: {TOO_LONG}.", "tools")
    return found


def property_schema(schema: dict[str, Any], key: str) -> dict[str, Any]:
    """One property's schema, with all that its references lead to."""
    own = schema["properties"][key]
    if isinstance(own, dict) and '"$ref"' not in quoted(own):
        return own
    defined, reached, pending = schema.get("$defs"), dict[str, Any](), [own]
    while pending and isinstance(own, dict) and isinstance(defined, dict):  # mostly a few definitions are enough
        names = {
            reference.removeprefix("#/$defs/") for reference in _REFERENCE.findall(quoted(pending))
        } - reached.keys()
        if names - defined.keys():
            break
        if not (pending := [reached.setdefault(name, defined[name]) for name in sorted(names)]):
            return own | {"$defs": reached}
    pointer = quote(key.replace("~", "~0").replace("/", "~1"), safe="")
    whole = json.loads(json.dumps(schema).replace('"$ref": "#', '"$ref": "#/$defs/whole'))
    whole.pop("$id", None)
    return {"$ref": f"#/$defs/whole/properties/{pointer}", "$defs": {"whole": whole}}


def _in_tags(rule: str, schema: dict[str, Any], around: Parameters, ids: TagIds) -> Rules:
    """A string is written bare, so of its keywords only `enum` and `const` are enforced."""
    before, between = tags(ids, *around.before_key), tags(ids, *around.after_key)
    end, after = tags(ids, around.after_value[0]), tags(ids, *around.after_value[1:])
    if (properties := _properties(schema)) is None:
        return {rule: rf"({before} /[^<>\n]+/ {between} bare {after})*"}
    rules, parts = {}, []
    for number, (key, own, required) in enumerate(properties):
        cases, value = list(branches(schema["properties"][key], schema)), f"{rule}_{number} {end}"
        types = types_of(schema["properties"][key], schema)
        choices: list[Any] = [
            [case["const"]] if "const" in case else [None] if case.get("type") == "null" else case.get("enum")
            for case in cases
        ]
        if types and "string" not in types:
            rules[f"{rule}_{number}"] = json_rule(own)
        elif cases and all(isinstance(one, list) and one for one in choices):
            texts = (text if isinstance(text, str) else quoted(text) for one in choices for text in one)
            rules[f"{rule}_{number}"] = " | ".join(map(quoted, texts))
        else:
            value = "bare"
        parts.append(f"({before} {quoted(key)} {between} {value} {after}){'' if required else '?'}")
    return rules | {rule: " ".join(parts) or '""'}


def _as_keywords(rule: str, schema: dict[str, Any]) -> Rules:
    """Values are in JSON, which the parser reads too. A keyword `after` another has a comma before it."""
    if (properties := _properties(schema)) is None:
        return {rule: r'(/[\w-]+=/ any_value (", " /[\w-]+=/ any_value)*)?'}
    count = len(properties)
    rules = {rule: f"{rule}_from0", f"{rule}_from{count}": '""', f"{rule}_after{count}": '""'}
    for i, (key, own, required) in enumerate(properties):
        pair = f"{quoted(key + '=')} {rule}_{i} {rule}_after{i + 1}"
        rules[f"{rule}_{i}"] = json_rule(own)
        rules[f"{rule}_from{i}"] = pair + f" | {rule}_from{i + 1}" * (not required)
        rules[f"{rule}_after{i}"] = f'", " {pair}' + f" | {rule}_after{i + 1}" * (not required)
    return rules
