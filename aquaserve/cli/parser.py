"""Turns settings into flags. These take dashes or underscores, as vLLM's do, and each has an environment variable."""

import argparse
import difflib
import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from aquaserve.cli.config_file import join_dotted, read_config_file
from aquaserve.config import vllm_flags
from aquaserve.config.option import flag_of, options_of
from aquaserve.config.settings import ModelConfig
from aquaserve.system.errors import UserError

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
        option = options[name]
        names = flag_of(name), *option.other_names
        switch = isinstance(option.default, bool)
        default = ("on" if option.default else "off") if switch else option.unset or option.default or "none"
        text = f"{option.meaning} (default: {default})".replace("%", "%%")
        if switch:
            add(*names, action=argparse.BooleanOptionalAction, default=option.default, help=text)
        elif option.repeated:
            add(*names, type=option.parse, nargs="+", action="extend", default=[], help=text)
        else:
            add(*names, type=option.parse, choices=option.choices, default=option.default, help=text)


class _VllmSwitch(argparse.Action):
    """A switch of vLLM's that has no setting here. `const` is its flag."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        try:
            setattr(namespace, self.dest, vllm_flags.checked(self.const, not str(option_string).startswith("--no-")))
        except argparse.ArgumentTypeError as error:
            parser.complain(str(argparse.ArgumentError(self, str(error))))


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Adds --config, and the flags that have no setting."""
    parser.add_argument("--config", metavar="FILE", help="YAML with a flag's name and its value on each line")
    for flag in vllm_flags.FLAGS:
        names = flag, *vllm_flags.OTHER_NAMES.get(flag, ())
        add = partial(parser.add_argument, *names, help=argparse.SUPPRESS, default=argparse.SUPPRESS)
        if flag in (*vllm_flags.IGNORED_SWITCHES, *vllm_flags.REFUSED_SWITCHES):
            add(f"--no-{flag[2:]}", action=_VllmSwitch, nargs=0, const=flag)
        else:
            several = flag in (*vllm_flags.IGNORED_LISTS, "--lora-modules", "--logits-processors")
            add(type=partial(vllm_flags.checked, flag), nargs="+" if several else None)


class CommandParser(argparse.ArgumentParser):
    """One command's parser. A flag that is not given comes from --config, or else from its variable.

    It reports every bad flag at once, a line for each.
    """

    def __init__(self, **settings: Any) -> None:
        epilog = "Each flag has a variable, which the flag overrides: --kv-bits has AQUASERVE_KV_BITS."
        super().__init__(**settings, allow_abbrev=False, epilog=epilog)
        self._sources: dict[str, str] = {}  # of the flags that are not on the command line, by argparse's names
        self._complaints: list[str] = []

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        self._sources, self._complaints = {}, []
        end = args.index("--") if "--" in args else len(args)
        words = join_dotted([*map(_dashed, args[:end])])
        words = self._from_file(words) + words
        settled = self._settled(words)
        implied = [
            word
            for action in self._actions
            if action.option_strings and action.dest != "help" and action not in settled
            for word in self._from_environment(action)
        ]
        parsed, rest = super().parse_known_args([*implied, *words, *args[end:]], namespace)
        for flag in (word.partition("=")[0] for word in rest if re.match("--|-[a-zA-Z]", word)):  # a value may be a key
            near = difflib.get_close_matches(flag, self._option_string_actions, 1, cutoff=0.8)
            self.complain(f"{flag} is not a flag of this command." + (f" Did you mean {near[0]}?" if near else ""))
        self._report_complaints()
        return parsed, rest

    def _report_complaints(self) -> None:
        if self._complaints:
            self.error(self._complaints.pop())

    def print_help(self, file: Any = None) -> None:
        self._report_complaints()  # --help exits, and would hide those so far
        super().print_help(file)

    def complain(self, message: str) -> None:
        """Notes a fault, to be reported with the others."""
        self._complaints.append(message)

    def error(self, message: str) -> NoReturn:
        """Exits with the faults alone, since the usage would take dozens of lines."""
        lines = "".join(f"{self.prog}: error: {one}\n" for one in dict.fromkeys([*self._complaints, message]))
        for flag, source in self._sources.items():
            lines = lines.replace(f"argument {flag}:", f"{source}:")
        self.exit(2, lines)

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        try:
            return super()._get_values(action, arg_strings)
        except argparse.ArgumentError as error:
            self.complain(str(error))
            return argparse.SUPPRESS

    def _settled(self, words: list[str]) -> set[argparse.Action | None]:
        """The flags that these words give, and their rivals."""
        settled = {self._option_string_actions.get(word.partition("=")[0]) for word in words}
        for group in self._mutually_exclusive_groups:
            if not settled.isdisjoint(group._group_actions):
                settled.update(group._group_actions)
        return settled

    def _from_file(self, words: list[str]) -> list[str]:
        """The words that --config stands for, less those of the flags that the command line gives."""
        if "--config" not in self._option_string_actions:
            return []
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", nargs="?", default=os.environ.get("AQUASERVE_CONFIG"))
        if not (path := finder.parse_known_args(words)[0].config):
            return []
        try:
            fields = read_config_file(Path(path))
        except UserError as error:
            self.complain(f"--config: {error}")
            return []
        settled, found = self._settled(words), []
        for flag, value in fields.items():
            action = self._option_string_actions.get(flag)
            if action and (action in settled or action.dest in ("help", "config")):
                continue
            if action:
                self._sources["/".join(action.option_strings)] = f"{path}, {flag[2:]}"
            if action and action.nargs == 0:
                found += self._switch(action, flag, str(value), f"{path}, {flag[2:]}")
            else:
                items = value if action and action.nargs == "+" and isinstance(value, list) else [value]
                found += (
                    f"{flag}={json.dumps(one, default=str) if isinstance(one, dict | list) else one}" for one in items
                )
        return join_dotted(found)

    def _switch(self, action: argparse.Action, flag: str, value: str, source: str) -> list[str]:
        if (on := _SWITCH.get(value.strip().lower())) is None:
            self.complain(f"{source}: {value!r} is not one of {', '.join(_SWITCH)}")
            return []
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        return [flag] if on else [opposite] if opposite in action.option_strings else []

    def _from_environment(self, action: argparse.Action) -> list[str]:
        """The words that the flag's variable stands for. An empty variable is unset."""
        flag = next((flag for flag in action.option_strings if flag.startswith("--")), action.option_strings[0])
        variable = "AQUASERVE_" + flag.lstrip("-").replace("-", "_").upper()
        if not os.environ.get(variable):
            variable = _SECOND_NAMES.get(variable, variable)
        value = os.environ.get(variable)
        if not value or (variable.endswith("_PORT") and _SERVICE_LINK.match(value)):
            return []
        self._sources["/".join(action.option_strings)] = variable
        if action.nargs == "+":
            return [f"{flag}={item}" for item in value.split() or [value]]
        return self._switch(action, flag, value, variable) if action.nargs == 0 else [f"{flag}={value}"]


def _dashed(word: str) -> str:
    return re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), word)
