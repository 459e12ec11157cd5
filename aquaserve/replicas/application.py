"""The replicas as a Ray Serve application."""

from dataclasses import replace

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from aquaserve.calibration.background import Load, calibrates_beside
from aquaserve.config.settings import Config, ServerConfig
from aquaserve.engine.loop import load_engine
from aquaserve.replicas.files import Files
from aquaserve.replicas.gateway import Gateway
from aquaserve.replicas.replica import Blueprint, Replica
from aquaserve.replicas.router import ConversationRouter
from aquaserve.system import logs

QUIET = {"log_level": "WARNING", "enable_access_log": False}  # a request has its one line already


def bind_replicas(config: Config, cores: float | None, load: Load = load_engine) -> serve.Application:
    """The replicas, each with so many cores, or with None a GPU for each worker, all on one node.

    The model and the bundle are files of this node.
    """
    engine, server, replicas = config.engine, config.server, config.server.replicas or 1
    bundle, pages = engine.kv_bundle, engine.kv_cache_dir
    engine = replace(engine, kv_cache_dir=pages and pages.expanduser().absolute())  # they work in another directory
    blueprint = Blueprint(
        load=load,
        config=replace(config, engine=engine, server=replace(server, behind_gateway=True)),
        model_files=Files.of_model(config.model.path),
        bundle_file=Files.of(bundle.parent, [bundle.name]) if bundle and not calibrates_beside(config) else None,
        origin=ray.get_runtime_context().get_node_id(),
        draft_files=Files.of_model(draft)
        if (draft := engine.speculative_config and engine.speculative_config.folder)
        else None,
    )
    return serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cores}
        if cores
        else {"num_cpus": 0, "num_gpus": config.model.tensor_parallel_size},
        request_router_config=RequestRouterConfig(request_router_class=ConversationRouter),  # type: ignore[arg-type]
        max_ongoing_requests=2 * server.max_unfinished,  # so the app's 429 comes first, and Ray queues nothing
        max_constructor_retry_count=replicas,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=server.drain_seconds,
        logging_config=QUIET,
    ).bind(blueprint)


class Ingress:
    """The gateway, behind Ray's own proxy."""

    def __init__(self, replicas: DeploymentHandle, config: ServerConfig, model_name: str) -> None:
        logs.configure(config.log_format, config.log_level, force=True)
        self._gateway = Gateway(replicas, config, model_name)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._gateway.app


def bind_service(config: Config, cores: float | None) -> serve.Application:
    """The whole service, for a cluster that runs it with no command of ours."""
    return serve.deployment(
        serve.ingress()(Ingress),
        num_replicas=1,  # it remembers the conversations
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * config.server.max_unfinished * (config.server.replicas or 1),
        graceful_shutdown_timeout_s=config.server.drain_seconds,
        logging_config=QUIET,
    ).bind(bind_replicas(config, cores), config.server, config.model_names[0])
