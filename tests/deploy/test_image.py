import signal
import subprocess
import time
from pathlib import Path

import httpx

from aquaserve.calibration.bundles import cached_path
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.kv_cache.bundle import save_bundle
from tests.deploy import dockerfile


def test_hadolint_finds_nothing_in_the_dockerfile(tool):
    subprocess.run([tool("hadolint"), dockerfile.DOCKER / "Dockerfile"], check=True)


def test_all_that_the_server_keeps_is_on_the_volume(tiny, monkeypatch):
    variables = dockerfile.environment()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    kept = cached_path(ModelConfig(tiny[0]), CalibrationConfig()), variables["HF_HOME"], variables["TRITON_CACHE_DIR"]
    assert all(Path(path).is_relative_to(dockerfile.last_stage()["VOLUME"]) for path in kept)


def test_the_entry_point_turns_healthy_serves_and_ends_on_sigterm(
    image_root, tiny, tiny_bundle, port, tmp_path, monkeypatch
):
    variables = dockerfile.environment(image_root) | {
        "AQUASERVE_MODEL": str(tiny[0]),
        "AQUASERVE_API_KEY": "secret",
        "AQUASERVE_HOST": "127.0.0.1",
        "AQUASERVE_PORT": str(port),
        "AQUASERVE_KV_CACHE_MEMORY_BYTES": "16MiB",
        "OMP_NUM_THREADS": "1",
    }
    container = {"env": variables, "cwd": dockerfile.under(image_root, dockerfile.last_stage()["WORKDIR"])}
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", variables["AQUASERVE_CACHE_DIR"])
    save_bundle(tiny_bundle, cached_path(ModelConfig(tiny[0]), CalibrationConfig()))  # as an earlier start left it

    def health():
        return subprocess.run(dockerfile.command("HEALTHCHECK"), **container).returncode

    assert health() == 1
    entry, log = dockerfile.command("ENTRYPOINT") + dockerfile.command("CMD"), tmp_path / "log"
    with log.open("w") as stderr, subprocess.Popen(entry, stderr=stderr, **container) as server:
        try:
            deadline = time.monotonic() + 300
            while health():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
                request = {"model": str(tiny[0]), "prompt": "x" * 300, "max_tokens": 5, "ignore_eos": True}
                assert client.post("/v1/completions", json=request).status_code == 401
                answer = client.post("/v1/completions", json=request, headers={"Authorization": "Bearer secret"})
                assert answer.json()["usage"]["completion_tokens"] == 5
                assert "<title>" in client.get("/").text  # the wheel holds more than Python
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert "KV cache: adaptive" in log.read_text()
    assert "C++, " in log.read_text()
