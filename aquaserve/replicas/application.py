"""The replicas as a Ray Serve application."""

from dataclasses import replace

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.loop import load_engine
from aquaserve.replicas.files import Files
from aquaserve.replicas.gateway import Gateway
from aquaserve.replicas.replica import Blueprint, Load, Replica
from aquaserve.replicas.router import ConversationRouter
from aquaserve.server.config import ServerConfig

QUIET = {"log_level": "WARNING", "enable_access_log": False}  # a request has its one line already


def bind_replicas(
    model: ModelConfig,
    engine: EngineConfig,
    server: ServerConfig,
    replicas: int,
    cores: float | None,
    load: Load = load_engine,
) -> serve.Application:
    """Each replica has so many cores, or with None a GPU. The model and the bundle are files of this node."""
    engine = replace(
        engine,  # a replica has another working directory
        bundle=engine.bundle and engine.bundle.absolute(),
        cache_dir=engine.cache_dir and engine.cache_dir.expanduser().absolute(),
    )
    blueprint = Blueprint(
        load=load,
        model=model,
        engine=engine,
        server=replace(server, allowed_origins=()),  # CORS is the gateway's
        model_files=Files.of_model(model.path),
        bundle_file=Files.of(engine.bundle.parent, [engine.bundle.name]) if engine.bundle else None,
        origin=ray.get_runtime_context().get_node_id(),
    )
    return serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cores} if cores else {"num_cpus": 0, "num_gpus": 1},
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

    def __init__(self, replicas: DeploymentHandle, config: ServerConfig) -> None:
        self._gateway = Gateway(replicas, config)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._gateway.app


def bind_service(
    model: ModelConfig, engine: EngineConfig, server: ServerConfig, replicas: int, cores: float | None
) -> serve.Application:
    """The whole service, for a cluster that runs it with no command of ours."""
    return serve.deployment(
        serve.ingress()(Ingress),
        num_replicas=1,  # it remembers the conversations
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * server.max_unfinished * replicas,
        graceful_shutdown_timeout_s=server.drain_seconds,
        logging_config=QUIET,
    ).bind(bind_replicas(model, engine, server, replicas, cores), server)
