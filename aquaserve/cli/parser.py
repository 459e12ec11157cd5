"""Turns settings into flags. These take dashes or underscores, as vLLM's do, and each has an environment variable."""

import argparse
import difflib
import os
import re
from typing import Any, NoReturn

from aquaserve.config.option import flag_of, options_of
from aquaserve.config.settings import ModelConfig

_SECOND_NAMES = {"AQUASERVE_API_KEY": "VLLM_API_KEY"}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
# Kubernetes gives every pod a NAME_PORT of this form for each Service, so also for one that is named aquaserve.
_SERVICE_LINK = re.compile("(tcp|udp|sctp)://")


def add_settings(parser: argparse.ArgumentParser, section: type, *only: str) -> None:
    """Adds a flag for each setting of a section, or for those that are named."""
    if section is ModelConfig:  # with a default, the absence of MODEL would erase --model
        about = "a name on the Hugging Face hub, or a folder"
        parser.add_argument("model", nargs="?", default=argparse.SUPPRESS, metavar="MODEL", help=about)
    add, options = parser.add_argument_group(description=section.__doc__).add_argument, options_of(section)
    for name in only or options:
        option, flag = options[name], flag_of(name)
        switch = isinstance(option.default, bool)
        default = ("on" if option.default else "off") if switch else option.unset or option.default or "none"
        text = f"{option.meaning} (default: {default})".replace("%", "%%")
        if switch:
            add(flag, action=argparse.BooleanOptionalAction, default=option.default, help=text)
        elif option.repeated:
            add(flag, type=option.parse, nargs="+", action="extend", default=[], help=text)
        else:
            names = filter(None, (flag, option.short))
            add(*names, type=option.parse, choices=option.choices, default=option.default, help=text)


class CommandParser(argparse.ArgumentParser):
    """One command's parser, which also reads the variable of each flag that is not given."""

    def __init__(self, **settings: Any) -> None:
        epilog = "Each flag has a variable, which the flag overrides: --kv-bits has AQUASERVE_KV_BITS."
        super().__init__(**settings, allow_abbrev=False, epilog=epilog)
        self._variables: dict[str, str] = {}  # those in use, by argparse's name for their flag

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        end = args.index("--") if "--" in args else len(args)
        words = [*map(_dashed, args[:end]), *args[end:]]
        settled = {self._option_string_actions.get(word.partition("=")[0]) for word in words[:end]}
        for group in self._mutually_exclusive_groups:  # a flag also overrides the variables of its rivals
            if not settled.isdisjoint(group._group_actions):
                settled.update(group._group_actions)
        self._variables = {}
        implied = [
            word
            for action in self._actions
            if action.option_strings and action.dest != "help" and action not in settled
            for word in self._from_environment(action)
        ]
        parsed, rest = super().parse_known_args([*implied, *words], namespace)
        for word in rest:
            if word.startswith("--"):  # only its name is shown, since its value may be a key
                flag = word.partition("=")[0]
                near = difflib.get_close_matches(flag, self._option_string_actions, 1, cutoff=0.8)
                self.error(f"{flag} is not a flag of this command." + (f" Did you mean {near[0]}?" if near else ""))
        return parsed, rest

    def error(self, message: str) -> NoReturn:
        """Exits with the message alone, since the usage would take dozens of lines."""
        for flag, variable in self._variables.items():
            message = message.replace(f"argument {flag}:", f"{variable}:")
        self.exit(2, f"{self.prog}: error: {message}\n")

    def _from_environment(self, action: argparse.Action) -> list[str]:
        """The words that the flag's variable stands for. An empty variable is unset."""
        flag = next((flag for flag in action.option_strings if flag.startswith("--")), action.option_strings[0])
        variable = "AQUASERVE_" + flag.lstrip("-").replace("-", "_").upper()
        if not os.environ.get(variable):
            variable = _SECOND_NAMES.get(variable, variable)
        value = os.environ.get(variable)
        if not value or (variable.endswith("_PORT") and _SERVICE_LINK.match(value)):
            return []
        self._variables["/".join(action.option_strings)] = variable
        if action.nargs == "+":
            return [f"{flag}={item}" for item in value.split() or [value]]
        if action.nargs != 0:
            return [f"{flag}={value}"]
        if (on := _SWITCH.get(value.strip().lower())) is None:
            self.error(f"{variable}: {value!r} is not one of {', '.join(_SWITCH)}")
        opposite = f"--no-{flag[2:]}"
        return [flag] if on else [opposite] if opposite in action.option_strings else []


def _dashed(word: str) -> str:
    return re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), word)
