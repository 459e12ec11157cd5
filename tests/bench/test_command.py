"""`aquaserve bench` against the real HTTP server, on the scripted engine."""

import argparse
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from aquaserve.bench.report import page
from aquaserve.cli import bench
from aquaserve.system.errors import UserError
from tests.server import conftest

server = conftest.server  # a fixture


@pytest.fixture
def run(server, tmp_path):
    def run(flags, *more, status=0):
        bench.add_arguments(parser := argparse.ArgumentParser())
        usual = ["--url", server.url, "--output", str(tmp_path / "run"), "--output-tokens", "5", "--seed", "0"]
        assert bench.run(parser.parse_args([*usual, *flags.split(), *map(str, more)])) == status
        return json.loads((tmp_path / "run.json").read_text())

    return run


@pytest.mark.parametrize("workload", ["chat", "documents", "shared-prefix", "turns"])
@pytest.mark.parametrize("load", ["--concurrency 2", "--rate 200 --endpoint completions"])
def test_each_workload_runs_under_each_load(run, workload, load):
    (stage,) = run(f"--workload {workload} {load} --requests 4")["stages"]
    assert (stage["sent"], stage["failed"], stage["output_tokens"]) == (4, 0, 20)


def test_its_counts_are_the_servers_own(run, server):
    before = server.metric("vllm:generation_tokens_total")
    stages = run("--concurrency 1 3 --requests 6 --spread 50%")["stages"]
    trials = 2 * 2
    assert server.metric("vllm:generation_tokens_total") - before == sum(s["output_tokens"] for s in stages) + trials


def test_prompts_are_near_their_length_by_estimate_and_nearer_with_a_tokenizer(run, folder):
    flags = "--endpoint completions --input-tokens 2000 --concurrency 1 --requests 5"
    for found, slack in ((run(flags), 100), (run(flags, "--tokenizer", folder), 12)):
        assert all(abs(one["prompt_tokens"] - 2000) <= slack for one in found["stages"][0]["requests"])


def test_a_users_own_prompts_are_sent(run, tmp_path):
    (tmp_path / "own.jsonl").write_text('{"prompt": "Why?", "max_tokens": 3}\n{"prompt": "How?"}')
    (stage,) = run("--concurrency 1 --requests 3 --prompts", tmp_path / "own.jsonl")["stages"]
    assert [one["output_tokens"] for one in stage["requests"]] == [3, 5, 3]
    with pytest.raises(UserError, match="--turns has no effect"):
        run("--turns 2 --prompts", tmp_path / "own.jsonl")


def test_refused_requests_are_reported_with_the_servers_reason(run, tmp_path, caplog):
    (stage,) = run("--output-tokens 500000 --concurrency 1 --requests 2", status=1)["stages"]
    assert (stage["failed"], stage["goodput"], stage["first_token"]) == (2, 0, None)
    assert "maximum context length" in caplog.text and "maximum context length" in (tmp_path / "run.html").read_text()


def test_the_page_has_plots_needs_no_other_file_and_keeps_text_as_text(run):
    found = run("--sweep --duration 0.05 --input-tokens 8 --requests 4 --api-key hush")
    assert found["stages"][0]["concurrency"] == 1 and found["stages"][-1]["rate"] and "hush" not in json.dumps(found)
    found["model"] = found["stages"][0]["name"] = "<script>"
    found["stages"][0]["errors"] = {"<script>": 1}
    html = page(found)
    assert not re.search(r"<script|src=|href=|url\(", html)
    plots = [ElementTree.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", html, re.DOTALL)]
    dots = [dot.attrib for plot in plots for dot in plot.iter("circle")]
    assert len(plots) >= 3 and all(0 <= float(dot["cx"]) <= 400 and 0 <= float(dot["cy"]) <= 220 for dot in dots)
    labels = [text.text for plot in plots for text in plot.iter("text") if text.get("class") == "load"]
    assert "×1" in labels and any(label.endswith("/s") for label in labels) and "whole p99 ms" in html
    assert len(dots) >= sum(stage["sent"] for stage in found["stages"])


def test_it_imports_nothing_of_torch_or_the_server():
    script = "import sys, aquaserve.bench.report, aquaserve.bench.probe, aquaserve.bench.summary; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "aquaserve.bench.client" in modules
    assert not {"torch", "numpy", "aquaserve.server", "aquaserve.engine"} & set(modules)
