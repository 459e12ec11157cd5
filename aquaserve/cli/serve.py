"""Serve a model over OpenAI's HTTP API."""

import argparse
import logging
import re
from functools import partial
from importlib.util import find_spec

from aquaserve.cli.parser import add_settings, add_vllm_flags
from aquaserve.config import vllm_flags
from aquaserve.config.settings import NO_MODEL, SECTIONS, Config
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for section in SECTIONS:
        add_settings(parser, section)
    add_vllm_flags(parser)


def run(args: argparse.Namespace) -> int:
    from aquaserve.calibration.background import loader
    from aquaserve.engine.process import EngineProcess
    from aquaserve.server.http.listener import listen
    from aquaserve.server.http.tls import Certificates
    from aquaserve.server.run import serve

    config = Config.from_settings(vars(args))
    server = config.server
    if not config.model.model:
        raise UserError(f"{NO_MODEL} Put it before --api-key and --served-model-name, which take several words.")
    for notice in vllm_flags.notices(vars(args)):
        log.warning("%s", notice)
    listen(server).close()
    if server.ssl_certfile:
        Certificates(server)
    if server.otlp_traces_endpoint:
        from aquaserve.server.http.exporter import exporter_class

        exporter_class()
    if server.replicas and not find_spec("ray"):  # says what to install, before calibrating
        from aquaserve.replicas.cluster import import_ray

        import_ray(local=not server.ray_address)
    if not (server.api_key or server.uds or server.ssl_cert_reqs == 2) and not re.fullmatch(
        r"localhost|::1|127(\.\d+){3}", server.host
    ):
        log.warning("There is no --api-key, so anyone who can reach this machine can use the server.")

    if server.replicas:
        from aquaserve.replicas.run import serve_replicas

        config = _prepare(config)
        return serve_replicas(config, loader(config))
    with EngineProcess(preload=True) as process:  # its imports take as long as ours, so they run side by side
        config = _prepare(config)
        return serve(partial(loader(config), config.model, config.engine), config, process)


def _prepare(config: Config) -> Config:
    """Finds the model's files and its bundle. The imports take seconds, so quick refusals come first."""
    from aquaserve.calibration.bundles import locate_files
    from aquaserve.calibration.first_start import plan_start

    return plan_start(locate_files(config, runs_here=not config.server.ray_address))
