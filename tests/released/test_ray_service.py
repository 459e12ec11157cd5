"""The builder that a RayService names takes the release's arguments."""

import pkgutil
from types import SimpleNamespace

import pytest
import ray
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve._private.build_app import build_app


@pytest.fixture
def build(monkeypatch):
    """Calls the builder as Ray does for a RayService, but with no cluster. Returns the deployments."""
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "node"))
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("The builder started Ray."))

    def build(**arguments):
        builder = pkgutil.resolve_name("aquaserve.cli.ray_service:build")
        application = call_user_app_builder_with_args_if_necessary(builder, arguments)
        return build_app(application, name="aquaserve", make_deployment_handle=lambda *_: None).deployments

    return build


def resources(deployments, replicas):
    (options,) = (one.ray_actor_options for one in deployments if one.num_replicas == replicas)
    return options.get("num_cpus", 0), options.get("num_gpus", 0)


def test_the_builder_takes_the_flags_of_serve_and_gives_each_replica_a_gpu(build, model):
    flags = f"'{model}' --kv-cache exact --replicas 3 --chat-template '{{{{ messages }}}}' --max_model_len 1k"
    assert resources(build(flags=flags), 3) == (0, 1)


@pytest.mark.parametrize("cpus", [2, 0.5])
def test_the_builder_gives_each_replica_the_cores_that_are_asked_for(build, model, bundle, cpus):
    assert resources(build(flags=f"{model} --kv-bundle {bundle} --replicas 2", cpus=cpus), 2) == (cpus, 0)


def test_the_builder_needs_no_flags_if_variables_are_set(build, model, monkeypatch):
    for name, value in {"MODEL": model, "KV_CACHE": "exact", "REPLICAS": 4}.items():
        monkeypatch.setenv(f"AQUASERVE_{name}", str(value))
    assert resources(build(), 4) == (0, 1)
