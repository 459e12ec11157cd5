"""What an operator sets and reads: the socket, TLS, a root path, the log, statuses and the cache's reset."""

import json
import logging
import re
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

import aquaserve
from aquaserve.config.settings import ServerConfig
from aquaserve.server.http.listener import listen
from aquaserve.server.http.statuses import ROUTES
from aquaserve.server.http.tls import Certificates
from aquaserve.system.errors import UserError
from tests.server.live_server import LiveServer, eventually
from tests.server.scripted_engine import SLOW, WARNS, ScriptedEngine

KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def guarded(folder):
    with LiveServer(ScriptedEngine, folder, api_key=("sesame",), root_path="/llm") as server:
        yield server


def test_paths_work_with_and_without_the_root_path_and_stay_guarded(guarded):
    def status(path, **headers):
        return guarded.http.get(path, headers=headers).status_code

    assert [status(path) for path in ("/llm", "/llm/", "/llm/health", "/health")] == [200] * 4
    assert [status(path) for path in ("/llm/v1/models", "/llmhealth", "/llm/llm/health")] == [401] * 3
    assert guarded.http.get("/llm/version", headers=KEY).json() == {"version": aquaserve.__version__}
    assert guarded.http.get("/openapi.json", headers=KEY).json()["servers"] == [{"url": "/llm"}]


def test_any_refusal_is_found_in_the_log_by_the_clients_id_with_its_reason(guarded, caplog):
    caplog.set_level(logging.INFO, "aquaserve")
    for number, (path, headers, status, reason) in enumerate(
        [
            ("/v1/completions", KEY, 400, "Invalid prompt"),
            ("/tokenize", KEY, 400, "either prompt or messages"),
            ("/v1/messages", {}, 401, "valid API key"),
            ("/no%0Aroute", KEY, 404, "Not Found"),
        ]
    ):
        reply = guarded.http.post(path, json={}, headers=headers | {"x-request-id": f"job {number}"})
        assert (reply.status_code, reply.headers["x-request-id"]) == (status, f"job%20{number}")
        (line,) = eventually(lambda: [line for line in caplog.messages if f"request_id=job%20{number}" in line])  # noqa: B023
        assert f"status={status}" in line and reason in line and "\n" not in line
    assert guarded.http.get("/v1/models").headers["x-request-id"] in caplog.text


def test_statuses_are_counted_under_labels_that_no_client_can_multiply(guarded):
    assert {path for _, path in guarded.routes} == ROUTES

    def counts():
        samples = (one for one in guarded.samples() if one.name == "http_requests_total")
        return {tuple(map(one.labels.get, ("handler", "method", "status", "code"))): one.value for one in samples}

    before = counts()
    guarded.http.post("/llm/v1/completions", json={"prompt": "a"}, headers=KEY)
    for number in range(3):
        guarded.http.request("PURGE", f"/{number}")
    added = {labels: value - before.get(labels, 0) for labels, value in counts().items() if value != before.get(labels)}
    assert added == {("/v1/completions", "POST", "2xx", "200"): 1, ("none", "other", "4xx", "401"): 3}


def test_a_requests_histograms_add_up(server):
    def sums():
        return {one.name[5:-4]: one.value for one in server.samples() if one.name.endswith("_sum")}

    before = sums()
    server.complete([5] * 30, n=2, max_tokens=7, seed=SLOW)
    added = {name: value - before[name] for name, value in sums().items()}
    assert [added[f"request_{name}_tokens"] for name in ("prompt", "generation", "max_num_generation")] == [60, 14, 7]
    queue, prefill, decode = (added[f"request_{stage}_time_seconds"] for stage in ("queue", "prefill", "decode"))
    assert 0 < decode < queue + prefill + decode <= added["e2e_request_latency_seconds"]
    assert added["request_time_per_output_token_seconds"] == pytest.approx(decode / 6)


def test_a_reset_waits_for_no_request_to_run_unless_told_not_to(server):
    def reset(query=""):
        return server.http.post(f"/reset_prefix_cache{query}").json()

    def cached():
        return server.complete("again", extra_body={"cache_salt": "s"}).usage.prompt_tokens_details.cached_tokens

    assert (cached(), bool(cached()), reset(), cached()) == (0, True, {"success": True}, 0)
    with server.complete("on", seed=SLOW, max_tokens=99_999, stream=True, extra_body={"ignore_eos": True}):
        assert (reset(), reset("?reset_running_requests=true")) == ({"success": False}, {"success": True})
    assert reset("?reset_external=perhaps")["error"]["param"] == "reset_external"


def test_a_priority_that_does_not_count_is_accepted_with_one_warning(guarded, caplog):
    for priority in (5, "high"):
        assert guarded.http.post("/v1/completions", json={"prompt": "a", "priority": priority}, headers=KEY).is_success
    assert caplog.text.count("only with --scheduling-policy priority") == 1


def test_a_unix_socket_replaces_a_dead_servers_but_no_other_file(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = type(tmp_path)("s")
    listen(ServerConfig(uds=path)).close()
    with LiveServer(ScriptedEngine, folder, uds=path):
        with httpx.Client(transport=httpx.HTTPTransport(uds="s")) as client:
            assert client.post("http://a/v1/completions", json={"prompt": "Hi"}).json()["choices"][0]["text"] == "Hi"
        (notes := tmp_path / "notes").write_text("mine")
        for taken, cause in (
            (path, "in use"),
            (notes.relative_to(tmp_path), "in use"),
            (path / ("x" * 200), "too long"),
        ):
            with pytest.raises(UserError, match=cause):
                listen(ServerConfig(uds=taken))
    assert notes.read_text() == "mine"


def test_tls_checks_clients_and_takes_a_renewed_certificate(folder, tmp_path):
    old, new, (cert, key, clients) = (
        trustme.CA(),
        trustme.CA(),
        (tmp_path / name for name in ("cert", "key", "clients")),
    )

    def issue(authority):
        leaf = authority.issue_cert("127.0.0.1")
        leaf.private_key_pem.write_to_path(key)
        leaf.cert_chain_pems[0].write_to_path(cert)

    def answers(authority, identified=True):
        authority.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        if identified:
            old.issue_cert("client").configure_cert(context)
        try:
            return httpx.get(f"{server.url}/health", verify=context, trust_env=False).is_success
        except (httpx.TransportError, ssl.SSLError):
            return False

    issue(old)
    old.cert_pem.write_to_path(clients)
    files = {"ssl_certfile": cert, "ssl_keyfile": key, "ssl_ca_certs": clients}
    with LiveServer(ScriptedEngine, folder, **files, ssl_cert_reqs=2, enable_ssl_refresh=True) as server:
        assert (answers(old), answers(old, identified=False), answers(new)) == (True, False, False)
        issue(new)
        eventually(lambda: answers(new), pause=0.2)
    old.private_key_pem.write_to_path(key)
    for fault, cause in (
        ({}, "mismatch"),
        ({"ssl_keyfile": clients}, "PEM"),
        ({"ssl_keyfile": cert / "x"}, "Can't read"),
    ):
        with pytest.raises(UserError, match=cause):
            Certificates(ServerConfig(**files | fault))


SERVE = """
import sys
from pathlib import Path
from aquaserve.server.run import serve
from aquaserve.system import logs
from tests.server.live_server import config_for
from tests.server.scripted_engine import ScriptedEngine
logs.BACKLOG_LINES = 20
logs.configure("json", "INFO")
sys.exit(serve(ScriptedEngine, config_for(Path(sys.argv[1]))))
"""


def test_a_log_that_nobody_reads_costs_lines_and_stops_neither_the_server_nor_its_exit(folder, pytestconfig):

    command = [sys.executable, "-c", SERVE, folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, pipesize=4096, cwd=pytestconfig.rootpath) as process:
        try:
            lines = map(json.loads, process.stderr)
            url = next(found[1] for line in lines if (found := re.search(r"at (\S+)/v1", line["message"])))
            with httpx.Client(base_url=url, timeout=30, trust_env=False, headers={"x-request-id": "mine"}) as client:

                def flood():
                    for _ in range(100):  # the engine's process writes too
                        client.post("/v1/completions", json={"prompt": "a", "seed": WARNS}).raise_for_status()

                flood()
                for line in lines:
                    if "dropped" in line["message"]:
                        break
                    if "path" in line:
                        request = line
                        client.get("/nothing")  # the notice comes with the next line that there is room for
                assert (request["request_id"], request["level"]) == ("mine", "INFO")
                assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", request["time"])
                flood()
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
