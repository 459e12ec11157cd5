"""Rewrites the tables of flags.md from the commands' parsers, which come from `aquaserve.config.settings`."""

import argparse
import re
import textwrap
from pathlib import Path

from aquaserve.cli.main import COMMANDS
from aquaserve.cli.parser import CommandParser, add_settings
from aquaserve.config import settings, vllm_flags

Rows = list[tuple[str, ...]]


def _code(text: str) -> str:
    return re.sub(r"(?<![\w`-])--[a-z][\w-]*", lambda flag: f"`{flag[0]}`", text)


def _flags(name: str) -> list[argparse.Action]:
    """Those of a section of the settings, or those that a command has beyond the model's and calibration's."""
    parser, shared = CommandParser(), set[str]()
    if name in COMMANDS:
        COMMANDS[name].add_arguments(parser)
        shared = {flag.dest for section in ("ModelConfig", "CalibrationConfig") for flag in _flags(section)}
    else:
        add_settings(parser, getattr(settings, name))
    return [one for one in parser._actions if one.option_strings and one.dest not in {"help", *shared}]


def _flag_rows(name: str) -> Rows:
    rows: Rows = [("flag", "default", "meaning")]
    for flag in _flags(name):
        meaning, _, default = ((flag.help or "") % vars(flag)).partition(" (default: ")
        choices = ", ".join(f"`{choice}`" for choice in flag.choices or ())
        switch = isinstance(flag, argparse.BooleanOptionalAction)
        spelling = f"--[no-]{flag.option_strings[0][2:]}" if switch else "`, `".join(flag.option_strings)
        rows.append((f"`{spelling}`", default.removesuffix(")"), _code(meaning) + (f" ({choices})" if choices else "")))
    return rows


def _refused_rows() -> Rows:
    refusals = vllm_flags.REFUSED_VALUES | {flag: (reason,) for flag, reason in vllm_flags.REFUSED_SWITCHES.items()}
    alike: dict[tuple[str, ...], list[str]] = {}
    for flag, refusal in refusals.items():
        alike.setdefault((*refusal, *vllm_flags.SUBSTITUTED.get(flag, ())), []).append(f"`{flag}`")
    rows = [
        (", ".join(flags), ", ".join(f"`{v}`" for v in values), _code(why)) for (why, *values), flags in alike.items()
    ]
    return [("flags", "accepted", "why, or what to use"), *rows]


def _section(name: str) -> str:
    if name == "ignored":
        ignored = *vllm_flags.IGNORED_SWITCHES, *vllm_flags.IGNORED_VALUES, *vllm_flags.IGNORED_LISTS
        return textwrap.fill(", ".join(f"`{flag}`" for flag in sorted(ignored)), 120, break_on_hyphens=False) + "\n"
    head, *rows = (
        "| " + " | ".join(row) + " |\n" for row in (_refused_rows() if name == "refused" else _flag_rows(name))
    )
    return "".join([head, "|---|---|---|\n", *rows])


def rewrite(manual: str) -> str:
    """Fills in what lies between each `<!-- flags: NAME -->` and the next `<!-- end -->`."""
    marked = re.compile(r"(<!-- flags: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda found: f"{found[1]}\n{_section(found[2])}\n{found[3]}", manual)


if __name__ == "__main__":
    path = Path(__file__).with_name("flags.md")
    path.write_text(rewrite(path.read_text()))
