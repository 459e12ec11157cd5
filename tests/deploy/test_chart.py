import json
import subprocess

import pytest
import yaml

from aquaserve.cli.main import make_parser
from aquaserve.config.settings import Config
from tests.deploy import dockerfile

CHART = dockerfile.DOCKER / "helm"
EVERYTHING = {
    "model": 'a: "b" {c}',
    "revision": "1234567",
    "args": ["--max-model-len", 1000000, "--hf-overrides", {"rope_theta": 5}, "--chat-template", "{{ a }}\n# b"],
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "drainSeconds": 3600,
    "tensorParallelSize": 4,
    "maxUnavailable": "25%",
    "autoscaling": {"enabled": True},
    "diskCache": {"enabled": True, "size": 20000000000, "maxAge": "7d"},
    "storage": {"existingClaim": "mine"},
    "otlpTracesEndpoint": "http://collector:4317",
}


@pytest.fixture
def helm(tool, tmp_path):
    def helm(values, *words):
        (tmp_path / "values.json").write_text(json.dumps(values))
        return subprocess.check_output([tool("helm"), *words, CHART, "--values", tmp_path / "values.json"], text=True)

    return helm


@pytest.fixture
def render(helm, monkeypatch):
    """The chart's objects by kind, and the settings that its pods' server would have."""

    def render(values):
        objects = {one["kind"]: one for one in yaml.safe_load_all(helm(values, "template", "chat")) if one}
        (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
        own = {
            one["name"]: one["value"] if "value" in one else one["valueFrom"]["secretKeyRef"]["key"]
            for one in container["env"]
        }
        with monkeypatch.context() as patch:
            patch.setattr("os.environ", dockerfile.environment() | own)
            return objects, Config.from_settings(vars(make_parser().parse_args(container["args"])))

    return render


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_passes_lint_and_its_output_fits_the_schemas_of_kubernetes(helm, tool, tmp_path, values):
    assert "0 chart(s) failed" in helm(values, "lint", "--strict")
    (tmp_path / "all.yaml").write_text(helm(values, "template", "chat"))
    report = subprocess.run(
        [tool("kubernetes-validate"), "--strict", tmp_path / "all.yaml"], capture_output=True, text=True
    )
    assert report.stdout.count(" passed ") == 4, report  # a kind that it doesn't know is only a warning


def test_by_default_a_pod_has_a_key_a_long_drain_and_no_disk_cache(render):
    objects, config = render({})
    deployment = objects["Deployment"]["spec"]
    assert (config.server.api_key, config.server.drain_seconds, config.engine.kv_cache_dir) == (("api-key",), 600, None)
    assert deployment["replicas"] == 2 and "HorizontalPodAutoscaler" not in objects
    labels = deployment["template"]["metadata"]["labels"]
    assert (
        objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]
        == objects["Service"]["spec"]["selector"]
        == labels
    )
    claim = deployment["template"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]
    assert claim == objects["PersistentVolumeClaim"]["metadata"]["name"]


def test_every_value_reaches_the_server_as_it_was_written(render):
    objects, config = render(EVERYTHING)
    assert (config.model.model, config.model.revision, config.model.hf_overrides) == (
        EVERYTHING["model"],
        "1234567",
        {"rope_theta": 5},
    )
    assert (config.engine.max_model_len, config.chat.chat_template) == (10**6, "{{ a }}\n# b")
    assert (config.engine.kv_cache_dir_bytes, config.engine.kv_cache_dir_max_age) == (2 * 10**10, 7 * 86400)
    deployment, scaler = objects["Deployment"], objects["HorizontalPodAutoscaler"]["spec"]
    assert "replicas" not in deployment["spec"]  # or each upgrade would undo the autoscaler's work
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    pod = deployment["spec"]["template"]["spec"]
    assert config.model.tensor_parallel_size == pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 4
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + config.server.drain_seconds == 3610
