"""Schedules the requests: by a fixed number of users, at Poisson arrivals, or in a sweep of both."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import accumulate

from tqdm import tqdm

from aquaserve.bench.client import Call, Client, Reply
from aquaserve.bench.workloads import Turn, Users

SWEEP_USERS = (1, 4, 16, 64, 256)
SWEEP_GAIN = 1.1  # more users are tried while throughput grows by this much
SWEEP_SHARES = (0.3, 0.5, 0.7, 0.9)  # of the best throughput, as arrival rates


@dataclass(frozen=True)
class Load:
    """The load of one stage: either a number of concurrent users, or a Poisson arrival rate."""

    concurrency: int | None = None
    rate: float | None = None  # requests a second

    def __str__(self) -> str:
        return f"{self.concurrency} at once" if self.concurrency else f"{self.rate:.3g} a second"


@dataclass(frozen=True)
class Stage:
    """The replies and the timing of one part of a run, at one load."""

    load: Load
    start: float
    seconds: float  # until its last reply ended
    cpu_seconds: float  # the load tester's own
    replies: list[Reply]

    @property
    def applied(self) -> Load:
        """The load that the server really met, which a stage of few requests can leave far from the one asked for."""
        if self.load.concurrency or len(self.replies) < 2:
            changes = sorted(change for reply in self.replies for change in ((reply.sent, 1), (reply.end, -1)))
            return Load(max(1, *accumulate(step for _, step in changes)))
        times = [reply.sent for reply in self.replies]
        return Load(rate=(len(times) - 1) / max(max(times) - min(times), 1e-9))

    @property
    def throughput(self) -> float:
        return sum(not reply.error for reply in self.replies) / self.seconds


def as_call(turn: Turn, chat: bool) -> Call:
    if chat:
        return Call(turn.messages, turn.max_tokens)
    return Call("\n\n".join(message["content"] for message in turn.messages), turn.max_tokens)


@dataclass(frozen=True)
class Driver:
    """Runs stages. Each stops sending at either limit, then waits for every reply, so that the slowest count."""

    client: Client
    users: Users
    chat: bool
    requests: float  # either may be infinite
    seconds: float
    rng: random.Random

    async def run(self, load: Load) -> Stage:
        replies: list[Reply] = []
        total = self.requests if self.requests < float("inf") else None
        bar = tqdm(desc=str(load), total=total, unit=" requests", leave=False, mininterval=0.5, disable=None)
        start, cpu, failed = time.perf_counter(), time.process_time(), 0

        def admits(due: float) -> bool:
            return not replies or (len(replies) < self.requests and due < start + self.seconds)

        async def send(reply: Reply) -> None:
            nonlocal failed
            conversation = self.users.take()
            if load.concurrency:
                reply.due = time.perf_counter()  # a user's request is due once it is written
            await self.client.send(as_call(conversation[0], self.chat), reply)
            if reply.error:
                failed += 1
                bar.set_postfix_str(f"{failed} failed", refresh=False)
            else:
                self.users.answer(conversation, "".join(reply.pieces))
            reply.pieces.clear()
            bar.update()

        async def user() -> None:
            while admits(time.perf_counter()):
                replies.append(reply := Reply())
                await send(reply)
                if reply.error:
                    await asyncio.sleep(0.1)  # or a server that refuses at once is flooded

        with bar:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(load.concurrency or 0):
                    tasks.create_task(user())
                # Arrivals keep to their schedule, and are timed from it, however late the server or this loop runs.
                due = start
                while load.rate and admits(due):
                    await asyncio.sleep(0)
                    while (early := due - time.perf_counter()) > 0:
                        await asyncio.sleep(max(early, 0.001))
                    replies.append(reply := Reply(due))
                    tasks.create_task(send(reply))
                    due += self.rng.expovariate(load.rate)
        return Stage(load, start, max(reply.end for reply in replies) - start, time.process_time() - cpu, replies)

    async def each(self, loads: list[Load]) -> AsyncIterator[Stage]:
        for load in loads:
            yield await self.run(load)

    async def sweep(self) -> AsyncIterator[Stage]:
        """Adds users until throughput levels off or each has one request, and then offers shares of that throughput."""
        best = 0.0
        for concurrency in SWEEP_USERS:
            yield (stage := await self.run(Load(int(min(concurrency, self.requests)))))
            grew, best = stage.throughput > best * SWEEP_GAIN, max(best, stage.throughput)
            if not grew or concurrency >= self.requests:
                break
        for share in SWEEP_SHARES if best else ():
            yield await self.run(Load(rate=share * best))
