"""Turns a JSON Schema as pydantic or Zod writes it into one that llguidance can enforce, and says what was let go."""

import re
from typing import Any

from aquaserve.tokenizer.tools.keyword_calls import branches

_UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_NAMED = ("properties", "patternProperties", "$defs", "definitions")  # keywords that hold schemas by name
_HELD = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
)  # or one, or a list
_MOST_COPIED = 1 << 16  # characters of names, since many references may stand for one long list
_LARGEST_BOUND = 1e19  # one beyond it only says that the number is a float
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_NEEDS_A_DIGIT = re.compile(r"\^?\(\?!\^?(\[[-+.\\]{1,6}\]\*|\\\.\?)\$\)")  # how a decimal's pattern begins


def _without_look_around(pattern: str) -> str | None:
    """A pattern that matches all that this one does, and perhaps more. None if it refers back to a group."""
    kept, depth = [], 0  # within a look-around
    for part in _REGEX_PART.findall(pattern):
        if re.fullmatch(r"\\[1-9k]", part):
            return None
        if depth or part.startswith("(?"):
            depth += part.startswith("(") - (part == ")")
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept)


class Relaxed:
    """A schema's enforceable form, and `notes` on the keywords that it lacks. A faulty schema stays faulty."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._root, self.notes = schema, list[str]()
        self._room = _MOST_COPIED
        self.schema: dict[str, Any] = self._visit(schema, "")

    def _visit(self, schema: Any, at: str) -> Any:
        if isinstance(schema, list):
            return [self._visit(one, at) for one in schema]
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in ({}, True):  # Zod's way to say that a value is absent
            return False if at else {"enum": []}
        own = dict(schema)
        lost = [key for key in _UNENFORCEABLE if key in own and (own.pop(key) is not False or key != "uniqueItems")]
        lost += [*self._strings(own), *self._objects(own), *self._unions(own)]
        for key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            if isinstance(own.get(key), int | float) and (own[key] if "ax" in key else -own[key]) > _LARGEST_BOUND:
                del own[key]
        self.notes += [f"{key} at {at or 'the top'}" for key in lost]
        for key in (key for key in _NAMED if isinstance(own.get(key), dict)):
            own[key] = {
                name: self._visit(one, f"{at}.{name}".lstrip(".")[-64:] or ".") for name, one in own[key].items()
            }
        return own | {key: self._visit(own[key], at) for key in _HELD if key in own}

    def _strings(self, own: dict[str, Any]) -> list[str]:
        lost = []
        if isinstance(format := own.get("format"), str) and format not in _FORMATS:
            del own["format"]
            own |= {"format": "uuid"} if format.startswith("uuid") else {}
            lost += ["format"] * (own.get("type") not in ("integer", "number"))
        if isinstance(pattern := own.get("pattern"), str) and (plain := _without_look_around(pattern)) != pattern:
            own["pattern"] = plain or ""
            if _NEEDS_A_DIGIT.match(pattern):
                own.setdefault("allOf", [{"pattern": "[^-+.]"}])
            lost.append("part of the pattern" if plain else "pattern")
        return lost

    def _names(self, own: dict[str, Any]) -> list[str]:
        """Turns `propertyNames` into `patternProperties`, where it is a list or a pattern."""
        if (names := own.pop("propertyNames", True)) in (True, {}, {"type": "string"}):
            return []
        first, *others = [*branches(names, self._root)] or [{}]
        if others or own.get("properties") or "patternProperties" in own or self._room < 0:
            return ["propertyNames"]
        allowed = [first["const"]] if "const" in first else first.get("enum")
        listed = isinstance(allowed, list)
        pattern = f"^({'|'.join(re.escape(str(name)) for name in allowed or ())})$" if listed else first.get("pattern")
        self._room -= len(str(pattern))
        if not isinstance(pattern, str) or _without_look_around(pattern) != pattern:
            return ["propertyNames"]
        own |= {"patternProperties": {pattern: own.get("additionalProperties", True)}, "additionalProperties": False}
        return []

    def _objects(self, own: dict[str, Any]) -> list[str]:
        lost, required = self._names(own), own.get("required") or []
        patterns = own.get("patternProperties")
        if isinstance(patterns, dict) and any(_without_look_around(one) != one for one in patterns):
            own["additionalProperties"] = {
                "anyOf": [*own.pop("patternProperties").values(), own.get("additionalProperties", True)]
            }
            lost.append("patternProperties")
        listed = own.get("properties")
        if isinstance(listed, dict) and isinstance(required, list) and listed.keys() - map(str, required):
            lost += [key for key in ("minProperties", "maxProperties") if own.pop(key, None)]
        return lost

    def _unions(self, own: dict[str, Any]) -> list[str]:
        """A tag tells the cases of a discriminated union apart, so it has to be there, even if it has a default."""
        discriminator, cases = own.pop("discriminator", None), own.get("oneOf")
        if not isinstance(cases, list) or not isinstance(own.get("allOf", []), list):
            return []
        del own["oneOf"]
        own |= {"allOf": [*own.get("allOf", []), {"anyOf": cases}]} if "anyOf" in own else {"anyOf": cases}
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not isinstance(tag, str) or not isinstance(own.get("required", []), list):
            return ["that only one case of oneOf fits"]
        own["required"] = [*own.get("required", []), tag]
        return []
