"""Commands with --tensor-parallel-size, as an operator sees them."""

import ipaddress
import json
import os
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import transformers

from aquaserve import LLM, SamplingParams
from aquaserve.kv_cache.bundle import save_bundle
from tests.released.command import attempt, run
from tests.server.live_server import eventually

PATIENCE = 400
TEXT = Path(json.decoder.__file__)
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def serve(tiny, tmp_path):
    @contextmanager
    def serve(*flags):
        """The server's process, a client and the log."""
        command = [sys.executable, "-m", "aquaserve", "serve", tiny[0], "--port=0", "--served-model-name=a", "-tp", "2"]
        log, env = tmp_path / "log", os.environ | {"AQUASERVE_CACHE_DIR": str(tmp_path / "cache")}

        def address():
            assert process.poll() is None, log.read_text()
            return re.findall(r"Serving a at (\S+/v1)", log.read_text())

        with log.open("w") as output, psutil.Popen([*command, *flags], env=env, stderr=output) as process:
            try:
                (url,), http = eventually(address, PATIENCE, 0.1), httpx.Client(timeout=PATIENCE, trust_env=False)
                yield process, openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=http), log
            finally:
                if process.poll() is None:
                    process.terminate()

    return serve


def followers(process):
    return [child for child in process.children(recursive=True) if "aquaserve.parallel.follower" in child.cmdline()]


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def by_transformers(tiny, count):
    ids = transformers.AutoTokenizer.from_pretrained(tiny[0])("Fish", return_tensors="pt").input_ids
    return tiny[1].generate(ids, do_sample=False, max_new_tokens=count, eos_token_id=None)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "Worker 1 was killed"), (signal.SIGSTOP, "Worker 1 is frozen")]
)
def test_workers_keep_to_loopback_and_the_loss_of_one_fails_requests_and_ends_all(serve, tiny, number, cause):
    with serve("--kv-cache=exact", "--kv-cache-memory-bytes=16M") as (process, client, log):
        fields = {"ignore_eos": True, "return_token_ids": True}
        reply = client.completions.create(model="a", prompt="Fish", max_tokens=8, temperature=0, extra_body=fields)
        assert reply.choices[0].token_ids == by_transformers(tiny, 8)
        everyone, (follower,) = process.children(recursive=True), followers(process)
        sockets = [connection.laddr.ip for child in everyone for connection in child.net_connections()]
        assert sockets and all(ipaddress.ip_address(address).is_loopback for address in sockets)

        stream = client.completions.create(model="a", prompt="Fish", max_tokens=1000, n=32, stream=True, **GREEDY)
        next(stream)
        follower.send_signal(number)
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert httpx.get(str(client.base_url.join("/health")), trust_env=False).status_code == 503
        assert process.wait(60) == 1 and cause in log.read_text()
        assert eventually(lambda: all(map(has_ended, everyone)))


@pytest.mark.parametrize("command", ["serve", "calibrate", "doctor", "eval"])
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(tiny, command):
    words = command, "--model", tiny[0], "-tp", 3, *("--text", TEXT) * (command == "eval")
    status, _, error = attempt(*words, variables={"AQUASERVE_PORT": 0})
    assert status == 1 and error.endswith("4 attention heads with 2 of keys. These sizes do: 1, 2, 4.\n")


def test_doctor_sizes_a_70b_model_for_four_gpus_and_refuses_it_for_one(tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**shape, vocab_size=128256, num_hidden_layers=80, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    words = "doctor", tmp_path, "--gpu", "80GiB", "--kernels", "reference"
    assert "--tensor-parallel-size" in attempt(*words)[2]
    assert "131.4 GiB of bfloat16 weights, 32.9 GiB on each of 4 workers" in run(*words, "-tp", 4)


@pytest.mark.long
def test_a_first_start_calibrates_on_workers_and_switches_them_all(serve):
    with serve("--kv-bits=3", "--kv-cache-memory-bytes=32M") as (process, client, log):
        assert "KV cache: exact" in log.read_text()
        eventually(lambda: "KV cache: adaptive" in log.read_text(), PATIENCE, 0.5)
        for cached in (0, 256):
            usage = client.completions.create(model="a", prompt="x" * 300, max_tokens=100, **GREEDY).usage
            assert (usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (100, cached)
        everyone = process.children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0 and eventually(lambda: all(map(has_ended, everyone)))


@pytest.mark.long
def test_each_replica_has_workers_of_its_own(serve):
    with serve("--kv-cache=exact", "--kv-cache-memory-bytes=16M", "--replicas=2") as (process, client, _):
        assert client.completions.create(model="a", prompt="Fish", max_tokens=8, **GREEDY).usage.completion_tokens == 8
        assert len(followers(process)) == 2


@pytest.mark.long
def test_llm_takes_the_keyword_and_closing_it_ends_the_workers(tiny):
    with LLM(tiny[0], tensor_parallel_size=2, kv_cache="exact", kv_cache_memory_bytes="16M") as llm:
        (follower,) = followers(psutil.Process())
        (result,) = llm.generate("Fish", SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
    assert list(result.outputs[0].token_ids) == by_transformers(tiny, 8) and eventually(lambda: has_ended(follower))


@pytest.mark.long
def test_eval_finds_the_losses_of_one_worker(tiny, tiny_bundle, tmp_path):
    save_bundle(tiny_bundle, tmp_path / "bundle")
    words = "eval", tiny[0], "--kv-bundle", tmp_path / "bundle", "--text", TEXT, "--tokens", 600, "--json"
    words += "--facts", 0
    got, want = (json.loads(run(*words, "-tp", workers))[0]["paths"] for workers in (2, 1))
    for path in ("fp8", "record", "hot", "rebuilt"):
        assert got[path]["kl"] == pytest.approx(want[path]["kl"], rel=0.2)
    assert not followers(psutil.Process())
