"""Serve a model over OpenAI's HTTP API."""

import argparse
from functools import partial
from pathlib import Path

from aquaserve.cli import bundles, options
from aquaserve.engine.config import CACHE_FORMS, PATHS, EngineConfig
from aquaserve.errors import UserError
from aquaserve.server.config import ServerConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = options.number(int, 1, 2**20)
    options.add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    parser.add_argument("--port", type=options.number(int, 0, 65535), default=8000, help="(default: %(default)s)")
    parser.add_argument(
        "--max-model-len",
        type=options.size,
        metavar="N",
        help="tokens in a prompt and its output (default: the model's)",
    )
    parser.add_argument(
        "--max-num-seqs", type=count, default=256, metavar="N", help="requests running at once (default: %(default)s)"
    )
    parser.add_argument(
        "--max-num-batched-tokens", type=count, metavar="N", help="tokens in a step (default: 512, or 8192 on a GPU)"
    )
    parser.add_argument("--kv-cache", choices=CACHE_FORMS, default=CACHE_FORMS[0], help="(default: %(default)s)")
    parser.add_argument(
        "--kv-cache-memory-bytes",
        type=options.size,
        metavar="SIZE",
        help="for the whole cache, scratch included (default: up to 4GiB, or most of a GPU's free memory)",
    )
    parser.add_argument(
        "--kv-host-memory-bytes",
        type=partial(options.size, least=0),
        metavar="SIZE",
        help="host memory for records (default: half of what is free on a GPU node, and 0 on a CPU)",
    )
    parser.add_argument("--kv-cache-dir", type=Path, metavar="DIR", help="also keep records on disk, across restarts")
    parser.add_argument("--kv-cache-dir-bytes", type=options.size, metavar="SIZE", help="their cap (default: 16GiB)")
    parser.add_argument(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="reuse the pages of prompts that begin alike (default: on)",
    )
    options.add_coding(parser, bundle=True)


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    """A flag that would do nothing is more likely a mistake than not."""
    tiers = ("kv_host_memory_bytes", "kv_cache_dir")
    for idle, flags, reason in (
        (args.kv_cache == "exact", ("kv_bits", "kv_method", "kv_max_loss", "kv_bundle"), "with --kv-cache exact"),
        ("record" not in PATHS[args.kv_cache], tiers, f"with --kv-cache {args.kv_cache}, which has no records"),
        (not args.enable_prefix_caching, tiers, "without prefix caching"),
        (not args.kv_cache_dir, ("kv_cache_dir_bytes",), "without --kv-cache-dir"),
    ):
        for flag in flags:
            if idle and getattr(args, flag):
                raise UserError(f"--{flag.replace('_', '-')} has no effect {reason}.")


def run(args: argparse.Namespace) -> int:
    from aquaserve.engine.startup import longest_sequence
    from aquaserve.models.families import read_spec
    from aquaserve.server.run import check_address, serve

    _refuse_idle_flags(args)
    server = ServerConfig(name=args.model, root=args.model, host=args.host, port=args.port)
    check_address(server)
    model = options.model_config(args)
    longest_sequence(read_spec(model.path), args.max_model_len)  # refuses before calibrating
    engine = EngineConfig(
        bundle=None if args.kv_cache == "exact" else bundles.find_bundle(args, model),
        form=args.kv_cache,
        host_bytes=args.kv_host_memory_bytes,
        prefix_caching=args.enable_prefix_caching,
        cache_dir=args.kv_cache_dir,
        cache_dir_bytes=args.kv_cache_dir_bytes or EngineConfig.cache_dir_bytes,
        cache_bytes=args.kv_cache_memory_bytes,
        max_model_len=args.max_model_len,
        max_num_batched_tokens=args.max_num_batched_tokens,
        max_num_seqs=args.max_num_seqs,
    )
    return serve(model, engine, server)
