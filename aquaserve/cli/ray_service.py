"""The application builder for a RayService, or `serve run`. It takes the flags of `aquaserve serve`."""

import contextlib
import io
import logging
import shlex

from pydantic import BaseModel, PositiveFloat
from ray.serve import Application

from aquaserve.calibration.bundles import locate_files, with_bundle
from aquaserve.cli.main import make_parser
from aquaserve.config import vllm_flags
from aquaserve.config.settings import Config
from aquaserve.replicas.application import bind_service
from aquaserve.system.errors import UserError


class Arguments(BaseModel, extra="forbid"):
    """The `args` of the application in Ray Serve's config."""

    flags: str = ""
    cpus: PositiveFloat | None = None  # for each replica, which otherwise has a GPU for each worker


def build(arguments: Arguments) -> Application:
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            args = make_parser().parse_args(["serve", *shlex.split(arguments.flags)])
        except SystemExit:  # which Ray would report as a crash, with no cause
            raise UserError(complaint.getvalue().strip()) from None
    if args.uds or args.ssl_certfile:
        raise UserError(
            "Here Ray's proxy has the socket, so --uds and the TLS flags can't be used. Set its own options."
        )
    for notice in vllm_flags.notices(vars(args)):
        logging.getLogger("aquaserve").warning("%s", notice)
    config = locate_files(Config.from_settings(vars(args)), runs_here=False)
    return bind_service(with_bundle(config), arguments.cpus)
