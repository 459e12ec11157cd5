"""The other ways in which vLLM takes flags: from a YAML file, and as dotted parts of a JSON value."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from aquaserve.system.errors import UserError
from aquaserve.system.user_files import read_text

_DOTTED = re.compile(r"(--?[a-zA-Z][\w-]*)\.([\w.-]+)(?:=(.*))?", re.DOTALL)


def read_config_file(path: Path) -> dict[str, Any]:
    """The value of each flag that a YAML file sets. A null is unset."""
    import yaml

    try:
        fields = yaml.safe_load(read_text(path))
    except yaml.MarkedYAMLError as error:  # its own message would quote the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise UserError(f"{path} is not valid YAML.") from None
    if not isinstance(fields, dict | None):
        raise UserError(f"{path} must have a flag's name and its value on each line, such as `port: 8000`.")
    named = {"--" + str(key).strip().lstrip("-").replace("_", "-"): value for key, value in (fields or {}).items()}
    return {flag: value for flag, value in named.items() if value is not None}


def join_dotted(words: list[str]) -> list[str]:
    """Turns `--flag.a.b 1 --flag.c=x` into `--flag={"a": {"b": 1}, "c": "x"}`, which adds to a `--flag` of JSON."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        if not (found := _DOTTED.fullmatch(word)):
            plain.append(word)
            continue
        flag, (*parents, last) = found[1].replace("_", "-"), found[2].replace("-", "_").split(".")
        target = objects.setdefault(flag, _whole_value(flag, words))
        for key in parents:
            if not isinstance(target.get(key), dict):
                target[key] = {}
            target = target[key]
        target[last] = _parsed(next(rest, "") if found[3] is None else found[3])
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def _whole_value(flag: str, words: list[str]) -> dict[str, Any]:
    values = [
        after if word == flag else word.removeprefix(f"{flag}=")
        for word, after in zip(words, [*words[1:], ""], strict=True)
        if word.partition("=")[0] == flag
    ]
    return value if values and isinstance(value := _parsed(values[-1]), dict) else {}


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    return text
