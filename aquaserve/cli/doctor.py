"""Check this machine's kernels, and say how much of a model's cache would fit."""

import argparse
from typing import TYPE_CHECKING

from aquaserve.calibration.guard import RECORD_BITS
from aquaserve.cli import options
from aquaserve.engine.config import EngineConfig
from aquaserve.system.cache_folder import cache_folder
from aquaserve.system.errors import UserError

if TYPE_CHECKING:
    from aquaserve.models.spec import ModelSpec

DEFAULT_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add(
        "--kv-cache-memory-bytes",
        type=options.size,
        metavar="SIZE",
        help="may be more than this machine has (default: what `serve` would take here)",
    )
    options.add_gpu_share(add, "as for `serve`")
    add("--context", type=options.size, metavar="N", help=f"each user's tokens (default: {DEFAULT_CONTEXT})")
    add("--max-model-len", type=options.size, metavar="N", help="as for `serve` (default: the model's)")
    add("--kv-bits", type=options.number(float, 1, 8), metavar="BITS", help="a record's bits a value (default: 2)")


def _context(args: argparse.Namespace, spec: "ModelSpec") -> int:
    from aquaserve.engine.startup import longest_sequence

    longest = longest_sequence(spec, args.max_model_len)
    if args.context and args.context > longest:
        raise UserError(f"--context is {args.context:,}, but a sequence may have only {longest:,} tokens.")
    return args.context or min(DEFAULT_CONTEXT, longest)


def run(args: argparse.Namespace) -> int:
    import torch

    from aquaserve.cli import checkup, sizing
    from aquaserve.kernels.choose import choose_backend
    from aquaserve.models.families.registry import make_spec, read_config
    from aquaserve.models.loading.hub import locate_config
    from aquaserve.models.loading.overrides import with_overrides

    dtype = None if args.dtype == "auto" else getattr(torch, args.dtype)
    if not args.model:
        checkup.print_machine()
        sound = checkup.print_checks(choose_backend(args.kernels), args.kernels, *checkup.usual_shapes(dtype))
        print("\nName a MODEL to see how much of its cache would fit.")
        return int(not sound)

    folder = locate_config(args.model, args.revision)
    if args.hf_overrides:
        folder = with_overrides(folder, args.hf_overrides, cache_folder() / "models")
    options.check_config(folder, overridden=bool(args.hf_overrides))
    model = read_config(folder)
    spec = make_spec(model, dtype)
    context = _context(args, spec)
    checkup.print_machine()
    ops = choose_backend(args.kernels)
    sound = checkup.print_checks(ops, args.kernels, spec.heads, spec.selector)
    engine = EngineConfig(
        cache_bytes=args.kv_cache_memory_bytes,
        max_model_len=args.max_model_len,
        gpu_memory_utilization=args.gpu_memory_utilization,
    )
    print()
    sizing.print_sizes(ops, model, spec, engine, args.kv_bits or RECORD_BITS["fisher"][0], context)
    return int(not sound)
