import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from aquaserve.kernels.backend import Backend

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "gpu_check.py"
NOT_KERNELS = {"activation_dtype", "pack", "embed", "linear", "pack_code", "pack_hot_code", "scratch", "read_state"}


def test_the_rehearsal_checks_and_times_everything(tmp_path):
    parts = [f"--only={part}" for part in ("checks", "timings", "models", "stream", "pool-128k")]  # pool-32k is alike
    command = [sys.executable, SCRIPT, "--rehearse", "--json", tmp_path / "results.json", *parts]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert all(row["passed"] and row["name"] in done.stdout for row in rows)
    far = " ".join(row["name"] for row in rows if row["name"].startswith("past 2³¹"))
    targets = [row for row in rows if row["name"].startswith("target")]
    assert [row["found"] for row in targets] == [
        targets[0]["baseline_seconds"] / targets[0]["seconds"],
        *(row["seconds"] / row["baseline_seconds"] for row in targets[1:]),
    ]
    assert len(targets) == 3
    assert sum("× exact's" in row["note"] for row in rows) == 3 * 3
    timed = {row["name"].split(",")[0] for row in rows if row["baseline_seconds"] and row not in targets}
    kernels = Backend.__abstractmethods__ - NOT_KERNELS
    assert timed == kernels | {"gate", "rotate", "expert layer"}
    assert [kernel for kernel in kernels if kernel not in far] == ["rms_norm"]
    assert {
        "engine, exact: decode",
        "engine, aqua: decode",
        "engine, adaptive: decode",
        "calibration, 2 layers: peak GiB",
    } <= {row["name"] for row in rows if row["limit"]}


def test_without_a_gpu_it_says_so_and_fails():
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode != 0
    assert "torch sees no GPU" in done.stderr


def raises():
    from gpu.table import Row

    yield Row("before the error", 0, 0)
    raise ValueError("wrong")


def dies():
    os._exit(3)


def hangs():
    time.sleep(600)


def gives_nan():
    from gpu.table import Row

    return [Row("NaN", math.nan, 1), Row("good", 0.5, 1), Row("too low", 0.5, 1, at_least=True)]


@pytest.fixture
def run_jobs(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    from gpu.jobs import run_jobs

    return run_jobs


def test_a_job_that_raises_or_dies_fails_alone(run_jobs):
    rows = run_jobs([(job.__name__, job) for job in (raises, dies, gives_nan)], 1)
    outcomes = {"before the error": True, "raises": False, "dies": False, "NaN": False, "good": True}
    outcomes["too low"] = False
    assert [(row.name, row.passed) for row in rows] == list(outcomes.items())


def test_a_job_that_hangs_is_ended(run_jobs):
    (row,) = run_jobs([("hangs", hangs)], 1, seconds=0.5)
    assert not row.passed
    assert "did not end" in row.note
