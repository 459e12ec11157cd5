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
NOT_TIMED = {"linear", "scratch", "states", "adjust_logits", "sample"}  # those that are kernels are, in whole steps


@pytest.mark.long
def test_the_rehearsal_checks_and_times_everything(tmp_path):
    command = [sys.executable, SCRIPT, "--rehearse", "--json", tmp_path / "results.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert all(row["passed"] and row["name"] in done.stdout for row in rows)
    far = " ".join(row["name"] for row in rows if row["name"].startswith("past 2³¹"))
    ratios = [row for row in rows if "times torch's" in row["name"]]
    assert [row["found"] for row in ratios] == [
        ratios[0]["baseline_seconds"] / ratios[0]["seconds"],
        *(row["seconds"] / row["baseline_seconds"] for row in ratios[1:]),
    ]
    assert len(ratios) == 3
    assert sum("× exact's" in row["note"] for row in rows) == 3 * 3
    timed = {row["name"].split(",")[0] for row in rows if row["baseline_seconds"] and row not in ratios}
    kernels = Backend.__abstractmethods__ - NOT_TIMED | {"attend_decodes"}
    assert timed == kernels | {"linear", "rotate", "expert layer"}
    assert {kernel for kernel in kernels if kernel not in far} == {"prune", "rms_norm"}  # they read no large tensor
    assert {
        "engine, exact: decode",
        "engine, aqua: decode",
        "engine, adaptive: decode",
        "calibration, 2 layers: peak GiB",
    } <= {row["name"] for row in rows if row["limit"]}
    assert "adaptive, 2 × 9 tokens, arriving: step" in {row["name"] for row in rows}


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
    from gpu.table import Row

    yield Row("before the hang")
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
    rows = run_jobs([(job.__name__, job) for job in (raises, dies, gives_nan)], 1, time.monotonic() + 60)
    outcomes = {"before the error": True, "raises": False, "dies": False, "NaN": False, "good": True}
    outcomes["too low"] = False
    assert [(row.name, row.passed) for row in rows] == list(outcomes.items())


def test_a_row_arrives_before_its_job_ends_and_the_deadline_fails_all_that_is_left(run_jobs):
    list(run_jobs([("starts the server of processes", gives_nan)], 1, time.monotonic() + 60))
    rows = run_jobs([("hangs", hangs), ("late", gives_nan)], 1, deadline := time.monotonic() + 3)
    assert next(rows).name == "before the hang" and time.monotonic() < deadline
    notes = ["it did not end in time", "the deadline came before it began"]
    assert [row.note for row in rows if not row.passed] == notes
