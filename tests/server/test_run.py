import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from aquaserve.config.settings import ServerConfig
from aquaserve.server.http.listener import listen
from aquaserve.server.run import serve
from aquaserve.system.errors import UserError
from tests.server.live_server import config_for
from tests.server.scripted_engine import SLOW, refuse_to_load

SERVE = """
import logging, pathlib, sys
from aquaserve.cli import main, serve
from aquaserve.config.settings import Config, ModelConfig, ServerConfig
from aquaserve.server import run
from tests.server import scripted_engine

assert not {"torch", "transformers", "fastapi"} & sys.modules.keys(), "the engine would start late"
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
load, folder = getattr(scripted_engine, sys.argv[1]), pathlib.Path(sys.argv[2])
serve.run = lambda _: run.serve(load, Config(ModelConfig("tiny", folder=folder), server=ServerConfig(port=0)))
sys.exit(main.main(["serve", "tiny"]))
"""


@contextlib.contextmanager
def launch(load, folder, root):
    command = [sys.executable, "-c", SERVE, load, folder]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_sigterm_lets_a_running_request_finish_and_exits_with_0(folder, pytestconfig):
    with launch("ScriptedEngine", folder, pytestconfig.rootpath) as process:
        assert process.stdout.readline() == "A scripted engine\n"
        url = re.fullmatch(r"Serving tiny at (http://127\.0\.0\.1:\d+/v1)\n", process.stdout.readline())[1]
        body = {"prompt": "abc", "max_tokens": 100, "ignore_eos": True, "seed": SLOW, "stream": True}
        with httpx.stream("POST", f"{url}/completions", json=body, timeout=60, trust_env=False) as response:
            process.terminate()
            events = [line for line in response.iter_lines() if line]
        assert len(events) == 101
        assert '"finish_reason":"length"' in events[-2]
        log, _ = process.communicate(timeout=30)  # the engine holds this pipe too, so it has ended as well
        assert process.returncode == 0
        assert "Traceback" not in log


def test_sigterm_during_start_up_ends_both_processes_quietly(folder, pytestconfig):
    with launch("never_load", folder, pytestconfig.rootpath) as process:
        engine = int(process.stdout.readline().removeprefix("loading"))
        process.send_signal(signal.SIGTERM)
        log, _ = process.communicate(timeout=50)
        assert (process.returncode, log) == (0, "")
        with pytest.raises(ProcessLookupError):
            os.kill(engine, 0)


def test_an_engine_that_refuses_to_load_raises_its_one_line(folder):
    with pytest.raises(UserError, match=r"^The architecture Mamba is not supported\.$"):
        serve(refuse_to_load, config_for(folder))


def test_a_port_that_is_taken_is_refused_by_name_until_it_is_free():
    with socket.create_server(("127.0.0.1", 0)) as other:
        config = ServerConfig(port=other.getsockname()[1])
        with pytest.raises(UserError, match=f"port {config.port}: address already in use"):
            listen(config).close()
    listen(config).close()
    listen(config).close()


@pytest.mark.parametrize(("address", "cause"), [({"port": 70000}, "0 to 65535"), ({"host": "a..b"}, "not known")])
def test_an_impossible_address_is_refused_with_the_cause(address, cause):
    with pytest.raises(UserError, match=cause):
        listen(ServerConfig(**address))
