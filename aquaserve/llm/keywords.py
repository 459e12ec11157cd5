"""Reads `LLM`'s keywords: the settings of `serve`, and those of vLLM's that it accepts too."""

import difflib
import logging
from argparse import ArgumentTypeError
from collections.abc import Collection, Mapping
from typing import Any

from aquaserve.config import vllm_flags
from aquaserve.config.option import flag_of, options_of
from aquaserve.config.settings import SECTIONS, ServerConfig

log = logging.getLogger("aquaserve")

KEYWORDS = {name: one for part in SECTIONS if part is not ServerConfig for name, one in options_of(part).items()}
_VLLMS = {flag[2:].replace("-", "_") for flag in vllm_flags.FLAGS}


def check_names(given: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuses an unknown keyword. The server would ignore such a field, but here it would be a typing mistake."""
    if unknown := sorted(given.keys() - known):
        near = difflib.get_close_matches(unknown[0], known, 1, cutoff=0.75)
        raise TypeError(f"{unknown[0]} is not an option." + (f" Did you mean {near[0]}?" if near else ""))


def parse_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, by name. Raises TypeError, or a ValueError that names every bad value."""
    check_names(keywords, KEYWORDS.keys() | _VLLMS)
    parsed, faults = {}, []
    for name, value in keywords.items():
        try:
            if value is not None:
                ours = KEYWORDS.get(name)
                parsed[name] = ours.convert(value) if ours else vllm_flags.checked(flag_of(name), value)
        except ArgumentTypeError as error:
            faults.append(f"{name}: {error}")
    if faults:
        raise ValueError("\n".join(faults))
    for notice in vllm_flags.notices(parsed):
        log.warning("%s", notice)
    return parsed
