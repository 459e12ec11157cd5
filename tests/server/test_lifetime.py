import os
import signal
import sys

import httpx
import openai
import pytest

from tests.server.live_server import LiveServer, eventually
from tests.server.scripted_engine import SLOW, ScriptedEngine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def endless(server):
    return server.complete("abc", max_tokens=300_000, seed=SLOW, stream=True, extra_body={"ignore_eos": True})


@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "was killed"), pytest.param(signal.SIGSTOP, "is frozen", marks=linux_only)]
)
def test_a_dead_or_frozen_engine_fails_requests_and_health_and_then_the_server(folder, fault, cause):
    with LiveServer(ScriptedEngine, folder) as server:
        assert server.http.get("/health").status_code == 200
        stream = endless(server)
        os.kill(server.engine.pid, fault)
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": "x"}).status_code == 503
        assert server.status.result(30) == 1
        with pytest.raises(ProcessLookupError):
            os.kill(server.engine.pid, 0)


def test_a_drain_refuses_new_requests_and_cuts_off_those_that_outlast_it(folder):
    with LiveServer(ScriptedEngine, folder, drain_seconds=0.5) as server:
        stream = endless(server)
        server.drain()

        def refuses():
            try:
                return not server.http.get("/health")
            except httpx.TransportError:
                return True

        eventually(refuses)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.status.result(30) == 0
