"""Parsers for the kinds of value that settings take. Each reads text, and names what is wrong with it."""

import json
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_DTYPE_NAMES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


def number(kind: type, low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= (value := kind(text)) <= high:
                return value
        raise ArgumentTypeError(f"{text!r} is not a {'whole ' if kind is int else ''}number from {low} to {high}")

    return parse


def size(text: str, least: int = 1) -> int:
    """A count with an optional unit. As in vLLM, 1k is 1,000 and 1K is 1,024. 1KB and 1KiB mean what they say."""
    if found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgtKMGT])(i?B)?|B)?", text):
        letter, unit = found[2] or " ", found[3]
        base = 1024 if unit == "iB" or (not unit and letter.isupper()) else 1000
        if (value := int(float(found[1]) * base ** " kmgt".index(letter.lower()))) >= least:
            return value
    raise ArgumentTypeError(f"{text!r} is not a size, such as 67108864, 64M or 1.5GiB")


def size_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else size(text)


def share(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text[:-1]) / 100 if text.endswith("%") else float(text)) < 1:
            return value
    raise ArgumentTypeError(f"{text!r} is not a share between 0 and 1, such as 1% or 0.01")


def dtype_name(text: str) -> str:
    return _DTYPE_NAMES.get(text, text)


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError(f"""{text!r} is not a JSON object, such as '{{"rope_theta": 1e6}}'""")


def string_list(text: str) -> tuple[str, ...]:
    """A JSON list, as vLLM takes, or words with commas between them."""
    with suppress(ValueError):
        words = json.loads(text) if text.lstrip().startswith("[") else text.replace(",", " ").split()
        if all(isinstance(word, str) for word in words):
            return tuple(words)
    raise ArgumentTypeError(f"""{text!r} is not a list, such as '["a", "b"]' or a,b""")


def api_key(text: str) -> str:
    key = text.strip()  # a secret that was made from a file ends with a newline
    if not re.fullmatch("[!-~]+", key):
        raise ArgumentTypeError("a key must be printable ASCII, with no spaces, and not empty")
    return key


QUANTIZE_AT_LOAD = ("fp8", "int8", "int4")
_CHECKPOINT_FORMATS = ("awq", "gptq", "compressed-tensors", "fbgemm_fp8", "mxfp4", "moe_wna16")


def quantization_name(text: str) -> str | None:
    """One of ours, or vLLM's name for the format of a quantized checkpoint, less the kernel that it names."""
    name = text.lower().removesuffix("_marlin")
    if name not in ("none", *QUANTIZE_AT_LOAD, *_CHECKPOINT_FORMATS):
        raise ArgumentTypeError(
            f"{text!r} is not supported. Choose from {', '.join(QUANTIZE_AT_LOAD)}, "
            f"or for a checkpoint that is quantized already {', '.join(_CHECKPOINT_FORMATS)}"
        )
    return None if name == "none" else name
