"""Describes a setting once, so that its flag, its variable, its keyword and its row in the manual can't disagree."""

import json
from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Option:
    """How users give one setting. Its name is that of the field that holds it."""

    default: Any
    meaning: str
    parse: Callable[[str], Any] = str
    choices: tuple[str, ...] | None = None
    unset: str = ""  # what the default does, where its value doesn't say
    repeated: bool = False  # the flag takes several words
    other_names: tuple[str, ...] = ()  # for the flag

    def convert(self, value: object) -> Any:
        """Checks a Python value as its text would be on a command line. Raises ArgumentTypeError."""
        if isinstance(self.default, bool):
            if not isinstance(value, bool):
                raise ArgumentTypeError(f"{value!r} is neither True nor False")
            return value
        parsed = self.parse(json.dumps(value) if isinstance(value, dict) else str(value))
        if self.choices and parsed not in self.choices:
            raise ArgumentTypeError(f"{value!r} is not one of {', '.join(self.choices)}")
        return parsed


def option(default: Any, *description: Any, secret: bool = False, **details: Any) -> Any:
    """A dataclass field that users can set. The arguments are those of `Option`."""
    return field(default=default, repr=not secret, metadata={"option": Option(default, *description, **details)})


def options_of(section: type) -> dict[str, Option]:
    return {one.name: one.metadata["option"] for one in fields(section) if "option" in one.metadata}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
