"""No request harms another."""

import gc
import json
import logging
import socket
import threading
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from http.client import HTTPConnection

import openai
import pytest

from aquaserve.engine import client as process
from aquaserve.frontend.grammar_trial import GrammarTrial
from aquaserve.frontend.grammars import Constraint
from aquaserve.server.http import limits as service
from aquaserve.server.openai.requests import CompletionBody
from aquaserve.tokenizer.tokenizer import Tokenizer
from tests.server import scripted_engine
from tests.server.live_server import LiveServer, eventually
from tests.server.scripted_engine import BREAKS_ADD, FAILS, FAILS_LATE, SLOW, STUCK, ScriptedEngine


def send(server, **fields):
    """Sends a request that would run for ever, and reads nothing."""
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    body = {"prompt": "abc", "max_tokens": 300_000, "ignore_eos": True} | fields
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def test_concurrent_clients_each_get_their_own_answer(server):
    def ask(number):
        chunks = server.complete(f"client {number} 🙂" * 5, max_tokens=200, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(32))) == [f"client {number} 🙂" * 5 for number in range(32)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("seed", [SLOW, STUCK], ids=["decoding", "before the first token"])
def test_a_disconnect_aborts_the_request(server, stream, seed):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    connection = send(server, prompt=["a", "b"], seed=seed, stream=stream)
    eventually(lambda: server.metric("vllm:num_requests_running") == 2)
    assert server.metric("vllm:kv_cache_usage_perc") > 0
    connection.close()
    eventually(server.is_idle)
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 2


def test_a_client_that_leaves_during_its_upload_is_no_error(server, caplog):
    caplog.set_level("INFO")
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", b"{", {"Content-Length": "100"})
    connection.close()
    eventually(lambda: "status=499" in caplog.text)
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_an_upload_that_stalls_gets_a_408(server, monkeypatch):
    monkeypatch.setattr(service, "IDLE_SECONDS", 0.1)
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/v1/completions", b"{", {"Content-Length": "100"})
    assert connection.getresponse().status == 408
    connection.close()


def test_a_body_declared_too_large_is_refused_before_it_is_sent(server):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=10)
    connection.request("POST", "/v1/completions", None, {"Content-Length": str(9 << 20), "Expect": "100-continue"})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_client_that_stops_reading_is_aborted_and_told_so(server, monkeypatch):
    monkeypatch.setattr(process, "MAX_BACKLOG", 4000)
    connection = send(server, stream=True, logprobs=20)
    response = connection.getresponse()
    assert server.complete("another").choices[0].text == "another"
    eventually(lambda: server.engine.unfinished == 0)
    *_, error, done = response.read().decode().strip().split("\n\n")
    assert "behind in reading" in error
    assert done == "data: [DONE]"
    connection.close()


@pytest.mark.parametrize("seed", [FAILS, BREAKS_ADD])
def test_a_request_that_fails_in_the_engine_gets_a_500_and_the_next_is_served(server, seed):
    with pytest.raises(openai.InternalServerError):
        server.complete("abc", seed=seed, stream=True)
    assert server.complete("abc").choices[0].text == "abc"


def test_a_failure_in_an_open_stream_reaches_the_client_as_an_error(server):
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.complete("abc", seed=FAILS_LATE, max_tokens=99, stream=True, extra_body={"ignore_eos": True}))


def test_other_clients_are_served_while_a_chat_is_tokenized(server, monkeypatch):
    entered, release, encode_chat = threading.Event(), threading.Event(), Tokenizer.encode_chat

    def slowly(*arguments):
        entered.set()
        assert release.wait(30)
        return encode_chat(*arguments)

    monkeypatch.setattr(Tokenizer, "encode_chat", slowly)
    with ThreadPoolExecutor(1) as pool:
        chat = pool.submit(server.chat, "slow")
        assert entered.wait(30)
        assert server.complete("quick").choices[0].text == "quick"
        release.set()
        assert "slow" in chat.result().choices[0].message.content


def test_a_full_queue_answers_429_until_there_is_room(folder):
    with LiveServer(ScriptedEngine, folder, max_unfinished=3) as server:
        connection = send(server, prompt=["a", "b"], seed=STUCK)
        eventually(lambda: server.metric("vllm:num_requests_running") == 2)
        with pytest.raises(openai.RateLimitError) as caught:
            server.complete("x", n=2)
        assert caught.value.response.headers["retry-after"] == "1"
        assert len(server.complete("x").choices) == 1
        connection.close()
        eventually(server.is_idle)
        assert len(server.complete("x", n=3).choices) == 3


@pytest.mark.parametrize(
    ("form", "tokens"),
    [("exact", (901, 0, 0)), ("aqua", (141, 0, 760)), ("direct", (141, 760, 0)), ("adaptive", (141, 252, 508))],
)
def test_the_log_line_counts_tokens_by_the_form_that_they_are_read_in(server, caplog, monkeypatch, form, tokens):
    info = replace(scripted_engine.INFO, cache_mode=form, hot_length=300)
    monkeypatch.setattr(server.engine, "info", info)
    with caplog.at_level(logging.INFO, "aquaserve"):
        answer = server.complete([[5] * 299, [5] * 600], max_tokens=2)
        (line,) = eventually(lambda: [line for line in caplog.messages if answer.id in line])
    assert line.endswith("exact_tokens={} hot_tokens={} record_tokens={}".format(*tokens))


def test_a_grammar_that_fails_partway_is_the_clients_fault(server):
    with pytest.raises(openai.BadRequestError, match="Cannot enforce guided_regex: it proved too complex"):
        server.complete("x", seed=scripted_engine.TOO_COMPLEX, extra_body={"guided_regex": "x"})


def test_other_clients_are_served_while_grammars_wait_for_their_trial(server, monkeypatch):
    verdict, asked = Future(), []
    monkeypatch.setattr(GrammarTrial, "_try", lambda *_: verdict.result(60))
    monkeypatch.setattr(Constraint, "source", lambda *_: asked.append(1) or "unseen")
    body = {"prompt": "x", "guided_regex": "x"}
    with ThreadPoolExecutor(40) as pool:  # more than the server has threads
        waiting = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(40)]
        eventually(lambda: len(asked) == 80)
        assert server.complete("ab").choices[0].text == "ab"
        verdict.set_result("it is bad")
    assert {one.result().status_code for one in waiting} == {400}


def test_large_bodies_take_turns_within_a_budget_and_hold_up_no_small_one(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_HELD_BYTES", 3 * service.LARGE_BYTES)
    entered, release, parse = [], threading.Event(), CompletionBody.parse

    def slowly(raw, names):
        if len(raw) > service.LARGE_BYTES:
            entered.append(len(raw))
            assert release.wait(60)
        return parse(raw, names)

    monkeypatch.setattr(CompletionBody, "parse", slowly)
    body = {"prompt": "x", "unknown": "x" * service.LARGE_BYTES}
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(3)]
        try:
            refused = next(as_completed(replies, 60)).result()
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            eventually(lambda: entered)
            assert server.complete("small").choices[0].text == "small"
            assert len(entered) == 1
        finally:
            release.set()
    assert sorted(reply.result().status_code for reply in replies) == [200, 200, 429]
    assert server.http.post("/v1/completions", json=body).status_code == 200


@pytest.mark.parametrize("fault", [{"n": 0}, {"model": "other"}, {"top_p": 2}])
def test_a_refused_body_is_freed_without_a_collection(server, fault):
    body = json.dumps({"prompt": "x", "unknown": "x" * (1 << 20)} | fault).encode()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(8):
            assert server.http.post("/v1/completions", content=body).is_client_error
        assert tracemalloc.get_traced_memory()[0] < 4 << 20
    finally:
        tracemalloc.stop()
        gc.enable()
