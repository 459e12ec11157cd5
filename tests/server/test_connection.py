import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from aquaserve.server.http import web_server
from tests.server.live_server import LiveServer, eventually
from tests.server.scripted_engine import SLOW, ScriptedEngine


@pytest.fixture(scope="module")
def impatient(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(web_server, "IDLE_SECONDS", 0.5)
        server = LiveServer(ScriptedEngine, folder)
    with server:
        yield server


def connect(server):
    url = urlsplit(server.url)
    return socket.create_connection((url.hostname, url.port), timeout=10)


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nHo"], ids=["nothing", "half a head"])
def test_a_connection_that_falls_silent_before_its_request_is_closed(impatient, sent):
    with connect(impatient) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_a_connection_that_falls_silent_in_a_refused_upload_is_closed(impatient):
    with connect(impatient) as connection:
        connection.sendall(b"POST /nowhere HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n")
        response = HTTPResponse(connection)
        response.begin()
        assert b"Not Found" in response.read()
        connection.sendall(b"more")
        assert connection.recv(1) == b""


def test_a_connection_that_waits_for_its_answer_is_not_idle(impatient):
    answer = impatient.complete("abc", max_tokens=100, seed=SLOW, extra_body={"ignore_eos": True})
    assert answer.usage.completion_tokens == 100


def test_a_connection_is_kept_alive_for_two_minutes(server):
    assert server.http.get("/health").status_code == 200

    def timers():
        connections = list(server._server._uvicorn.server_state.connections)
        return [timer for connection in connections if (timer := connection.timeout_keep_alive_task)]

    (timer,) = eventually(timers)
    assert 60 < timer.when() - server._loop.time() <= 120.01
