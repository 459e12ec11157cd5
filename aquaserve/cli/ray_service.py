"""The application builder for a RayService, or `serve run`. It takes the flags of `aquaserve serve`."""

import contextlib
import io
import shlex

from pydantic import BaseModel, PositiveFloat
from ray.serve import Application

from aquaserve.cli import options, serve
from aquaserve.cli.main import make_parser
from aquaserve.replicas.application import bind_service
from aquaserve.system.errors import UserError


class Arguments(BaseModel, extra="forbid"):
    flags: str = ""
    cpus: PositiveFloat | None = None  # for each replica, which otherwise has a GPU


def build(arguments: Arguments) -> Application:
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            args = make_parser().parse_args(["serve", *shlex.split(arguments.flags)])
        except SystemExit:  # which Ray would report as a crash, with no cause
            raise UserError(complaint.getvalue().strip()) from None
    serve.refuse_idle_flags(args)
    server, model = serve.server_config(args), options.model_config(args)
    engine = serve.engine_config(args, model, here=False)
    return bind_service(model, engine, server, args.replicas or 1, arguments.cpus)
