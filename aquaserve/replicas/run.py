"""The entry point of `serve --replicas`. Ray is imported late: it may be absent, and its settings come first."""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

import uvloop

from aquaserve.calibration.background import Load
from aquaserve.config.settings import Config, ModelConfig
from aquaserve.engine.loop import load_engine
from aquaserve.replicas.cluster import import_ray, joined_cluster, local_cluster
from aquaserve.replicas.shares import cores_each
from aquaserve.system.errors import UserError

if TYPE_CHECKING:
    from ray.serve import Application
    from ray.serve.handle import DeploymentHandle

logger = logging.getLogger("aquaserve")


def serve_replicas(config: Config, load: Load = load_engine) -> int:
    """Serves until a signal. A fault at start-up raises UserError."""
    server, ray_address = config.server, config.server.ray_address
    import_ray(local=not ray_address)
    from ray import serve

    from aquaserve.replicas.application import bind_replicas
    from aquaserve.replicas.front import serve_until_signal

    with (
        contextlib.suppress(KeyboardInterrupt),  # during start-up
        joined_cluster(ray_address) if ray_address else local_cluster(),
    ):
        name = f"aquaserve-{socket.gethostname()}-{server.port or os.getpid()}"
        if name in serve.status().applications:  # the replicas of a server at this address that was killed
            serve.delete(name)
        cores = _cores_each(config.model, server.replicas or 1, shared=bool(ray_address))
        with _deployed(bind_replicas(config, cores, load), name) as handle:
            uvloop.run(serve_until_signal(handle, config))
    return 0


def _cores_each(model: ModelConfig, replicas: int, shared: bool) -> float | None:
    """The cores that each replica gets, or None if each of its workers gets a GPU."""
    import ray
    from ray._private.state import available_resources_per_node, total_resources_per_node

    gpus = 0 if model.kernels == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    workers = model.tensor_parallel_size
    each = f"{workers} GPUs of one node" if workers > 1 else "a GPU"
    room = sum(int(resources.get("GPU", 0)) // workers for resources in total_resources_per_node().values())
    if gpus and room < replicas:
        shortage = f"--replicas is {replicas}, and each needs {each}, but there is room for only {room}."
        if not shared:
            raise UserError(shortage)
        logger.warning("%s Waiting for the cluster to grow.", shortage)
    free = available_resources_per_node() if shared else total_resources_per_node()
    nodes = [int(resources.get("CPU", 0)) for resources in free.values()]
    cores = None if gpus else cores_each(nodes, replicas)
    logger.info("Starting replicas: %d, with %s each.", replicas, f"{cores:g} of the cores" if cores else each)
    return cores


@contextlib.contextmanager
def _deployed(application: "Application", name: str) -> Iterator["DeploymentHandle"]:
    """Waits for every replica to load. In the end it leaves the cluster as it found it."""
    from ray import serve

    from aquaserve.replicas.application import QUIET

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve_was_running = bool(serve.status().proxies)
    serve.start(proxy_location="Disabled", logging_config=QUIET)  # we are the proxy, which spares a hop
    try:
        try:
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError:
            (status,) = serve.status().applications[name].deployments.values()
            cause = re.search(r"UserError: (.*)", status.message)  # in a replica's traceback
            raise UserError(cause[1] if cause else "The replicas failed to start. The log has the cause.") from None
        yield handle
    finally:
        if serve_was_running or serve.status().applications.keys() - {name}:
            serve.delete(name)
        else:
            serve.shutdown()
