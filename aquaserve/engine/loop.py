"""The engine's side of the process boundary: a loop that takes commands, steps, and reports once a step.

Messages are pickles behind their length, on a socket pair that only the two processes hold. The parent sends the
function that loads the engine, then commands. The child answers with `EngineInfo` or `UserError`, then reports.
An empty message is a ping, which a thread answers with `None` even in the middle of a step.
"""

import contextlib
import gc
import importlib
import logging
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import takewhile
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn, Protocol, runtime_checkable

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.info import EngineInfo, EngineStats
from aquaserve.parallel.processes import failure_handlers
from aquaserve.system import logs
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.worker.grammar import Grammar, GrammarVocabulary
from aquaserve.worker.request import EngineOutput, Request

logger = logging.getLogger("aquaserve")

LENGTH = struct.Struct("<Q")
PING = LENGTH.pack(0)
PRELOAD = "--preload"
_STATS_SECONDS = 0.25  # stats cost a device sync, so a run of plain decode steps reports them only this often


class EngineInterface(Protocol):
    """What the loop needs of an engine."""

    @property
    def info(self) -> EngineInfo: ...
    @property
    def busy(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def abort(self, id: int, /) -> None: ...
    def step(self) -> list[EngineOutput]: ...
    def stats(self) -> EngineStats: ...
    def reset_prefix_cache(self, disk: bool) -> list[EngineOutput]: ...


@runtime_checkable
class SwitchesCache(Protocol):
    """An engine that can replace its cache while it has requests."""

    def switch_cache(self, config: EngineConfig) -> list[EngineOutput]: ...


Loader = Callable[[], EngineInterface]  # runs in the child, so it must pickle


class CacheReset(NamedTuple):
    """A request to forget the cached prefixes."""

    running: bool = False  # even if there are unfinished requests, which then start over
    disk: bool = False


@dataclass(frozen=True)
class EngineCommand:
    """What the parent asks of the engine."""

    add: tuple[Request, ...] = ()
    abort: tuple[int, ...] = ()
    vocabulary: GrammarVocabulary | None = None  # for the grammars of this command and later ones
    switch_to: EngineConfig | None = None  # the cache to replace the engine's with
    reset: CacheReset | None = None


@dataclass(frozen=True)
class StepReport:
    """What the engine tells the parent after each step."""

    outputs: list[EngineOutput]
    refused: dict[int, InvalidRequest]
    stats: EngineStats | None
    commands: int  # how many the engine has taken since start-up
    busy: bool
    info: EngineInfo | None = None  # if the cache was replaced
    resets: tuple[bool, ...] = ()  # whether each that was asked for was done


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def load_engine(model: ModelConfig, config: EngineConfig) -> EngineInterface:
    from aquaserve.engine.engine import Engine  # brings in torch, which only the child needs

    return Engine.load(model, config)


class _ParentSocket:
    """The socket to the parent. Threads do all the waiting on it, so a step never does."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox: SimpleQueue[bytes] = SimpleQueue()  # an empty message only wakes the loop
        self._connection = connection
        self._writer = ThreadPoolExecutor(1)
        self._overflow: Future[None] | None = None
        self._sending = threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    def receive(self) -> Any:
        data = self.inbox.get()
        return pickle.loads(data) if data else None

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending:
            if self._overflow is None or self._overflow.done():
                # If the parent is gone, the reading thread is about to end the process.
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    data = data[self._connection.send(data, socket.MSG_DONTWAIT) :]
            if data:
                self._overflow = self._writer.submit(self._connection.sendall, data)

    def _read(self) -> NoReturn:
        try:
            stream = self._connection.makefile("rb")
            while True:
                (size,) = LENGTH.unpack(stream.read(LENGTH.size))
                if size:
                    self.inbox.put(stream.read(size))
                else:
                    self.send(None)
        finally:
            os._exit(1)  # the parent is gone


class _GrammarQueue:
    """Where a request waits while a thread compiles its grammar, so that no step does."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.vocabulary: GrammarVocabulary | None = None
        self.waiting: dict[int, tuple[Request, Future[Grammar]]] = {}  # as they are compiled
        self._wake = wake
        self._compiler = ThreadPoolExecutor(1)

    def add(self, request: Request, source: str) -> None:
        assert self.vocabulary, "it comes with the first grammar, or before"
        future = self._compiler.submit(self.vocabulary.compile, source)
        self.waiting[request.id] = request, future
        future.add_done_callback(lambda _: self._wake())

    def abort(self, id: int) -> None:
        if id in self.waiting:
            self.waiting.pop(id)[1].cancel()

    def ready(self) -> list[tuple[Request, Future[Grammar]]]:
        return [self.waiting.pop(id) for id in list(takewhile(lambda id: self.waiting[id][1].done(), self.waiting))]


def _serve(engine: EngineInterface, parent: _ParentSocket) -> NoReturn:
    commands = 0
    stats_due = 0.0
    compiling = _GrammarQueue(lambda: parent.inbox.put(b""))
    outputs: list[EngineOutput]
    refused: dict[int, InvalidRequest]

    def add(request: Request, compiled: Future[Grammar] | None = None) -> None:
        try:
            if compiled:
                engine.add(replace(request, params=replace(request.params, grammar=compiled.result())))
            elif request.params.grammar:
                compiling.add(request, request.params.grammar.source)
            else:
                engine.add(request)
        except InvalidRequest as error:
            refused[request.id] = error
        except Exception:
            logger.exception("The engine failed to take a request.")
            outputs.append(EngineOutput(request.id, finish="error", error="The engine failed to take the request."))

    while True:
        outputs, refused, info, resets = [], {}, None, []
        # An idle engine sleeps on its next command. Counting first keeps a flood of commands from starving the steps.
        taken = parent.inbox.qsize() or int(not engine.busy)
        for _ in range(taken):
            command: EngineCommand | None = parent.receive()
            if command is None:
                continue
            commands += 1
            if command.vocabulary:
                compiling.vocabulary = command.vocabulary
                command.vocabulary.index()
            for request in command.add:
                add(request)
            for id in command.abort:
                compiling.abort(id)
                engine.abort(id)
            if command.switch_to:
                assert isinstance(engine, SwitchesCache)
                outputs += engine.switch_cache(command.switch_to)
                info = engine.info
                gc.freeze()
            if command.reset:
                resets.append(command.reset.running or not engine.stats().running)
                outputs += engine.reset_prefix_cache(command.reset.disk) if resets[-1] else []
        if compiling.waiting:
            for request, compiled in compiling.ready():
                add(request, compiled)
        if engine.busy:
            outputs += engine.step()
        stats = None
        now = time.monotonic()
        if taken or now >= stats_due or not engine.busy or any(output.finish for output in outputs):
            stats, stats_due = engine.stats(), now + _STATS_SECONDS
        busy = engine.busy or bool(compiling.waiting)
        parent.send(StepReport(outputs, refused, stats, commands, busy, info, tuple(resets)))


def main() -> NoReturn:
    # A supervisor may signal every process at once. The parent then drains, and needs the engine to do so.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logs.configure(source="engine")
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    parent = _ParentSocket(connection)
    failure_handlers.append(lambda reason: parent.send(UserError(reason)))  # at which the parent kills this process
    try:
        if PRELOAD in sys.argv:
            importlib.import_module("aquaserve.engine.engine")
        try:
            load: Loader = parent.receive()
            engine = load()
        except UserError as error:
            connection.sendall(frame(UserError(str(error))))
        else:
            gc.collect()
            gc.freeze()  # or each full collection walks all of torch, in the middle of a step
            parent.send(engine.info)
            _serve(engine, parent)
    except Exception:
        logger.exception("The engine failed.")
    finally:
        logs.flush()
        os._exit(1)  # without waiting for the threads of an engine in an unknown state
