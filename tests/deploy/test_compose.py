import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from aquaserve.config.settings import ServerConfig
from tests.deploy import dockerfile


@pytest.fixture
def config(tool, tmp_path):
    """Runs `docker compose config` on a copy of docker/, with this text as its .env."""
    folder = shutil.copytree(dockerfile.DOCKER, tmp_path / "docker")

    def run(settings, *flags):
        (folder / ".env").write_text(settings)
        command = [tool("docker-compose"), "-f", "docker/compose.yaml", *flags, "config", "--format", "json"]
        done = subprocess.run(command, cwd=tmp_path, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
        if done.returncode or done.stderr:
            raise ValueError(done.stderr)
        return json.loads(done.stdout)["services"]

    return run


def test_the_server_gets_a_gpu_its_settings_the_volume_and_time_to_drain(config):
    (server,) = config("AQUASERVE_API_KEY=secret\nAQUASERVE_MODEL=acme/tiny\nAQUASERVE_KV_BITS=3").values()
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert sorted(server["environment"].values()) == ["3", "acme/tiny", "secret"]
    assert Path(server["build"]["context"], server["build"]["dockerfile"]).is_file()
    assert [volume["target"] for volume in server["volumes"]] == [dockerfile.last_stage()["VOLUME"]]
    assert int(server["stop_grace_period"].removesuffix("s")) > ServerConfig.drain_seconds


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [("", 1), ("AQUASERVE_TENSOR_PARALLEL_SIZE=4", 4), ("AQUASERVE_TENSOR_PARALLEL_SIZE=2\nGPUS=6", 6)],
)
def test_each_worker_gets_a_gpu(config, settings, gpus):
    (server,) = config(f"AQUASERVE_API_KEY=secret\n{settings}").values()
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["count"] == gpus


def test_the_port_is_not_published_without_a_key(config):
    with pytest.raises(ValueError, match="set a key"):
        config("AQUASERVE_API_KEY=")


def test_the_cpu_file_builds_the_other_image_and_reserves_no_gpu(config):
    (server,) = config("AQUASERVE_API_KEY=secret", "-f", "docker/compose.cpu.yaml").values()
    assert (server["build"]["args"], server.get("deploy")) == ({"DEVICE": "cpu"}, None)


def test_the_monitoring_profile_leads_from_the_dashboard_to_the_server(config):
    services = config("AQUASERVE_API_KEY=secret", "--profile", "monitoring")
    address = {name: f"{name}:{service['ports'][0]['target']}" for name, service in services.items()}
    files = {
        volume["target"]: yaml.safe_load(Path(volume["source"]).read_text())
        for service in services.values()
        for volume in service["volumes"]
        if volume["type"] == "bind"
    }
    (provider,) = files["/etc/grafana/provisioning/dashboards/aquaserve.yaml"]["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert files[home]["panels"] and Path(home).is_relative_to(provider["options"]["path"])
    (source,) = files["/etc/grafana/provisioning/datasources/aquaserve.yaml"]["datasources"]
    assert source["url"] == f"http://{address['prometheus']}"
    (job,) = files["/etc/prometheus/prometheus.yml"]["scrape_configs"]
    assert job["static_configs"] == [{"targets": [address["aquaserve"]]}]
    assert [services[name]["ports"][0]["host_ip"] for name in ("prometheus", "grafana")] == ["127.0.0.1"] * 2
