import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from aquaserve.engine import client as process
from aquaserve.engine.client import ClientTooSlow, EngineClient, EngineUnavailable
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.worker.request import SamplingParams
from tests.server import scripted_engine as script

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or a parent-death signal")


def run(scenario, load=script.ScriptedEngine, stall_seconds=60):
    async def main():
        assert await engine.connect() == script.INFO
        try:
            await asyncio.wait_for(scenario(engine), 60)
        finally:
            engine.stop("The test is over.")

    with EngineClient(load, stall_seconds) as engine:
        asyncio.run(main())


def submit(engine, prompt=(5, 6), **fields):
    return engine.submit([(prompt, SamplingParams(**fields))])


async def outputs_of(job):
    outputs = []
    while sum(bool(output.finish) for output in outputs) < len(job.ids):
        outputs += [output for _, output in await job.read()]
    return outputs


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_each_job_reads_its_own_outputs_in_order():
    async def scenario(engine):
        pair = engine.submit([((5, 6), SamplingParams()), ((7,), SamplingParams())])
        single = submit(engine, (8, 9), max_tokens=1)
        assert [(output.token, output.finish) for output in await outputs_of(single)] == [(8, "length")]
        outputs = await outputs_of(pair)
        tokens = [[output.token for output in outputs if output.id == id] for id in pair.ids]
        assert tokens == [[5, 6, script.EOS], [7, script.EOS]]
        assert engine.unfinished == engine.stats.running == 0

    run(scenario)


def test_messages_far_larger_than_the_socket_cross_both_ways_at_once():
    async def scenario(engine):
        prompts = [tuple(range(start, start + 30_000)) for start in range(3, 9)]
        jobs = [submit(engine, prompt, max_tokens=2, prompt_logprobs=0) for prompt in prompts]
        time.sleep(0.3)  # neither direction is served, so both fill up
        for job, prompt in zip(jobs, prompts, strict=True):
            first, second = await outputs_of(job)
            assert (first.token, second.token, len(first.prompt_logprobs)) == (*prompt[:2], len(prompt) - 1)

    run(scenario)


def test_the_engine_keeps_stepping_while_the_parent_reads_nothing(capfd):
    async def scenario(engine):
        submit(engine, (5,) * 50_000, max_tokens=1, prompt_logprobs=0)
        submit(engine, seed=script.STUCK)
        time.sleep(0.5)  # the first job's scores fill the socket
        submit(engine, seed=script.WARNS)
        log, deadline = "", time.monotonic() + 30
        while "WARNING engine: The kernels are slow." not in log:
            assert time.monotonic() < deadline
            time.sleep(0.01)
            log += capfd.readouterr().err

    run(scenario)


def test_an_aborted_request_leaves_the_engine():
    async def scenario(engine):
        job = submit(engine, seed=script.STUCK)
        await until(lambda: engine.stats.running == 1)
        engine.abort([*job.ids, 12345])
        assert engine.unfinished == 0
        await until(lambda: engine.stats.running == 0)

    run(scenario)


def test_a_request_that_is_refused_or_breaks_add_fails_alone():
    async def scenario(engine):
        refused, broken, good = (submit(engine, seed=seed) for seed in (script.REFUSED, script.BREAKS_ADD, 0))
        with pytest.raises(InvalidRequest, match="never fit") as caught:
            await refused.read()
        assert caught.value.param == "prompt"
        assert [output.finish for output in await outputs_of(broken)] == ["error"]
        assert len(await outputs_of(good)) == 3

    run(scenario)


def test_a_job_is_aborted_when_its_client_lags_and_not_when_its_reader_does(monkeypatch):
    monkeypatch.setattr(process, "MAX_BACKLOG", 50)

    async def scenario(engine):
        job = submit(engine, max_tokens=200, ignore_eos=True)
        await until(lambda: engine.unfinished == 0)
        assert len(await job.read()) == 200
        job = submit(engine, max_tokens=10**9, ignore_eos=True)
        with job.waiting_on_client():
            await until(lambda: engine.unfinished == engine.stats.running == 0)
        with pytest.raises(ClientTooSlow):
            await job.read()

    run(scenario)


@pytest.mark.parametrize(("seed", "cause"), [(script.BREAKS_STEP, "status 1"), (script.FREEZES, "no progress")])
def test_a_crash_or_a_hang_fails_every_job_and_every_later_one(seed, cause):
    async def scenario(engine):
        for job in [submit(engine, seed=script.STUCK), submit(engine, seed=seed)]:
            with pytest.raises(EngineUnavailable, match=cause):
                await job.read()
        with pytest.raises(EngineUnavailable, match=cause):
            submit(engine)

    run(scenario, stall_seconds=1.5)


def test_a_hang_is_noticed_after_its_clients_have_left():
    async def scenario(engine):
        os.kill(engine.pid, signal.SIGSTOP)
        engine.abort(submit(engine).ids)
        await engine.stopped.wait()
        assert "no progress" in engine.failure

    run(scenario, stall_seconds=0.2)


@linux_only
def test_a_frozen_engine_is_told_from_a_long_step_well_before_the_stall_limit(monkeypatch):
    monkeypatch.setattr(process, "FROZEN_SECONDS", 0.7)

    async def scenario(engine):
        for seed in (script.SLEEPS, script.HOGS_THE_GIL):
            assert len(await outputs_of(submit(engine, seed=seed))) == 3
        with pytest.raises(EngineUnavailable, match="is frozen"):
            await submit(engine, seed=script.DEADLOCKS).read()

    run(scenario, stall_seconds=600)


@linux_only
def test_an_engine_that_freezes_while_idle_is_noticed_before_any_request(monkeypatch):
    monkeypatch.setattr(process, "FROZEN_SECONDS", 0.7)

    async def scenario(engine):
        await asyncio.sleep(1.5)
        assert engine.failure is None
        os.kill(engine.pid, signal.SIGSTOP)
        await engine.stopped.wait()
        assert "is frozen" in engine.failure

    run(scenario)


def test_neither_idling_nor_a_long_prefill_is_a_hang():
    async def scenario(engine):
        await asyncio.sleep(1.5)
        submit(engine, seed=script.STUCK)
        await asyncio.sleep(1.5)
        assert engine.failure is None

    run(scenario, stall_seconds=1)


@linux_only
def test_an_idle_engine_sleeps_and_ignores_the_signals_that_drain_its_parent():
    async def scenario(engine):
        def states():
            return {path.read_text().rpartition(") ")[2][0] for path in Path(f"/proc/{engine.pid}/task").glob("*/stat")}

        os.kill(engine.pid, signal.SIGTERM)
        os.kill(engine.pid, signal.SIGINT)
        assert len(await outputs_of(submit(engine))) == 3
        await until(lambda: all(states() == {"S"} for _ in range(100)))

    run(scenario)


@pytest.mark.parametrize(
    ("load", "line", "traceback"),
    [
        (script.refuse_to_load, "The architecture Mamba is not supported.", False),
        (script.crash_on_load, "The engine exited with status 1.", True),
    ],
)
def test_a_failure_to_load_crosses_as_one_line_and_only_a_bug_shows_a_traceback(load, line, traceback, capfd):
    with pytest.raises(UserError) as caught:
        run(None, load)
    assert str(caught.value) == line
    assert ("Traceback" in capfd.readouterr().err) == traceback


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=linux_only)])
def test_the_engine_does_not_outlive_a_killed_parent(frozen, pytestconfig):
    source = (
        "import time; from aquaserve.engine.client import EngineClient; "
        "from tests.server.scripted_engine import never_load; engine = EngineClient(never_load, 60); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", source], cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as parent:
        engine = int(parent.stdout.readline().removeprefix(b"loading"))
        if frozen:
            os.kill(engine, signal.SIGSTOP)
        parent.kill()
        try:
            assert parent.communicate(timeout=20)[0] == b""  # the pipe ends only when the engine lets go of it too
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.kill(engine, signal.SIGKILL)
            raise
