"""A server that is set up by the release's variables, and `bench` against it."""

import json
import shutil

import pytest

from tests.released.chats import ANSWER, QUESTION, TEMPLATE, one_call, repeating
from tests.released.command import attempt, run, run_with_flags, run_with_variables, serving
from tests.released.shapes import ABSENT, NUMBER, assert_shape, error, events

CHAT = "/v1/chat/completions"
both_ways = pytest.mark.parametrize("run_with", [run_with_flags, run_with_variables])

TIMES = dict.fromkeys(("mean", "p50", "p90", "p99", "max"), NUMBER)
TOKENS = dict.fromkeys(("prompt_tokens", "cached_tokens", "output_tokens"), int)
# A time per token needs two chunks with text, which a random model is sure to give only in a longer reply.
REQUEST = dict.fromkeys(("due", "first_token", "per_token", "latency"), NUMBER) | TOKENS | {"error": None}
STAGE = {
    "name": str,
    "concurrency": int,
    "rate": None,
    "seconds": NUMBER,
    "sent": int,
    "failed": 0,
    "errors": dict,
    **TOKENS,
    "requests_per_second": NUMBER,
    "prompt_tokens_per_second": NUMBER,
    "output_tokens_per_second": NUMBER,
    "goodput": NUMBER,
    "first_token": TIMES,
    "between_tokens": TIMES,
    "per_token": TIMES,
    "latency": TIMES,
    "send_delay": TIMES,
    "client_cpu": NUMBER,
    "requests": [REQUEST],
}
RATE_STAGE = STAGE | {"concurrency": None, "rate": NUMBER}
REPORT = {
    "version": 1,
    "aquaserve": str,
    "started": str,
    "url": str,
    "model": str,
    "seed": int,
    "workload": dict,
    "target": {"first_token": NUMBER, "per_token": NUMBER},
    "stages": [STAGE],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(model, bundle, folder):
    """Its model is in the hub's cache, at one revision only."""
    cached, commit = folder / "hub" / "models--org--fish", "c" * 40
    shutil.copytree(model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "v2").write_text(commit)
    (folder / "template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    variables = {
        "HF_HUB_CACHE": folder / "hub",
        "AQUASERVE_MODEL": "org/fish",
        "AQUASERVE_REVISION": "v2",
        "AQUASERVE_HF_OVERRIDES": '{"max_position_embeddings": 2048}',
        "AQUASERVE_HOST": "localhost",
        "AQUASERVE_PORT": 0,
        "AQUASERVE_SERVED_MODEL_NAME": "fish cod",
        "AQUASERVE_API_KEY": "one two",
        "VLLM_API_KEY": "three",
        "AQUASERVE_ALLOWED_ORIGINS": '["https://app.example"]',
        "AQUASERVE_ALLOWED_METHODS": "POST",
        "AQUASERVE_ALLOWED_HEADERS": "authorization",
        "AQUASERVE_ALLOW_CREDENTIALS": "yes",
        "AQUASERVE_CHAT_TEMPLATE": folder / "template.json",
        "AQUASERVE_TOOL_CALL_PARSER": "llama3_json",
        "AQUASERVE_REASONING_PARSER": "deepseek_r1",
        "AQUASERVE_DRAIN_SECONDS": 0,
        "AQUASERVE_MAX_MODEL_LEN": 500,
        "AQUASERVE_MAX_NUM_SEQS": "",
        "AQUASERVE_KV_CACHE": "aqua",
        "AQUASERVE_KV_CACHE_MEMORY_BYTES": "32MiB",
        "AQUASERVE_KV_CACHE_DIR": folder / "pages",
    }
    with serving("--kv-bundle", bundle, "--max-model-len", "2k", variables=variables, key="two") as server:
        yield server


def test_variables_name_the_model_and_a_flag_overrides_its_variable(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert [card["id"] for card in cards] == ["fish", "cod"]
    assert_shape(cards, [{"root": "org/fish", "max_model_len": 2000}])


def test_variables_set_up_the_cache(server, folder):
    assert server.total("vllm:cache_config_info", cache_dtype="aqua") == 1
    assert 30 << 20 < server.total("aquaserve:kv_cache_bytes") <= 32 << 20
    assert (folder / "pages" / "aquaserve-kv").is_dir()


def test_variables_say_who_may_call(server):
    def status(key):
        return server.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code

    def preflight(method, header):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
        return server.http.options(CHAT, headers={"Origin": "https://app.example", **asked})

    assert [status(key) for key in ("one", "two", "three")] == [200, 200, 401]
    allowed, *others = preflight("POST", "authorization"), preflight("PUT", "authorization"), preflight("POST", "x-a")
    assert [one.status_code for one in (allowed, *others)] == [200, 400, 400]
    assert allowed.headers["access-control-allow-credentials"] == "true"


def test_a_bad_host_in_its_variable_is_refused(model):
    words, variables = ("serve", model, "--kv-cache", "exact", "--port", 0), {"AQUASERVE_HOST": "a..b"}
    status, _, err = attempt(*words, "--max-model-len", "1M", variables=variables)  # too long, so it never serves
    assert status == 1 and "a..b" in err


def test_the_port_variable_of_a_kubernetes_service_counts_as_unset(tmp_path):
    def status(port):
        return attempt("serve", tmp_path, "--kv-cache", "exact", "--help", variables={"AQUASERVE_PORT": port})[0]

    assert (status("tcp://127.0.0.1:80"), status("http://127.0.0.1:80")) == (0, 2)


def test_with_deepseek_r1_a_reply_starts_as_thought(server, token_id):
    assert server.http.get("/tokenizer_info").json()["chat_template"] == TEMPLATE
    (choice,) = server.post(CHAT, messages=QUESTION, **repeating(token_id("a")))["choices"]
    assert_shape(choice["message"], {"content": None, "reasoning": "aaa"})


def test_with_llama3_json_a_call_has_parameters_and_no_tag(server, token_id):
    fields = one_call(token_id) | {"logprobs": True}
    fields["logit_bias"][token_id("</think>")] = 100
    (choice,) = server.post(CHAT, messages=QUESTION, **fields)["choices"]
    written = "".join(one["token"] for one in choice["logprobs"]["content"])
    assert json.loads(written.removeprefix("</think>").removesuffix("</s>")) == {"name": "catch", "parameters": ANSWER}
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == ANSWER


def read_report(name):
    assert "<html" in name.with_suffix(".html").read_text()
    return json.loads(name.with_suffix(".json").read_text())


@pytest.fixture
def reach(server, tmp_path):
    """The settings with which `bench` reaches the server, and writes `report`."""
    return {"--url": f"{server.url}/v1", "--api-key": "one", "--model": "cod", "--output": tmp_path / "report"}


@both_ways
def test_bench_reports_each_stage_of_a_workload(run_with, reach, server, model, tmp_path):
    lengths = {"--input-tokens": 40, "--output-tokens": 24, "--prefix-tokens": 200, "--turns": 2, "--spread": "25%"}
    workload = {"--workload": "turns", "--endpoint": "chat", "--tokenizer": model, "--seed": 7, **lengths}
    load = {"--concurrency": 2, "--requests": 4, "--timeout": 100}
    run_with("bench", settings=reach | workload | load | {"--target-first-token": 90, "--target-per-token": 9.5})
    report = read_report(tmp_path / "report")
    lengths = {"input_tokens": 40, "output_tokens": 24, "prefix_tokens": 200, "turns": 2, "spread": 0.25}
    workload = {"name": "turns", **lengths, "endpoint": "chat", "ignore_eos": True, "prompts": ABSENT}
    stage = STAGE | {"concurrency": 2, "sent": 4}
    assert_shape(report, REPORT | {"model": "cod", "seed": 7, "workload": workload, "stages": [stage]})
    assert report["url"].startswith(server.url)
    assert (report["target"]["first_token"], report["target"]["per_token"]) == (90, 9.5)
    (stage,) = report["stages"]
    assert stage["cached_tokens"] > 0 and stage["goodput"] == stage["requests_per_second"]


@both_ways
def test_bench_sends_a_file_of_prompts_at_a_rate(run_with, reach, tmp_path):
    (tmp_path / "mine.txt").write_text("Name three fish.\nName a fourth.\n")
    workload = {"--prompts": tmp_path / "mine.txt", "--output-tokens": 24, "--endpoint": "completions"}
    run_with("bench", settings=reach | workload | {"--rate": 50, "--duration": 0.2})
    workload = {
        "prompts": "mine.txt",
        "output_tokens": 24,
        "endpoint": "completions",
        "ignore_eos": True,
        "name": ABSENT,
    }
    assert_shape(read_report(tmp_path / "report"), REPORT | {"workload": workload, "stages": [RATE_STAGE]})


@pytest.mark.parametrize(
    ("flag", "key", "values"), [("--concurrency", "concurrency", [1, 3]), ("--rate", "rate", [40, 50.5])]
)
def test_bench_has_a_stage_for_each_value_of_its_load(reach, tmp_path, flag, key, values):
    run_with_flags("bench", settings=reach | {"--output-tokens": 2, "--requests": 1, flag: values})
    assert [stage[key] for stage in read_report(tmp_path / "report")["stages"]] == values


def test_a_sweep_adds_users_and_then_tries_rates(reach, tmp_path):
    run_with_flags("bench", settings=reach | {"--sweep": True, "--output-tokens": 2, "--requests": 2})
    stages = read_report(tmp_path / "report")["stages"]
    assert_shape(stages[:-4], [{"concurrency": int, "rate": None}])
    assert_shape(stages[-4:], [{"concurrency": None, "rate": NUMBER}])


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("chat", [256, 128, 0, 1]),
        ("documents", [4096, 128, 0, 1]),
        ("shared-prefix", [64, 64, 2048, 1]),
        ("turns", [128, 64, 0, 8]),
    ],
)
def test_each_workload_has_its_lengths(server, tmp_path, name, lengths):
    flags = "--url", server.url, "--model", "fish", "--workload", name, "--concurrency", 1, "--requests", 1
    attempt("bench", *flags, "--output", tmp_path, variables={"OPENAI_API_KEY": "one"})  # some are too long to succeed
    (path,) = tmp_path.glob("bench-*.json")
    workload = read_report(path)["workload"]
    assert [workload[key] for key in ("input_tokens", "output_tokens", "prefix_tokens", "turns")] == lengths


def test_the_key_of_vllm_is_read_if_ours_is_unset(server, tmp_path):
    def status(**variables):
        flags = "--url", server.url, "--model", "fish", "--concurrency", 1, "--requests", 1, "--output-tokens", 1
        return attempt("bench", *flags, "--output", tmp_path / "report", variables=variables)[0]

    assert (status(VLLM_API_KEY="one"), status(VLLM_API_KEY="one", AQUASERVE_API_KEY="three")) == (0, 1)


def test_bench_reads_json_lines_and_exits_with_1_if_a_whole_stage_fails(server, tmp_path):
    lines = [{"prompt": "Name three fish.", "max_tokens": 2}, {"messages": QUESTION, "max_tokens": 3}]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--url", server.url, "--model", "fish", "--api-key", "one", "--concurrency", 1, "--requests", 2
    run("bench", *flags, "--output", tmp_path / "good", "--prompts", tmp_path / "mine.jsonl")
    assert read_report(tmp_path / "good")["stages"][0]["output_tokens"] == 5

    assert attempt("bench", *flags, "--output", tmp_path / "bad", "--input-tokens", 4000)[0] == 1
    request = REQUEST | {"first_token": None, "per_token": None, "error": str}
    no_times = dict.fromkeys(("first_token", "between_tokens", "per_token", "latency"))
    (stage,) = read_report(tmp_path / "bad")["stages"]
    assert_shape(stage, STAGE | no_times | {"failed": 2, "requests": [request]})
    assert sum(stage["errors"].values()) == 2


def test_a_stream_that_shutdown_cuts_off_ends_with_an_error_event(server):
    """It ends the server, so it comes last."""
    body = {"prompt": "a", "n": 128, "max_tokens": 990, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        server.process.terminate()
        *_, last = events(response.iter_lines())
    assert_shape(last, error("server_error"))
    assert server.process.wait(60) == 0
