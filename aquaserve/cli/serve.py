"""Serve a model over OpenAI's HTTP API."""

import argparse

from aquaserve.cli import bundles, options
from aquaserve.engine.config import CACHE_FORMS, EngineConfig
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
    parser.add_argument("--kv-cache", choices=CACHE_FORMS, default="aqua", help="(default: %(default)s)")
    parser.add_argument(
        "--kv-cache-memory-bytes",
        type=options.size,
        metavar="SIZE",
        help="for the whole cache, scratch included (default: up to 4GiB, or most of a GPU's free memory)",
    )
    options.add_coding(parser, bundle=True)


def run(args: argparse.Namespace) -> int:
    from aquaserve.engine.startup import longest_sequence
    from aquaserve.models.families import read_spec
    from aquaserve.server.run import check_address, serve

    exact = args.kv_cache == "exact"
    if exact and (args.kv_bits or args.kv_method or args.kv_bundle):
        raise UserError("--kv-bits, --kv-method and --kv-bundle have no meaning with --kv-cache exact.")
    server = ServerConfig(name=args.model, root=args.model, host=args.host, port=args.port)
    check_address(server)
    model = options.model_config(args)
    longest_sequence(read_spec(model.path), args.max_model_len)  # refuses before calibrating
    engine = EngineConfig(
        bundle=None if exact else bundles.find_bundle(args, model),
        cache_bytes=args.kv_cache_memory_bytes,
        max_model_len=args.max_model_len,
        max_num_batched_tokens=args.max_num_batched_tokens,
        max_num_seqs=args.max_num_seqs,
    )
    return serve(model, engine, server)
