"""The application builder for a RayService, or `serve run`. It takes the flags of `aquaserve serve`."""

import contextlib
import io
import shlex

from pydantic import BaseModel, PositiveFloat
from ray.serve import Application

from aquaserve.cli import bundles, options, serve
from aquaserve.cli.main import make_parser
from aquaserve.engine.config import EngineConfig
from aquaserve.errors import UserError
from aquaserve.replicas.application import bind_service


class Arguments(BaseModel, extra="forbid"):
    flags: str = ""
    cpus: PositiveFloat | None = None  # for each replica, which otherwise has a GPU


def build(arguments: Arguments) -> Application:
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            args = make_parser().parse_args(["serve", *shlex.split(arguments.flags)])
        except SystemExit:  # which Ray would report as a crash, with no cause
            raise UserError(complaint.getvalue().strip()) from None
    server, model = serve.server_config(args), options.model_config(args)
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
        gpu_memory_utilization=args.gpu_memory_utilization,
        enforce_eager=args.enforce_eager,
    )
    return bind_service(model, engine, server, args.replicas or 1, arguments.cpus)
