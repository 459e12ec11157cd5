import json
import math
import re
import subprocess
import time

import httpx
import pytest
import yaml

from tests.deploy.dockerfile import DOCKER
from tests.server.live_server import LiveServer
from tests.server.scripted_engine import ScriptedEngine
from tests.tokenizer import tiny_tokenizers

DASHBOARD = json.loads((DOCKER / "monitoring/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]

# The panels of vLLM 0.36's dashboard, by the way in which each reads its metric.
VLLMS = {
    "histogram_quantile(0.9, sum by(le) (rate({}_bucket{}[5m])))": (
        *("e2e_request_latency_seconds", "inter_token_latency_seconds", "time_to_first_token_seconds"),
        *("request_time_per_output_token_seconds", "request_prompt_tokens", "request_generation_tokens"),
    ),
    "rate({}_sum{}[5m])": (
        *("request_queue_time_seconds", "request_prefill_time_seconds", "request_decode_time_seconds"),
        "request_max_num_generation_tokens",
    ),
    "rate({}_total{}[5m])": ("prompt_tokens", "generation_tokens", "request_success"),
    "{}{}": ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"),
}
VLLM_TARGETS = [
    {"expr": form.format(f"vllm:{name}", '{model_name=~"$model"}'), "legendFormat": ""}
    for form, names in VLLMS.items()
    for name in names
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny_tokenizers.byte_level().save_pretrained(folder)
    with LiveServer(ScriptedEngine, folder) as server:
        server.complete("Hello")
        yield server


@pytest.fixture
def evaluate(tool, server, port, tmp_path):
    """Puts a query to a Prometheus that scrapes the server, with Grafana's variables filled in."""
    config = yaml.safe_load((DOCKER / "monitoring/prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "250ms"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.url.removeprefix("http://")]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))

    def evaluate(query):
        query = query.replace("$model", ".+").replace("$__rate_interval", "5m")
        try:
            reply = client.get("/api/v1/query", params={"query": query})
        except httpx.ConnectError:
            assert prometheus.poll() is None
            return []
        assert reply.status_code in (200, 503), reply.text  # 503 while it starts
        return reply.json()["data"]["result"] if reply.is_success else []

    command = [tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
        subprocess.Popen(command, cwd=tmp_path) as prometheus,
    ):
        yield evaluate
        prometheus.kill()


def test_each_query_names_only_metrics_that_the_server_exports(server):
    exported = {sample.name for sample in server.samples()}
    variables = [one["query"] for one in DASHBOARD["templating"]["list"] if one["type"] == "query"]
    for query in [target["expr"] for target in TARGETS] + variables:
        named = set(re.findall(r"\w+:\w+|\w+(?={)", query))
        assert named and named <= exported, query


def test_prometheus_answers_each_query_with_numbers_and_the_labels_of_its_legend(server, evaluate):
    def answered(target):
        labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        return any(
            math.isfinite(float(series["value"][1])) and labels <= series["metric"].keys()
            for series in evaluate(target["expr"])
        )

    unanswered, deadline = TARGETS + VLLM_TARGETS, time.monotonic() + 120
    while unanswered := [target for target in unanswered if not answered(target)]:
        assert time.monotonic() < deadline, unanswered
        server.complete("Hello")  # a rate needs traffic between two scrapes
        time.sleep(0.5)
