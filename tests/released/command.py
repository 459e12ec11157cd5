"""Runs the `aquaserve` command: in this process, which saves importing torch again, or as a server."""

import contextlib
import io
import logging
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
CONSOLE_SCRIPT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["aquaserve"]
START_SECONDS = 300


def attempt(*words, variables=None):
    """Calls the console script's function, and returns its exit status, stdout and stderr."""
    logger, out, err = logging.getLogger("aquaserve"), io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as restore:
        restore.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        restore.callback(logger.setLevel, logger.level)
        restore.enter_context(mock.patch.dict(os.environ, _as_strings(variables)))
        restore.enter_context(mock.patch.object(sys, "argv", ["aquaserve", *map(str, words)]))
        restore.enter_context(contextlib.redirect_stdout(out))
        restore.enter_context(contextlib.redirect_stderr(err))
        try:
            status = pkgutil.resolve_name(CONSOLE_SCRIPT)()
        except SystemExit as stop:
            status = stop.code
    return status or 0, out.getvalue(), err.getvalue()


def run(*words, variables=None):
    """Returns the stdout of a command that must succeed."""
    status, out, err = attempt(*words, variables=variables)
    assert status == 0, err
    return out


def variable_of(flag):
    return "AQUASERVE_" + flag.removeprefix("--").replace("-", "_").upper()


def run_with_flags(*words, settings):
    """`settings` maps a flag to its value, to a list of values, or to True if it is a switch."""
    for flag, value in settings.items():
        words += (flag, *value) if isinstance(value, list) else (flag,) if value is True else (flag, value)
    return run(*words)


def run_with_variables(*words, settings):
    """As `run_with_flags`, with each flag given as its variable."""
    return run(*words, variables={variable_of(flag): value for flag, value in settings.items()})


def _as_strings(variables):
    return {
        name: " ".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in (variables or {}).items()
    }


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    url: str
    http: httpx.Client

    def post(self, route, **fields):
        """Returns the JSON of a request that must succeed."""
        response = self.http.post(route, json=fields)
        assert response.status_code == 200, response.text
        return response.json()

    def metrics(self):
        return list(text_string_to_metric_families(self.http.get("/metrics").text))

    def samples(self, name, **labels):
        found = (sample for family in self.metrics() for sample in family.samples)
        return [sample for sample in found if sample.name == name and labels.items() <= sample.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))


@contextlib.contextmanager
def serving(*words, variables=None, key=None, python=sys.executable, cwd=ROOT):
    """Runs `python -m aquaserve serve`, which must exit with 0 on SIGTERM. Requests carry `key`."""
    command = [python, "-m", "aquaserve", "serve", *map(str, words)]
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | _as_strings(variables)
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=cwd) as process,
    ):
        try:
            url = _wait_for_url(process, Path(log.name))
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield Server(process, url, http)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
        assert process.returncode == 0, Path(log.name).read_text(errors="replace")


def _wait_for_url(process, log):
    deadline = time.monotonic() + START_SECONDS
    while not (found := re.search(r"Serving .* at (http://\S+)/v1", written := log.read_text(errors="replace"))):
        assert process.poll() is None and time.monotonic() < deadline, written
        time.sleep(0.05)
    return found[1]
