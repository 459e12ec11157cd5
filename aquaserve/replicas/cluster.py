"""The Ray cluster: the operator's, or one of our own that stays on this machine.

Ray reads its settings as it is imported, so this module imports it only once they are made.
"""

import contextlib
import ipaddress
import logging
import os
import secrets
import signal
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aquaserve.system.errors import UserError
from aquaserve.system.machine import usable_cores

logger = logging.getLogger("aquaserve")

_ATTEMPTS = 3  # Ray's daemons have a fixed time in which to start, which a busy machine can miss
_LOCAL_SETTINGS = {
    # Despite its name: Ray then takes loopback as its address, and not the one that routes to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code as ours
    "RAY_worker_niceness": "0",  # at Ray's 15, which engines inherit, any other work on the machine starves them
    "RAY_worker_register_timeout_seconds": "300",  # likewise for a busy machine
    "RAY_enable_worker_prestart": "0",  # a Python for each core, which nothing would use
    "RAY_prestart_worker_first_driver": "0",
}


def import_ray(local: bool) -> None:
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # it would drop requests' lines, as too much alike
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")  # a line names its replica, and may be JSON
    if local:
        os.environ.update(_LOCAL_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        import ray.serve  # noqa: F401
    except ImportError:
        raise UserError('--replicas needs Ray Serve, which is an extra: pip install ".[ray]"') from None


@contextlib.contextmanager
def local_cluster() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="aquaserve-ray-") as home:
        # Even with no dashboard and no usage statistics, Ray asks three clouds' metadata services where it runs, unless
        # this file in its home describes the cluster. So its daemons get a home that has one. Workers keep the user's.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        try:
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    _start_local(home)
                    break
                except Exception as error:  # Ray raises nothing narrower
                    if not attempts_left:
                        raise UserError(f"Ray did not start: {_one_line(error)}") from None
                    logger.warning("Ray did not start. Trying again. %s", _one_line(error))
                    _end_local()
            yield
        finally:
            _end_local()


def _start_local(home: str) -> None:
    user = {"HOME": str(Path.home())}
    os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())
    try:
        _init(
            "local",
            num_cpus=usable_cores(),
            resources={"TPU": 0},  # finding one would ask Google's metadata service about it
            object_store_memory=512 << 20,  # only large bodies pass through it
            include_dashboard=False,
            runtime_env={"env_vars": user},
        )
    finally:
        os.environ.update(user)


def _end_local() -> None:
    """Ray alone would leave its workers and agents to notice in their own time. We have no other children."""
    import psutil  # type: ignore[import-untyped]
    import ray

    started = psutil.Process().children(recursive=True)
    ray.shutdown()
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, timeout=5)


@contextlib.contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    import ray

    if "://" in address:
        raise UserError("--ray-address takes HOST:PORT or auto, on one of the cluster's nodes. A URL won't do.")
    try:
        _init(address)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"Can't join the Ray cluster at {address}: {_one_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _init(address: str, **settings: Any) -> None:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING, **settings)
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray's would exit at once


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def keep_replica_on_loopback() -> None:
    """Once a replica has loaded, Serve opens a gRPC port for it on every interface, and has no setting for that."""
    import ray
    from ray.serve._private import replica

    with contextlib.suppress(ValueError):  # a node's address may be a name
        if (address := ipaddress.ip_address(ray.util.get_node_ip_address())).is_loopback:
            add_port, host = replica.add_port_to_grpc_server, f"[{address}]" if address.version == 6 else address
            replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")
