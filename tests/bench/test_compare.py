"""benchmarks/compare.py, whose table the docs quote."""

import asyncio
import importlib
import json
from argparse import Namespace
from pathlib import Path

import pytest

from tests.bench.fake_server import answer, serving


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("compare")
    monkeypatch.setattr(module, "SETTLE_SECONDS", 0)
    return module


def run(compare, output, workloads, **faults):
    order = []

    def server(label, **settings):
        async def reply(request, body):
            order.append(label)
            return await answer(request, body, pause=0.001, **(settings if order.count(label) > 1 else {}))

        return serving(reply)

    async def main():
        async with server("a") as (a, to_a), server("b", **faults) as (b, to_b):
            flags = Namespace(server=[("a", a), ("b", b)], aside=[], workloads=workloads, rounds=2, seed=0)
            flags.output = output
            return await compare.compare(flags), to_a[1:], to_b[1:], order[2:]

    return *asyncio.run(main()), json.loads(Path(f"{output}.json").read_text())


def test_servers_get_the_same_prompts_in_alternating_order_and_runs_add_to_the_table(compare, tmp_path):
    status, to_a, to_b, order, _ = run(compare, tmp_path / "t", ["one", "prefill", "sixteen", "turns"])
    assert status == 0 and order[:8] == list("abbaabba")
    assert sorted(map(json.dumps, to_a)) == sorted(map(json.dumps, to_b))
    assert [len(body["prompt"]) for body in to_a] == [128] * 2 + [2048] * 2 + [512] * 32 + sorted(
        [2000, 2032, 2064] * 16
    )
    assert len({tuple(body["prompt"][:8]) for body in to_a}) == 2 + 2 + 32 + 16
    *_, rows = run(compare, tmp_path / "t", ["one"])
    assert len(rows) == 5 == (tmp_path / "t.md").read_text().count("×")


@pytest.mark.parametrize(("fault", "cause"), [({"outputs": 5}, "usage says 128 and 5"), ({"cached": 64}, "cached")])
def test_a_server_that_does_less_work_gets_no_figure(compare, tmp_path, fault, cause):
    status, *_, (row,) = run(compare, tmp_path / "t", ["one"], **fault)
    assert status == 1 and row["ratio"] is None and cause in row["servers"]["b"]["error"]
    assert "failed (b)" in (tmp_path / "t.md").read_text()


def test_the_ratio_is_of_medians_to_the_best_peer_that_is_not_set_aside(compare):
    def server(*rates, aside=False):
        return {"aside": aside, "error": None, "rounds": [{"tokens_per_second": rate} for rate in rates]}

    servers = {"ours": server(1, 30, 31), "a": server(10, 10, 99), "b": server(20), "q8": server(90, aside=True)}
    compare.judge(row := {"servers": servers})
    assert (row["best_peer"], row["ratio"]) == ("b", 1.5)
