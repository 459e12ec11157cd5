"""`aquaserve serve` with no calibration cached, as clients and an operator see it."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.live_server import eventually

PATIENCE = 400
LONG = "x" * 900  # more than the exact cache holds


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        (url,) = eventually(lambda: self.logged(r"Serving tiny at (\S+)/v1"), PATIENCE, 0.1)
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=self.http)

    def logged(self, pattern):
        text = self._log.read_text()
        assert self.process.poll() is None, text
        return re.findall(pattern, text)

    def sample(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return next((one for family in families for one in family.samples if one.name == name), None)

    def calibration(self, label):
        return self.sample("aquaserve:calibration_info").labels[label]

    def until(self, condition):
        return eventually(condition, PATIENCE, 0.1)

    def job(self):
        return next(child for child in self.process.children() if "aquaserve.calibration.job" in child.cmdline())

    def generated(self, prompt, tokens):
        stream = self.client.completions.create(
            model="tiny",
            prompt=prompt,
            max_tokens=tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        return list(stream)[-1].usage.completion_tokens


@pytest.fixture
def serve(tiny, tmp_path):
    processes = []

    def serve():
        flags = ["--port=0", "--served-model-name=tiny", "--kv-bits=3", "--kv-cache-memory-bytes=2688K"]
        log, env = tmp_path / f"log{len(processes)}", os.environ | {"AQUASERVE_CACHE_DIR": str(tmp_path / "cache")}
        with log.open("w") as output:
            command = [sys.executable, "-m", "aquaserve", "serve", tiny[0], *flags]
            processes.append(psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=output))
        return Server(processes[-1], log)

    yield serve
    for process in processes:
        if process.poll() is None:
            process.kill()
            process.wait()


def test_it_answers_at_once_outlives_a_killed_calibration_resumes_it_and_switches_with_no_error(serve, tmp_path):
    """One test, since each start takes so long."""
    server = serve()
    assert server.generated("a", 5) == 5
    assert server.calibration("state") == "running"
    assert server.sample("vllm:cache_config_info").labels["cache_dtype"] == "exact"
    assert [model.max_model_len for model in server.client.models.list()] == [1024]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.generated, LONG, 5)
        server.until(lambda: server.sample("aquaserve:num_requests_deferred").value == 1)
        server.until(lambda: server.calibration("stage") not in ("starting", "text"))
        assert 0 < server.sample("aquaserve:calibration_progress").value < 1
        assert server.sample("aquaserve:calibration_seconds_left").value > 0
        assert server.job().nice() > server.process.nice()
        server.job().kill()
        with pytest.raises(openai.BadRequestError, match="maximum context length is 896") as refusal:
            waiting.result()
    assert refusal.value.code == "context_length_exceeded"
    assert (server.calibration("state"), server.generated("a", 5)) == ("failed", 5)
    assert server.logged("Calibration was killed.* The server goes on with an exact cache")
    assert server.logged(r"Calibrating: \d+% done, writing text")
    server.process.terminate()
    assert server.process.wait(60) == 0

    # A server that ends takes its calibration with it, also one that it has paused for a stream.
    server = serve()
    job = server.until(lambda: len(server.process.children()) == 2 and server.job())
    with ThreadPoolExecutor() as pool:
        server.until(lambda: pool.submit(server.generated, "a", 700) and job.status() == psutil.STATUS_STOPPED)
    server.process.terminate()
    assert server.process.wait(60) == 0 and not job.is_running()

    server = serve()

    def stream_until_switched():
        counts = []
        while not counts or server.calibration("state") == "running":
            counts.append(server.generated("a", 300))
        return set(counts)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.generated, LONG, 5)
        server.until(lambda: server.sample("aquaserve:calibration_progress").value > 0.95)
        streams = [pool.submit(stream_until_switched) for _ in range(3)]
        assert (waiting.result(), *(stream.result() for stream in streams)) == (5, {300}, {300}, {300})
    assert server.logged("Resuming calibration after its text stage") and not server.logged("writing text")
    assert server.logged("KV cache: adaptive") and server.logged("Measured loss, rebuilt")
    assert server.calibration("state") == "done"
    assert server.sample("vllm:cache_config_info").labels["cache_dtype"] == "adaptive"
    assert [path.suffix for path in (tmp_path / "cache" / "bundles").iterdir()] == [".safetensors"]
