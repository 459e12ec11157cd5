import contextlib
import os
import random
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import partial

import httpx
import openai
import psutil
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from aquaserve.config.paging import PAGE
from tests.browser import chromium
from tests.replicas.paged_engine import KEY
from tests.server import live_server
from tests.server.scripted_engine import BREAKS_STEP, SLOW
from tests.tokenizer import tiny_tokenizers

SERVE = "import sys, tests.replicas.paged_engine as engine; sys.exit(engine.main())"
PATIENCE = 400  # seconds: Ray starts a dozen Pythons


def eventually(condition):
    """Asks seldom, since a scrape takes a core from the replica that is awaited."""
    return live_server.eventually(condition, PATIENCE, pause=1)


class Service:
    def __init__(self, process, log):
        self.process, self._log = process, log
        (url,) = eventually(lambda: self.logged(r"Serving tiny at (\S+)/v1"))
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=self.http)

    def logged(self, pattern):
        text = self._log.read_text()
        assert self.process.poll() is None, text
        return re.findall(pattern, text)

    def metric(self, name, **labels):
        """By replica. Empty if a loaded machine made the scrape time out."""
        reply = self.http.get("/metrics")
        families = text_string_to_metric_families(reply.text if reply.status_code == 200 else "")
        samples = (one for family in families for one in family.samples if labels.items() <= one.labels.items())
        return {one.labels["replica"]: one.value for one in samples if one.name == name}

    def has_running(self, *counts):
        running = self.metric("vllm:num_requests_running")
        return sorted(running.values()) == sorted(counts) and running

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **fields)

    def stream(self, prompt, tokens=100_000):
        return self.complete(prompt, max_tokens=tokens, seed=SLOW, stream=True, extra_body={"ignore_eos": True})

    def replica(self, name):
        (pid,) = eventually(lambda: self.logged(rf"Replica {name} is ready, as process (\d+)"))
        (process,) = (process for process in self.processes() if process.pid == int(pid))
        return process

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@pytest.fixture
def proxy():
    """Whatever Ray asked of another host over HTTP would arrive here instead."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def service(tmp_path, tiny, proxy, pytestconfig):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny[0] / name, tmp_path)
    tiny_tokenizers.byte_level().save_pretrained(tmp_path)
    url, log = f"http://127.0.0.1:{proxy.getsockname()[1]}", tmp_path / "log"
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, log.open("w") as output:
        env = os.environ | {"TMPDIR": short, "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
        env |= {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        command = [sys.executable, "-c", SERVE, tmp_path]
        with subprocess.Popen(command, cwd=pytestconfig.rootpath, env=env, stdout=output, stderr=output) as process:
            try:
                yield Service(process, log)
            finally:
                process.kill()
                print(log.read_text()[-6000:])


def later_turns_that_hit(service):
    """Conversations of every kind share a system prompt, and take their turns in a random order."""
    rng = random.Random(0)

    def words():
        return "".join(rng.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=2 * PAGE))

    system, hits, lengths = words(), [], {}
    histories = [[{"role": "system", "content": system}] for _ in range(12)]
    for number in rng.sample(range(12), 48, counts=[4] * 12):
        history, salt = histories[number], {"cache_salt": "a tenant" if number > 8 else None}
        history.append({"role": "user", "content": words()})
        text = "".join(message["content"] for message in history)
        if number % 3 == 0:
            reply = service.client.chat.completions.create(
                model="tiny", messages=history, max_tokens=4, extra_body=salt
            )
            history.append({"role": "assistant", "content": reply.choices[0].message.content})
        else:
            reply = service.complete(text if number % 3 == 1 else list(text.encode()), max_tokens=4, extra_body=salt)
        if number in lengths:  # all of the last turn's pages, which only one replica has
            hits.append(reply.usage.prompt_tokens_details.cached_tokens >= (lengths[number] - 1) // PAGE * PAGE)
        lengths[number] = reply.usage.prompt_tokens
    return sum(hits) / len(hits)


def stored_responses_are_found(service):
    """Each is made on either replica, and a request that goes on from it has nothing else to be routed by."""
    create = partial(service.client.responses.create, model="tiny", max_output_tokens=2)
    for first in [create(input=f"{number}" * 300) for number in range(4)]:
        assert create(input="On.", previous_response_id=first.id).usage.input_tokens > first.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match="not stored"):
        create(input="On.", previous_response_id="resp_0")


def the_page_chats_under_a_prefix_and_sums_the_replicas(service):
    with chromium() as browser, browser.new_page() as page:
        page.goto(f"{service.http.base_url}/llm/")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        page.get_by_label("Message").fill("through the gateway")
        page.keyboard.press("Enter")
        expect(page.locator(".answer")).to_contain_text("through the gateway")
        expect(page.locator("#mode")).to_contain_text("of 2.0 MiB")


def a_reset_reaches_both_and_statuses_are_counted_once(service):
    key = {"authorization": f"Bearer {KEY}"}
    assert service.http.post("/reset_prefix_cache", headers=key).json() == {"success": True}
    eventually(lambda: len(set(service.logged(r"replica (\w+): Forgot the cached prefixes"))) == 2)
    counted = re.findall(
        r'^http_requests_total.*code="(40[01])".*handler="/v1/completions".* (.+)',
        service.http.get("/metrics").text,
        re.M,
    )
    assert sorted(counted) == [("400", "1.0"), ("401", "1.0")]


def local_addresses(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(one.laddr.ip.removeprefix("::ffff:") for one in process.net_connections())
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_two_replicas_keep_their_conversations_and_outlive_a_kill(service, proxy):
    """One test, since a cluster takes so long to start."""
    assert service.http.post("/v1/completions", json={"prompt": "a"}).status_code == 401
    assert [model.id for model in service.client.models.list()] == ["tiny"]
    refusal = service.http.post(
        "/v1/completions", content="{", headers={"authorization": f"Bearer {KEY}", "origin": "http://localhost:3000"}
    )
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (400, "http://localhost:3000")

    eventually(lambda: len(service.metric("aquaserve:calibration_info", state="done")) == 2)
    assert later_turns_that_hit(service) >= 0.9
    stored_responses_are_found(service)
    read = eventually(lambda: service.metric("vllm:prompt_tokens_total"))
    assert len(read) == 2
    assert min(read.values()) > sum(read.values()) / 4

    the_page_chats_under_a_prefix_and_sums_the_replicas(service)
    a_reset_reaches_both_and_statuses_are_counted_once(service)

    # A client that leaves frees its replica, streamed or not.
    with service.stream("leaves"):
        eventually(lambda: service.has_running(1, 0))
    eventually(lambda: service.has_running(0, 0))
    with socket.create_connection(("127.0.0.1", service.http.base_url.port)) as client:
        body = f'{{"prompt": "a", "max_tokens": 100000, "ignore_eos": true, "seed": {SLOW}}}'
        head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: service.has_running(1, 0))
    eventually(lambda: service.has_running(0, 0))

    # A killed replica fails its own stream, and nothing else.
    doomed = service.stream("doomed")
    running = eventually(lambda: service.has_running(1, 0))
    victim, spared = max(running, key=running.get), service.stream("spared")
    eventually(lambda: service.has_running(1, 1))
    process = service.replica(victim)
    engines = process.children()
    process.kill()
    with pytest.raises(openai.APIError, match="replica that had this request stopped"):
        list(doomed)
    assert service.complete("doomed, and its next turn", max_tokens=99).choices[0].text == "doomed, and its next turn"
    (survivor,) = running.keys() - {victim}
    assert eventually(lambda: service.metric("vllm:num_requests_running"))[survivor] == 1
    spared.close()
    assert engines
    eventually(lambda: not any(map(is_alive, engines)))
    eventually(lambda: service.http.get("/health").status_code == 200)
    back = eventually(lambda: service.has_running(0, 0))
    assert back.keys() & running.keys() == {survivor}
    eventually(lambda: service.metric("vllm:cache_config_info", cache_dtype="adaptive").keys() == back.keys())

    # Likewise an engine that dies in a replica that lives. Its conversation goes on at once, elsewhere.
    replicas = [service.replica(name) for name in back]
    with pytest.raises(openai.InternalServerError, match="engine exited"):
        service.complete("breaks", seed=BREAKS_STEP)
    assert service.complete("breaks not").choices[0].text == "breaks not"
    eventually(lambda: not all(map(is_alive, replicas)))  # Ray has ended it, to start another

    started = service.processes()
    assert {"127.0.0.1"} <= local_addresses(started) <= {"127.0.0.1", "::1"}
    last = service.stream("drains", 100)
    service.process.terminate()
    assert list(last)[-1].choices[0].finish_reason == "length"
    assert service.process.wait(PATIENCE) == 0
    assert not list(filter(is_alive, started))
    assert not select.select([proxy], [], [], 0)[0]


def test_without_ray_one_line_names_the_extra():
    script = (
        "import sys; sys.modules['ray'] = None\n"
        "from aquaserve.config.settings import Config\n"
        "from aquaserve.replicas.run import serve_replicas; serve_replicas(Config(None))"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.endswith('UserError: --replicas needs Ray Serve, which is an extra: pip install ".[ray]"\n')
