"""Parsers for the kinds of value that settings take. Each reads text, and names what is wrong with it."""

import json
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from aquaserve.system.errors import UserError
from aquaserve.system.user_files import read_text

MAX_LOGPROBS = 1024  # alternatives, whatever --max-logprobs says
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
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


def duration(text: str) -> float:
    """Seconds, from a number with an optional unit."""
    if (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd]?)", text)) and float(found[1]) * _SECONDS[found[2]] >= 1:
        return float(found[1]) * _SECONDS[found[2]]
    raise ArgumentTypeError(f"{text!r} is not a time of a second or more, such as 3600, 90m, 24h or 7d")


def logprob_count(text: str) -> int:
    """As in vLLM, −1 is as many as can be had."""
    count = int(number(int, -1, 2**63)(text))
    return MAX_LOGPROBS if count < 0 else min(count, MAX_LOGPROBS)


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def url_prefix(text: str) -> str:
    if not re.fullmatch(r"[\w.~/-]*", text):
        raise ArgumentTypeError(f"{text!r} is not the start of a path, such as /llm")
    return "".join(f"/{part}" for part in text.split("/") if part)


def generation_defaults(text: str) -> dict[str, Any] | None:
    """The fields that replace the model's generation_config.json: None for `auto`, none for `vllm`, or a folder's."""
    if text in ("auto", "vllm"):
        return None if text == "auto" else {}
    path = user_path(text)
    try:
        return json_object(read_text(path := path / "generation_config.json" if path.is_dir() else path))
    except UserError as error:
        raise ArgumentTypeError(f"{error} Give auto, vllm or a folder") from None
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{path} does not hold a JSON object") from None


def hub_token(text: str) -> str | None:
    """vLLM takes `true` for the token that `hf auth login` stored, which is the default."""
    return None if text.lower() == "true" or not text.strip() else api_key(text)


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
