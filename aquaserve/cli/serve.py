"""Serve a model over OpenAI's HTTP API."""

import argparse
import json
import logging
import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from aquaserve.calibration import bundles
from aquaserve.cli import options, vllm_flags
from aquaserve.engine.config import CACHE_FORMS, PATHS, EngineConfig, ModelConfig
from aquaserve.models.loading.memory import check_weights_fit
from aquaserve.server.config import REASONING_PARSERS, TOOL_PARSERS, ServerConfig
from aquaserve.system.errors import UserError
from aquaserve.system.user_files import read_chat_template

log = logging.getLogger("aquaserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    _add_server(parser.add_argument_group("the server"))
    _add_engine(parser.add_argument_group("the engine and its cache"))
    options.add_coding(parser, bundle=True)
    vllm_flags.add_arguments(parser)


def _key(text: str) -> str:
    key = text.strip()  # a secret that was made from a file ends with a newline
    if not re.fullmatch("[!-~]+", key):
        raise argparse.ArgumentTypeError("a key must be printable ASCII, with no spaces, and not empty")
    return key


def _strings(text: str) -> tuple[str, ...]:
    """A JSON list, as vLLM takes, or words with commas between them."""
    try:
        words = json.loads(text) if text.lstrip().startswith("[") else text.replace(",", " ").split()
        if all(isinstance(word, str) for word in words):
            return tuple(words)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"""{text!r} is not a list, such as '["a", "b"]' or a,b""")


def _length(text: str) -> int | None:
    return None if text in ("auto", "-1") else options.size(text)


def _add_server(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--host", default=ServerConfig.host, help="(default: %(default)s)")
    add("--port", type=options.number(int, 0, 65535), default=ServerConfig.port, help="(default: %(default)s)")
    several = partial(add, nargs="+", action="extend", default=[])
    several("--served-model-name", metavar="NAME", help="what clients call the model (default: MODEL)")
    several("--api-key", type=_key, metavar="KEY", help="clients must send one of these (default: none is needed)")
    strings = partial(add, type=_strings, metavar="LIST")
    strings("--allowed-origins", default=(), help="of web pages that may call the server, or * (default: none)")
    strings("--allowed-methods", default=ServerConfig.allowed_methods, help="that they may use (default: *)")
    strings("--allowed-headers", default=ServerConfig.allowed_headers, help="that they may send (default: *)")
    add("--allow-credentials", action=argparse.BooleanOptionalAction, default=False, help="let them send cookies")
    add("--chat-template", metavar="FILE", help="Jinja, or a file of it (default: the model's)")
    add("--tool-call-parser", choices=TOOL_PARSERS, help="(default: the one that the chat template suggests)")
    add("--reasoning-parser", choices=REASONING_PARSERS, help="puts <think> text in a field of its own")
    add(
        "--drain-seconds",
        type=options.number(float, 0, 86400),
        default=ServerConfig.drain_seconds,
        metavar="S",
        help="for running requests to finish after SIGTERM (default: %(default)s)",
    )
    add(
        "--stall-seconds",
        type=options.number(float, 1, 86400),
        default=ServerConfig.stall_seconds,
        metavar="S",
        help="a step that takes longer is a hang, and ends the server (default: %(default)s)",
    )
    add("--replicas", type=options.number(int, 1, 1024), metavar="N", help="run copies of the model on Ray Serve")
    add("--ray-address", metavar="ADDRESS", help="the cluster for --replicas (default: one on this machine)")


def _add_engine(parser: argparse._ArgumentGroup) -> None:
    count = options.number(int, 1, 2**20)
    parser.add_argument(
        "--max-model-len", type=_length, metavar="N", help="tokens in a prompt and its output (default: the model's)"
    )
    parser.add_argument(
        "--max-num-seqs", type=count, default=256, metavar="N", help="requests running at once (default: %(default)s)"
    )
    parser.add_argument(
        "--max-num-batched-tokens",
        type=lambda text: count(str(options.size(text))),
        metavar="N",
        help="tokens in a step (default: 512, or 8192 on a GPU)",
    )
    options.add_gpu_share(parser.add_argument, "of a GPU's memory to take, unless --kv-cache-memory-bytes is set")
    parser.add_argument(
        "--enforce-eager", action=argparse.BooleanOptionalAction, default=False, help="use no CUDA graphs"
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


def refuse_idle_flags(args: argparse.Namespace) -> None:
    """A flag that would do nothing is more likely a mistake than not."""
    tiers = ("kv_host_memory_bytes", "kv_cache_dir")
    for idle, flags, reason in (
        (args.kv_cache == "exact", ("kv_bits", "kv_method", "kv_max_loss", "kv_bundle"), "with --kv-cache exact"),
        ("record" not in PATHS[args.kv_cache], tiers, f"with --kv-cache {args.kv_cache}, which has no records"),
        (not args.enable_prefix_caching, tiers, "without prefix caching"),
        (not args.kv_cache_dir, ("kv_cache_dir_bytes",), "without --kv-cache-dir"),
        (not args.replicas, ("ray_address",), "without --replicas"),
    ):
        for flag in flags:
            if idle and getattr(args, flag):
                raise UserError(f"--{flag.replace('_', '-')} has no effect {reason}.")


def server_config(args: argparse.Namespace) -> ServerConfig:
    if not args.model:
        raise UserError(
            options.NO_MODEL + " Put it before --api-key and --served-model-name, which take several words."
        )
    name, *aliases = dict.fromkeys([name for name in args.served_model_name if name] or [args.model])
    return ServerConfig(
        name=name,
        root=args.model,
        host=args.host,
        port=args.port,
        drain_seconds=args.drain_seconds,
        stall_seconds=args.stall_seconds,
        chat_template=read_chat_template(args.chat_template) if args.chat_template else None,
        tool_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        aliases=tuple(aliases),
        api_keys=tuple(args.api_key),
        allowed_origins=tuple(origin.rstrip("/") for origin in args.allowed_origins),  # as browsers send them
        allowed_methods=tuple(method.upper() for method in args.allowed_methods),
        allowed_headers=args.allowed_headers,
        allow_credentials=args.allow_credentials,
    )


def engine_config(args: argparse.Namespace, model: ModelConfig, *, here: bool = True) -> EngineConfig:
    """Calibrates if need be, after any refusals. `here` if the engine will run on this machine."""
    from aquaserve.engine.startup import longest_sequence
    from aquaserve.models.families.registry import read_spec

    longest_sequence(read_spec(model.path), args.max_model_len)
    if here:
        check_weights_fit(model)
    return EngineConfig(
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
        gpu_memory_utilization=args.gpu_memory_utilization,
        enforce_eager=args.enforce_eager,
    )


def run(args: argparse.Namespace) -> int:
    from aquaserve.server.run import check_address, serve

    refuse_idle_flags(args)
    server = server_config(args)
    check_address(server)
    if args.replicas and not find_spec("ray"):  # says what to install, before calibrating
        from aquaserve.replicas.cluster import import_ray

        import_ray(local=not args.ray_address)
    if not server.api_keys and not re.fullmatch(r"localhost|::1|127(\.\d+){3}", server.host):
        log.warning("There is no --api-key, so anyone who can reach this machine can use the server.")

    model = options.model_config(args)  # takes seconds, so the quick refusals come first
    engine = engine_config(args, model, here=not args.ray_address)
    if args.replicas:
        from aquaserve.replicas.run import serve_replicas

        return serve_replicas(model, engine, server, args.replicas, args.ray_address)
    return serve(model, engine, server)
