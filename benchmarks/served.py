"""`aquaserve serve` in a process of its own, for the scripts that check it from outside."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

NAME = "served"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def samples(url: str) -> list[Sample]:
    with _DIRECT.open(f"{url}/metrics", timeout=60) as reply:
        return [sample for family in text_string_to_metric_families(reply.read().decode()) for sample in family.samples]


@dataclass(frozen=True)
class Server:
    url: str
    http: psutil.Process
    engine: psutil.Process
    log: Path

    def metric(self, name: str) -> float:
        return sum(sample.value for sample in samples(self.url) if sample.name == name)


@contextlib.contextmanager
def served(*arguments: str) -> Iterator[Server]:
    command = [str(Path(sys.executable).with_name("aquaserve")), "serve", *arguments]
    command += ["--host", "127.0.0.1", "--port", "0", "--drain-seconds", "0", "--served-model-name", NAME]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            log = Path(file.name)
            while not (found := re.search(r"Serving \S+ at (\S+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.2)
            http = psutil.Process(process.pid)
            yield Server(found[1], http, http.children()[0], log)
        finally:
            process.terminate()


class Verdicts:
    def __init__(self) -> None:
        self.missed = False

    def check(self, met: bool, finding: str) -> None:
        self.missed |= not met
        print(f"{'ok    ' if met else 'MISSED'} {finding}", flush=True)
