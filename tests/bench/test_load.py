import asyncio
import math
import random
import time
from itertools import pairwise
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest

from aquaserve.bench.load import Driver, Load, Stage
from aquaserve.bench.workloads import Turn, Users, repeated


class Server:
    """Takes the client's place."""

    def __init__(self, work):
        self.work, self.open, self.most = work, 0, 0

    async def send(self, call, reply):
        reply.sent, self.open = time.perf_counter(), self.open + 1
        self.most = max(self.most, self.open)
        await self.work()
        reply.end, self.open = time.perf_counter(), self.open - 1
        reply.times.append(reply.end)


def run(server, load, requests=math.inf, seconds=math.inf):
    users = Users(repeated([Turn(({"role": "user", "content": "Hello"},), 1)], random.Random(0)))
    return asyncio.run(Driver(server, users, True, requests, seconds, random.Random(0)).run(load))


def test_fixed_concurrency_keeps_that_many_open():
    stage = run(server := Server(lambda: asyncio.sleep(0.001)), Load(5), requests=23)
    assert (len(stage.replies), server.most) == (23, 5)


def test_arrivals_are_poisson_and_do_not_wait_for_replies():
    everyone = asyncio.Barrier(1000)
    stage = run(Server(everyone.wait), Load(rate=5000), requests=1000)
    gaps = [after.due - before.due for before, after in pairwise(stage.replies)]
    assert fmean(gaps) == pytest.approx(1 / 5000, rel=0.1) and stdev(gaps) == pytest.approx(1 / 5000, rel=0.15)
    assert all(reply.sent >= reply.due for reply in stage.replies)


def test_a_request_that_is_sent_late_is_timed_from_when_it_was_due():
    async def block_the_loop():
        time.sleep(0.02)

    stage = run(Server(block_the_loop), Load(rate=10_000), requests=10)
    assert stage.replies[-1].first_token > 0.19


@pytest.mark.parametrize("load", [Load(3), Load(rate=500)])
def test_a_stage_stops_sending_at_its_time_and_waits_for_every_reply(load):
    stage = run(Server(lambda: asyncio.sleep(0.1)), load, seconds=0.05)
    assert stage.seconds > 0.09 and all(reply.times for reply in stage.replies)
    assert len(stage.replies) <= (load.concurrency or 50)


def test_a_stage_is_named_for_the_load_that_it_applied():
    assert run(Server(lambda: asyncio.sleep(0.01)), Load(256), requests=6).applied == Load(6)
    assert run(Server(lambda: asyncio.sleep(0)), Load(rate=50), requests=1).applied == Load(1)

    async def block_the_loop():
        time.sleep(0.02)

    assert run(Server(block_the_loop), Load(rate=10_000), requests=5).applied.rate <= 50


@pytest.mark.parametrize(
    ("capacity", "requests", "users", "rates"),
    [(10, math.inf, [1, 4, 16, 64], [3, 5, 7, 9]), (0, math.inf, [1], []), (10, 6, [1, 4, 6], [1.8, 3, 4.2, 5.4])],
)
def test_a_sweep_adds_users_until_throughput_levels_off_and_then_offers_shares_of_it(capacity, requests, users, rates):
    class Modelled(Driver):
        async def run(self, load):
            return Stage(load, 0, 1, 0, [SimpleNamespace(error=None)] * min(load.concurrency or 0, capacity))

    async def main():
        return [stage.load async for stage in Modelled(None, None, True, requests, 1, None).sweep()]

    assert asyncio.run(main()) == [*map(Load, users), *(Load(rate=pytest.approx(rate)) for rate in rates)]
