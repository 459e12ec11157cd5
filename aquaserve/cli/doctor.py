"""Check this machine's kernels, and say how much of a model's cache would fit."""

import argparse
from typing import TYPE_CHECKING

from aquaserve.calibration.guard import RECORD_BITS
from aquaserve.cli import options
from aquaserve.engine.config import DTYPES, KERNELS
from aquaserve.errors import UserError

if TYPE_CHECKING:
    from aquaserve.models.spec import Spec

DEFAULT_CONTEXT = 4096
_SIZING_FLAGS = ("kv_cache_memory_bytes", "context", "max_model_len", "kv_bits")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a name on the hub, or a folder; only its config.json is read")
    add("--dtype", choices=("auto", *DTYPES), default="auto", help="(default: the checkpoint's)")
    add("--kernels", choices=KERNELS, default="auto", help="(default: triton on a GPU, else cpu)")
    add(
        "--kv-cache-memory-bytes",
        type=options.size,
        metavar="SIZE",
        help="may be more than this machine has (default: what `serve` would take here)",
    )
    add("--context", type=options.size, metavar="N", help=f"each user's tokens (default: {DEFAULT_CONTEXT})")
    add("--max-model-len", type=options.size, metavar="N", help="as for `serve` (default: the model's)")
    add("--kv-bits", type=options.number(float, 1, 8), metavar="BITS", help="a record's bits a value (default: 2)")


def _context(args: argparse.Namespace, spec: "Spec") -> int:
    from aquaserve.engine.startup import longest_sequence

    longest = longest_sequence(spec, args.max_model_len)
    if args.context and args.context > longest:
        raise UserError(f"--context is {args.context:,}, but a sequence may have only {longest:,} tokens.")
    return args.context or min(DEFAULT_CONTEXT, longest)


def run(args: argparse.Namespace) -> int:
    import torch

    from aquaserve.cli import checkup, sizing
    from aquaserve.engine.config import EngineConfig
    from aquaserve.kernels.choose import choose_backend
    from aquaserve.models.families import make_spec, read_config

    dtype = None if args.dtype == "auto" else getattr(torch, args.dtype)
    if not args.model:
        if given := [flag for flag in _SIZING_FLAGS if getattr(args, flag)]:
            raise UserError(f"--{given[0].replace('_', '-')} has no effect without a MODEL.")
        checkup.print_machine()
        return int(not checkup.print_checks(choose_backend(args.kernels), args.kernels, *checkup.usual_shapes(dtype)))

    model = read_config(sizing.locate_config(args.model))
    spec = make_spec(model, dtype)
    context = _context(args, spec)
    checkup.print_machine()
    ops = choose_backend(args.kernels)
    sound = checkup.print_checks(ops, args.kernels, spec.heads, spec.selector)
    engine = EngineConfig(cache_bytes=args.kv_cache_memory_bytes, max_model_len=args.max_model_len)
    print()
    sizing.print_sizes(ops, model, spec, engine, args.kv_bits or RECORD_BITS["fisher"][0], context)
    return int(not sound)
