"""The engine in a process of its own, as an event loop sees it. No torch."""

import asyncio
import contextlib
import logging
import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol, Self

from aquaserve.config.settings import EngineConfig
from aquaserve.engine.info import CalibrationStatus, EngineInfo, EngineStats
from aquaserve.engine.loop import LENGTH, PING, CacheReset, EngineCommand, Loader, StepReport, frame
from aquaserve.engine.process import EngineProcess
from aquaserve.system.children import FROZEN_SECONDS, describe_end, may_be_working
from aquaserve.system.errors import UserError
from aquaserve.worker.grammar import GrammarVocabulary
from aquaserve.worker.request import EngineOutput, Request, SamplingParams

log = logging.getLogger("aquaserve")

MAX_BACKLOG = 16384  # outputs that may arrive for a batch while its reader waits on a client
_WATCHDOG_TICKS = 10

Work = Sequence[tuple[tuple[int, ...], SamplingParams]]  # prompts, each with its parameters


class EngineUnavailable(Exception):
    """The engine died, hung or was shut down."""


class ClientTooSlow(Exception):
    """A batch's client fell more than MAX_BACKLOG outputs behind."""


class RequestBatch:
    """Requests that were submitted together and are read together. Their ids are `ids`, in order."""

    def __init__(self, engine: "EngineConnection", ids: range) -> None:
        self.ids = ids
        self._engine = engine
        self._unread: list[tuple[float, EngineOutput]] = []
        self._room = math.inf
        self._error: Exception | None = None
        self._news = asyncio.Event()

    async def read(self) -> list[tuple[float, EngineOutput]]:
        """Waits for outputs, and gives each with its time of arrival. A failed batch raises once they run out."""
        while not self._unread:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        unread, self._unread = self._unread, []
        return unread

    @contextlib.contextmanager
    def waiting_on_client(self) -> Iterator[None]:
        """Bounds the backlog while it lasts, so that a client is blamed for its own delay and not for its reader's."""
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

    def deliver(self, arrival: float, output: EngineOutput) -> None:
        self._unread.append((arrival, output))
        self._news.set()
        self._room -= 1
        if self._room < 0:
            self._unread.clear()
            self.fail(ClientTooSlow(f"The client fell more than {MAX_BACKLOG} tokens behind in reading."))


class EngineConnection(Protocol):
    """What the generation path needs of an engine, wherever that runs."""

    info: EngineInfo

    def submit(self, work: Work) -> RequestBatch: ...
    def abort(self, ids: Sequence[int]) -> None: ...


class InProcessClient:
    """An engine in the caller's own thread, for measurements. Each batch runs to its end as it is submitted."""

    def __init__(self, info: EngineInfo, run: Callable[[list[Request]], Iterable[EngineOutput]]) -> None:
        self.info, self._run = info, run

    def submit(self, work: Work) -> RequestBatch:
        batch = RequestBatch(self, range(len(work)))
        for output in self._run([Request(id, *item) for id, item in enumerate(work)]):
            batch.deliver(time.monotonic(), output)
        return batch

    def abort(self, ids: Sequence[int]) -> None:
        """Does nothing, since every request has already ended."""


class EngineClient(asyncio.Protocol):
    """An engine in a child process. It begins to load at once, while the caller does other work."""

    def __init__(self, load: Loader, stall_seconds: float, process: EngineProcess | None = None) -> None:
        self.stats = EngineStats()
        self.calibration: CalibrationStatus | None = None  # of one that runs beside this engine, or ran
        self._switching = False
        self.failure: str | None = None  # why the engine is gone
        self.stopped = asyncio.Event()
        self._stall_seconds = stall_seconds
        self._batches: dict[int, RequestBatch] = {}  # by the id of each unfinished request
        self._resets: deque[asyncio.Future[bool]] = deque()
        self._next_id = 0
        self._commands = 0
        self._vocabulary: GrammarVocabulary | None = None
        self._idle = True  # the engine has taken every command and has nothing to do, so silence is no fault
        self._silent_ticks = 0  # without a step
        self._lifeless_ticks = 0  # without any sign of life
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None
        self._loaded: asyncio.Future[EngineInfo] | None = None
        self._process = process or EngineProcess()
        self._socket, self._child = self._process.socket, self._process.child
        with contextlib.suppress(ConnectionError):  # `connect` says what became of it
            self._socket.sendall(frame(load))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.__exit__()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def unfinished(self) -> int:
        return len(self._batches)

    @property
    def busy(self) -> bool:
        """Whether it has work to do now. Deferred requests are none."""
        return not self._idle

    async def connect(self) -> EngineInfo:
        """Waits until the engine has loaded. Raises UserError if it doesn't."""
        loop = asyncio.get_running_loop()
        self._loaded = loop.create_future()
        await loop.create_unix_connection(lambda: self, sock=self._socket)
        self.info = await self._loaded
        self._watch()
        self._ping()
        return self.info

    def share(self, vocabulary: GrammarVocabulary | None) -> None:
        """Sends the vocabulary for grammars, unless the engine has it. Doing so early spares a request the wait."""
        if vocabulary and vocabulary is not self._vocabulary:
            self._vocabulary = vocabulary
            self._send(EngineCommand(vocabulary=vocabulary))

    def submit(self, work: Work) -> RequestBatch:
        """Queues prompts with their parameters. The caller reads the batch to its end, or aborts its ids."""
        if self.failure:
            raise EngineUnavailable(self.failure)
        for _, params in work:
            self.share(params.grammar.vocabulary if params.grammar else None)
        batch = RequestBatch(self, range(self._next_id, self._next_id + len(work)))
        self._next_id = batch.ids.stop
        self._batches.update(dict.fromkeys(batch.ids, batch))
        requests = (Request(id, *item, batch.ids.start) for id, item in zip(batch.ids, work, strict=True))
        self._send(EngineCommand(add=tuple(requests)))
        return batch

    async def reset_prefix_cache(self, reset: CacheReset) -> bool:
        """Has the engine forget its cached prefixes. Returns False if running requests kept it from that."""
        if self.failure:
            raise EngineUnavailable(self.failure)
        self._resets.append(done := asyncio.get_running_loop().create_future())
        self._send(EngineCommand(reset=reset))
        return await asyncio.shield(done)

    def abort(self, ids: Sequence[int]) -> None:
        """Ends these requests, of which no further output is delivered. Finished ones are ignored."""
        if unfinished := tuple(id for id in ids if self._batches.pop(id, None)):
            self._send(EngineCommand(abort=unfinished))

    def follow_calibration(self, status: CalibrationStatus, config: EngineConfig) -> None:
        """Notes a calibration's status. At its end, it has the engine switch to the cache in `config`.

        If it failed, that is an exact cache again, which now gets the memory that was set aside.
        """
        if self._switching or (self.calibration and self.calibration.state != "running"):
            return
        if status.state == "running":
            self.calibration = status
        else:  # the status changes once the engine has switched
            self.calibration, self._switching = replace(status, state="running", stage="switching"), True
            self._send(EngineCommand(switch_to=config if status.state == "done" else replace(config, kv_bundle=None)))

    def _switched(self, info: EngineInfo) -> None:
        assert self.calibration
        self.info, self._switching = info, False
        self.calibration = replace(self.calibration, state="failed" if info.cache_mode == "exact" else "done", stage="")
        log.info("The cache is now %s.", "exact for good" if info.cache_mode == "exact" else "compressed")
        for line in info.summary:
            log.info("%s", line)

    def stop(self, reason: str) -> None:
        """Kills the engine and fails every unfinished batch. The first reason stands."""
        if self.failure:
            return
        self.failure = reason
        self.stopped.set()
        self._child.kill()
        if self._transport:
            self._transport.abort()
        batches, self._batches = self._batches, {}
        for batch in set(batches.values()):
            batch.fail(EngineUnavailable(reason))
        while self._resets:
            self._resets.pop().set_result(False)
        if self._loaded and not self._loaded.done():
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
            if isinstance(message, StepReport):
                self._take(message)
            elif isinstance(message, UserError):
                self.stop(str(message))
            elif self._loaded and not self._loaded.done():
                self._loaded.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.failure:
            return
        self.stop(f"The engine {describe_end(self._child)}.")

    def _send(self, command: EngineCommand) -> None:
        assert self._transport, "connect() comes first"
        self._commands += 1
        self._idle = False
        if not self._transport.is_closing():  # otherwise connection_lost is on its way, and fails the batch
            self._transport.write(frame(command))  # buffers what the socket doesn't take

    def _take(self, report: StepReport) -> None:
        arrival = time.monotonic()
        self._silent_ticks = 0
        self._idle = report.commands == self._commands and not report.busy
        self.stats = report.stats or self.stats
        if report.info:
            self._switched(report.info)
        for done in report.resets:
            log.info("Forgot the cached prefixes." if done else "Kept the cached prefixes, since requests are running.")
            self._resets.popleft().set_result(done)
        for id, error in report.refused.items():
            if batch := self._batches.get(id):
                batch.fail(error)
        for output in report.outputs:
            if batch := (self._batches.pop if output.finish else self._batches.get)(output.id, None):
                batch.deliver(arrival, output)

    def _watch(self) -> None:
        # Ticks are counted instead of seconds, so that a pause of this process isn't blamed on the engine.
        self._silent_ticks += not (self._idle or self._switching)  # like a start, a switch may compile kernels
        if self._silent_ticks > _WATCHDOG_TICKS:
            self.stop(f"The engine made no progress for {self._stall_seconds:g} seconds.")
        elif not self.failure:
            asyncio.get_running_loop().call_later(self._stall_seconds / _WATCHDOG_TICKS, self._watch)

    def _ping(self) -> None:
        """Tells a frozen process from a long step, which only `_watch` limits."""
        if self.failure or not self._transport or self._transport.is_closing():
            return
        if self._lifeless_ticks > 1 and may_be_working(self.pid):
            self._lifeless_ticks = 0
        self._lifeless_ticks += 1
        if self._lifeless_ticks > _WATCHDOG_TICKS:
            self.stop(f"The engine is frozen: it gave no sign of life for {FROZEN_SECONDS:g} seconds.")
            return
        if self._lifeless_ticks == 2:  # so an engine that is reporting steps is never disturbed
            self._transport.write(PING)
        asyncio.get_running_loop().call_later(FROZEN_SECONDS / _WATCHDOG_TICKS, self._ping)
