import pkgutil
import re
import subprocess
from pathlib import Path

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from aquaserve.cli.main import make_parser
from aquaserve.cli.ray_service import Arguments, build
from aquaserve.config.settings import ServerConfig
from tests.deploy import dockerfile

FILES = sorted((dockerfile.DOCKER / "kubernetes").glob("*.yaml"))
OBJECTS = {one["kind"]: one for file in FILES for one in yaml.safe_load_all(file.read_text())}
DEPLOYMENT = OBJECTS["Deployment"]["spec"]
JOB, SERVER = OBJECTS["Job"]["spec"]["template"]["spec"], DEPLOYMENT["template"]["spec"]
RAY = OBJECTS["RayService"]["spec"]
(WORKERS,) = RAY["rayClusterConfig"]["workerGroupSpecs"]
RAY_PODS = [RAY["rayClusterConfig"]["headGroupSpec"]["template"]["spec"], WORKERS["template"]["spec"]]


def variables(pod):
    """What its container is given. A value from the Secret stands as its key there."""
    (container,) = pod["containers"]
    assert container["envFrom"] == [{"configMapRef": {"name": OBJECTS["ConfigMap"]["metadata"]["name"]}}]
    own = {one["name"]: one.get("value") or one["valueFrom"]["secretKeyRef"]["key"] for one in container["env"]}
    return dockerfile.environment() | OBJECTS["ConfigMap"]["data"] | own


@pytest.fixture
def parse(monkeypatch):
    """The settings that aquaserve makes of a pod's arguments and variables."""

    def parse(pod, words=None):
        given = variables(pod)
        words = words or pod["containers"][0]["args"]
        with monkeypatch.context() as patch:
            patch.setattr("os.environ", given)
            return make_parser().parse_args([re.sub(r"\$\((\w+)\)", lambda name: given[name[1]], w) for w in words])

    return parse


def test_the_manifests_fit_the_schemas_of_kubernetes(tool, tmp_path):
    """KubeRay's own schema is not among them, so a RayService is checked as its pods."""
    objects = [one for kind, one in OBJECTS.items() if kind != "RayService"]
    objects += [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, "spec": pod} for pod in RAY_PODS]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(objects))
    command = [tool("kubernetes-validate"), "--strict", tmp_path / "all.yaml"]
    report = subprocess.run(command, capture_output=True, text=True)
    assert report.stdout.count(" passed ") == len(objects), report  # a kind that it doesn't know is only a warning


def test_the_servers_read_the_bundle_that_the_job_writes(parse):
    job, server = parse(JOB), parse(SERVER)
    assert (job.command, server.command) == ("calibrate", "serve")
    assert job.model and (job.model, job.out) == (server.model, server.kv_bundle)
    for path in (server.kv_bundle, server.kv_cache_dir):
        assert Path(path).is_relative_to(dockerfile.last_stage()["VOLUME"])


@pytest.mark.parametrize("pod", [JOB, SERVER, *RAY_PODS])
def test_a_pod_has_the_shared_volume_where_the_image_writes_and_as_its_user(pod):
    image = dockerfile.last_stage()
    mounts = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    (volume,) = (volume for volume in pod["volumes"] if volume["name"] == mounts[image["VOLUME"]])
    assert volume["persistentVolumeClaim"]["claimName"] == OBJECTS["PersistentVolumeClaim"]["metadata"]["name"]
    user, group = map(int, image["USER"].split(":"))  # runAsNonRoot refuses a name
    assert user and pod["securityContext"]["fsGroup"] == group


def test_each_pod_that_computes_has_a_gpu_for_each_worker_and_shared_memory_for_nccl(parse):
    for pod in (JOB, SERVER, RAY_PODS[1]):
        (container,) = pod["containers"]
        assert "AQUASERVE_TENSOR_PARALLEL_SIZE" in variables(pod)
        assert container["resources"]["limits"]["nvidia.com/gpu"] == parse(pod, ["serve"]).tensor_parallel_size
        assert pod in RAY_PODS or {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]


def test_the_service_and_the_probes_reach_a_server_that_has_the_secret_key(parse):
    server, service, (container,) = parse(SERVER), OBJECTS["Service"]["spec"], SERVER["containers"]
    assert (server.host, server.api_key) == ("0.0.0.0", ["api-key"])
    (port,) = (one["name"] for one in container["ports"] if one["containerPort"] == server.port)
    assert service["selector"] == DEPLOYMENT["template"]["metadata"]["labels"]
    assert service["ports"][0]["targetPort"] == port
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"] == {"path": "/health", "port": port}


def test_a_rollout_needs_no_spare_gpu_and_outwaits_a_drain_and_a_start():
    (container,) = SERVER["containers"]
    assert DEPLOYMENT["strategy"]["rollingUpdate"]["maxSurge"] == 0
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert SERVER["terminationGracePeriodSeconds"] > int(pause) + ServerConfig.drain_seconds
    start = container["startupProbe"]
    assert DEPLOYMENT["progressDeadlineSeconds"] > start["periodSeconds"] * start["failureThreshold"]


def test_the_ray_service_names_our_builder_and_has_a_worker_for_each_replica(parse):
    (application,) = ServeDeploySchema(**yaml.safe_load(RAY["serveConfigV2"])).applications
    assert pkgutil.resolve_name(application.import_path) is build
    assert RAY["rayClusterConfig"]["rayVersion"] == ray.__version__
    for pod in RAY_PODS:
        server = parse(pod, ["serve", *Arguments(**application.args).flags.split()])
        assert (server.replicas, server.kv_bundle, server.api_key) == (WORKERS["replicas"], parse(JOB).out, ["api-key"])
