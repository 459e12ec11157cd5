"""Check this machine's kernels, and say how much of a model's cache would fit."""

import argparse
from dataclasses import replace

from aquaserve.calibration.guard import first_widths
from aquaserve.cli.parser import add_settings
from aquaserve.config.gpus import GPU_MEMORY, gpu_memory
from aquaserve.config.settings import CalibrationConfig, EngineConfig, ModelConfig, read_section
from aquaserve.config.values import size
from aquaserve.system.errors import UserError

DEFAULT_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, ModelConfig)
    add_settings(parser, EngineConfig, "kv_cache_memory_bytes", "gpu_memory_utilization", "max_model_len")
    add_settings(parser, EngineConfig, "kv_host_memory_bytes")
    add_settings(parser, CalibrationConfig, "kv_bits")
    parser.add_argument("--context", type=size, metavar="N", help=f"each user's tokens (default: {DEFAULT_CONTEXT})")
    known = ", ".join(GPU_MEMORY)
    parser.add_argument("--gpu", type=gpu_memory, metavar="CARD", help=f"size for this GPU: {known}, or its memory")


def run(args: argparse.Namespace) -> int:
    from aquaserve.cli import checkup, sizing
    from aquaserve.kernels.choose import choose_backend
    from aquaserve.models.loading.configs import read_config
    from aquaserve.models.loading.hub import locate_model
    from aquaserve.models.loading.model import model_spec
    from aquaserve.models.quantization.scheme import scheme_for
    from aquaserve.parallel.peers import Peers
    from aquaserve.parallel.share import Share

    if not args.model:
        checkup.print_machine()
        sound = checkup.print_checks(choose_backend(args.kernels), args.kernels, *checkup.usual_shapes(args.dtype))
        print("\nName a MODEL to see how much of its cache would fit.")
        return int(not sound)

    model = locate_model(read_section(ModelConfig, vars(args)), weights=False)
    spec, engine = model_spec(model, on_gpu=True if args.gpu else None), read_section(EngineConfig, vars(args))
    spec = replace(spec, quantization=scheme_for(spec.quantization, model.quantization))
    longest = spec.longest_sequence(engine.max_model_len)
    if args.context and args.context > longest:
        raise UserError(f"--context is {args.context:,}, but a sequence may have only {longest:,} tokens.")
    checkup.print_machine(model.tensor_parallel_size)
    ops = choose_backend(args.kernels)
    sound = checkup.print_checks(ops, args.kernels, spec.heads, spec.selector, spec.recurrence, bool(spec.quantization))
    print()
    ops.peers = Peers(Share(0, model.tensor_parallel_size))  # only to size its share, so none is started
    widths, context = first_widths("fisher", args.kv_bits), args.context or min(DEFAULT_CONTEXT, longest)
    sizing.print_sizes(ops, read_config(model.path), spec, engine, widths, context, args.gpu)
    return int(not sound)
