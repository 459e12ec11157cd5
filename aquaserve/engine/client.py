"""The engine in a process of its own, as an event loop sees it. No torch."""

import asyncio
import contextlib
import math
import pickle
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from aquaserve.engine.loop import LENGTH, PING, Loader, Order, Report, frame
from aquaserve.system.children import start_child
from aquaserve.system.errors import UserError
from aquaserve.worker.request import EngineInfo, EngineOutput, EngineStats, Request, SamplingParams

if TYPE_CHECKING:
    from aquaserve.worker.grammar import GrammarVocabulary

MAX_BACKLOG = 16384  # outputs that may arrive for a job while its reader waits on a client
FROZEN_SECONDS = 5  # without an answer to a ping, or a thread that is trying to run
_WATCHDOG_TICKS = 10


class EngineUnavailable(Exception):
    """The engine died, hung or was shut down."""


class ClientTooSlow(Exception):
    """A job's client fell more than MAX_BACKLOG outputs behind."""


class RequestBatch:
    """Requests that were submitted together and are read together. Their ids are `ids`, in order."""

    def __init__(self, engine: "EngineClient", ids: range) -> None:
        self.ids = ids
        self._engine = engine
        self._unread: list[tuple[float, EngineOutput]] = []
        self._room = math.inf
        self._error: Exception | None = None
        self._news = asyncio.Event()

    async def read(self) -> list[tuple[float, EngineOutput]]:
        """Waits for outputs, and gives each with its time of arrival. A failed job raises once they run out."""
        while not self._unread:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        unread, self._unread = self._unread, []
        return unread

    @contextlib.contextmanager
    def waiting_on_client(self) -> Iterator[None]:
        """Bounds the backlog. Only here, so that a client isn't blamed for the time that its reader takes."""
        self._room = MAX_BACKLOG
        try:
            yield
        finally:
            self._room = math.inf

    def fail(self, error: Exception) -> None:
        """Aborts what is unfinished, and hands the reader this error unless it has one already."""
        self._error = self._error or error
        self._engine.abort(self.ids)
        self._news.set()

    def _deliver(self, arrival: float, output: EngineOutput) -> None:
        self._unread.append((arrival, output))
        self._news.set()
        self._room -= 1
        if self._room < 0:
            self._unread.clear()
            self.fail(ClientTooSlow(f"The client fell more than {MAX_BACKLOG} tokens behind in reading."))


class EngineClient(asyncio.Protocol):
    """Starts the child at once, so that it loads while the caller does other work; `connect` waits for it.

    On Linux the child is killed when the thread that made this object ends, however it ends.
    """

    def __init__(self, load: Loader, stall_seconds: float) -> None:
        self.stats = EngineStats()
        self.failure: str | None = None  # why the engine is gone
        self.stopped = asyncio.Event()
        self._stall_seconds = stall_seconds
        self._jobs: dict[int, RequestBatch] = {}  # by the id of each unfinished request
        self._next_id = 0
        self._orders = 0
        self._lexicon: GrammarVocabulary | None = None
        self._idle = True  # the engine has taken every order and has nothing to do, so silence is no fault
        self._silent_ticks = 0  # without a step
        self._lifeless_ticks = 0  # without any sign of life
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = start_child(
                "aquaserve.engine.loop",
                [str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent, also before the child has set its handlers
            )
        self._socket.sendall(frame(load))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver can't be reaped
            self._child.wait(10)

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def unfinished(self) -> int:
        return len(self._jobs)

    async def connect(self) -> EngineInfo:
        """Waits until the engine has loaded. Raises UserError if it doesn't."""
        loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[EngineInfo] = loop.create_future()
        await loop.create_unix_connection(lambda: self, sock=self._socket)
        info = await self._loaded
        self._watch()
        self._ping()
        return info

    def share(self, lexicon: "GrammarVocabulary | None") -> None:
        """Sends it unless the engine has it. Doing so before any request spares the first grammar's the wait."""
        if lexicon and lexicon is not self._lexicon:
            self._lexicon = lexicon
            self._send(Order(lexicon=lexicon))

    def submit(self, work: Sequence[tuple[tuple[int, ...], SamplingParams]]) -> RequestBatch:
        """Queues prompts with their parameters. The caller reads the job to its end, or aborts its ids."""
        if self.failure:
            raise EngineUnavailable(self.failure)
        for _, params in work:
            self.share(params.grammar.lexicon if params.grammar else None)
        job = RequestBatch(self, range(self._next_id, self._next_id + len(work)))
        self._next_id = job.ids.stop
        self._jobs.update(dict.fromkeys(job.ids, job))
        self._send(Order(add=tuple(Request(id, *item) for id, item in zip(job.ids, work, strict=True))))
        return job

    def abort(self, ids: Sequence[int]) -> None:
        """No further output is delivered for these requests. Finished ones are ignored."""
        if unfinished := tuple(id for id in ids if self._jobs.pop(id, None)):
            self._send(Order(abort=unfinished))

    def stop(self, reason: str) -> None:
        """Kills the engine and fails every unfinished job. The first reason stands."""
        if self.failure:
            return
        self.failure = reason
        self.stopped.set()
        self._child.kill()
        if self._transport:
            self._transport.abort()
        jobs, self._jobs = self._jobs, {}
        for job in set(jobs.values()):
            job.fail(EngineUnavailable(reason))
        if not self._loaded.done():
            self._loaded.set_exception(UserError(reason))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._lifeless_ticks = 0
        received = self._received
        received += data
        while len(received) >= LENGTH.size and len(received) >= (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
            message = pickle.loads(received[LENGTH.size : end])
            del received[:end]
            if isinstance(message, Report):
                self._take(message)
            elif isinstance(message, UserError):
                self.stop(str(message))
            elif not self._loaded.done():
                self._loaded.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.failure:
            return
        try:
            status = self._child.wait(1)  # its socket closes a moment before its status is known
        except subprocess.TimeoutExpired:
            self.stop("The engine closed its connection.")
            return
        if status == -signal.SIGKILL:
            self.stop("The engine was killed, perhaps because the machine ran out of memory.")
        elif status < 0:
            self.stop(f"The engine was ended by a signal: {signal.strsignal(-status)}.")
        else:
            self.stop(f"The engine exited with status {status}.")

    def _send(self, order: Order) -> None:
        assert self._transport, "connect() comes first"
        self._orders += 1
        self._idle = False
        if not self._transport.is_closing():  # otherwise connection_lost is on its way, and fails the job
            self._transport.write(frame(order))  # buffers what the socket doesn't take

    def _take(self, report: Report) -> None:
        arrival = time.monotonic()
        self._silent_ticks = 0
        self._idle = report.orders == self._orders and not report.busy
        self.stats = report.stats or self.stats
        for id, error in report.refused.items():
            if job := self._jobs.get(id):
                job.fail(error)
        for output in report.outputs:
            if job := (self._jobs.pop if output.finish else self._jobs.get)(output.id, None):
                job._deliver(arrival, output)

    def _watch(self) -> None:
        # Ticks are counted instead of seconds, so that a pause of this process isn't blamed on the engine.
        self._silent_ticks += not self._idle
        if self._silent_ticks > _WATCHDOG_TICKS:
            self.stop(f"The engine made no progress for {self._stall_seconds:g} seconds.")
        elif not self.failure:
            asyncio.get_running_loop().call_later(self._stall_seconds / _WATCHDOG_TICKS, self._watch)

    def _ping(self) -> None:
        """Tells a frozen process from a long step, which only `_watch` limits."""
        if self.failure or not self._transport or self._transport.is_closing():
            return
        if self._lifeless_ticks > 1 and _may_be_working(self.pid):
            self._lifeless_ticks = 0
        self._lifeless_ticks += 1
        if self._lifeless_ticks > _WATCHDOG_TICKS:
            self.stop(f"The engine is frozen: it gave no sign of life for {FROZEN_SECONDS:g} seconds.")
            return
        if self._lifeless_ticks == 2:  # so an engine that is reporting steps is never disturbed
            self._transport.write(PING)
        asyncio.get_running_loop().call_later(FROZEN_SECONDS / _WATCHDOG_TICKS, self._ping)


def _may_be_working(pid: int) -> bool:
    """A process can't answer while it holds the GIL, is starved of CPU time or waits for a disk. Only Linux tells."""
    try:
        states = {path.read_bytes().rpartition(b") ")[2][:1] for path in Path(f"/proc/{pid}/task").glob("*/stat")}
    except OSError:  # a thread has just ended
        return True
    return not states or bool(states & {b"R", b"D"})
