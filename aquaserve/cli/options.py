"""The flags that several commands share, and the kinds of value that flags take."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aquaserve.calibration.settings import METHODS, Settings
from aquaserve.engine.config import DTYPES, KERNELS, EngineConfig, ModelConfig
from aquaserve.system.cache_folder import cache_folder
from aquaserve.system.errors import UserError

NO_MODEL = "Name a model: one on the Hugging Face hub, or a folder."
_DTYPE_NAMES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


def number(kind: type, low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number from {low} to {high}")

    return parse


def size(text: str, least: int = 1) -> int:
    """As in vLLM, 1k is 1,000 and 1K is 1,024. 1KB and 1KiB mean what they say."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgtKMGT])(i?B)?|B)?", text)
    if found:
        letter, unit = found[2] or " ", found[3]
        base = 1024 if unit == "iB" or (not unit and letter.isupper()) else 1000
        if (value := int(float(found[1]) * base ** " kmgt".index(letter.lower()))) >= least:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 67108864, 64M or 1.5GiB")


def share(text: str) -> float:
    try:
        if 0 < (value := float(text[:-1]) / 100 if text.endswith("%") else float(text)) < 1:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a share between 0 and 1, such as 1% or 0.01")


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object, such as '{{"rope_theta": 1e6}}'""")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=argparse.SUPPRESS,  # or its absence would erase --model
        metavar="MODEL",
        help="a name on the Hugging Face hub, or a folder",
    )
    parser.add_argument("--model", help="the same, as a flag")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub (default: main)")
    parser.add_argument("--hf-overrides", type=json_object, metavar="JSON", help="fields to replace in config.json")
    parser.add_argument(
        "--dtype",
        type=lambda text: _DTYPE_NAMES.get(text, text),
        choices=("auto", *DTYPES),
        default="auto",
        help="of the weights and the exact cache (default: the checkpoint's)",
    )
    parser.add_argument("--kernels", choices=KERNELS, default="auto", help="(default: triton on a GPU, else cpu)")


def add_gpu_share(add: Callable[..., object], meaning: str) -> None:
    add(
        "--gpu-memory-utilization",
        type=number(float, 0.01, 1),
        default=EngineConfig.gpu_memory_utilization,
        metavar="SHARE",
        help=f"{meaning} (default: %(default)s)",
    )


def add_coding(parser: argparse.ArgumentParser, *, bundle: bool) -> None:
    parser.add_argument(
        "--kv-bits",
        type=number(float, 1, 8),
        metavar="BITS",
        help="fixes a record's bits a value, scales included (default: 2, or more if --kv-max-loss needs it)",
    )
    parser.add_argument(
        "--kv-method",
        choices=METHODS,
        help="fisher (the default) spends bits where the model notices; paper takes 2, 3 or 4 bits, plus scales",
    )
    parser.add_argument(
        "--kv-max-loss",
        type=share,
        metavar="LOSS",
        help="the rise in perplexity that calibration accepts, as 1%% or 0.01 (default: 1%%)",
    )
    if bundle:
        parser.add_argument(
            "--kv-bundle", type=Path, metavar="PATH", help="from `aquaserve calibrate` (default: made once, and cached)"
        )


def check_config(folder: Path, *, overridden: bool) -> None:
    """Refuses a model that we can't run, before anything slow."""
    from aquaserve.models.families.registry import read_spec

    try:
        read_spec(folder)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:  # transformers checks only some fields
        source = "--hf-overrides" if overridden else folder / "config.json"
        raise UserError(f"{source} has a value that can't be used: {error}") from None


def model_config(args: argparse.Namespace) -> ModelConfig:
    from aquaserve.models.loading.hub import locate
    from aquaserve.models.loading.overrides import with_overrides

    if not args.model:
        raise UserError(NO_MODEL)
    overrides = getattr(args, "hf_overrides", None)
    folder = locate(args.model, getattr(args, "revision", None), vet=not overrides)
    if overrides:
        folder = with_overrides(folder, overrides, cache_folder() / "models")
    check_config(folder, overridden=bool(overrides))
    return ModelConfig(folder, args.dtype, args.kernels)


def settings(args: argparse.Namespace, default_method: str = METHODS[0]) -> Settings:
    method, bits = args.kv_method or default_method, args.kv_bits
    if method == "paper" and bits:
        if not 2 <= bits < 4.5:
            raise UserError(f"--kv-method paper has grids for 2, 3 and 4 bits, not for {bits:g}.")
        bits = float(round(bits))
    return Settings(method, bits, args.kv_max_loss or Settings.max_loss)
