"""The engine's side of the process boundary: a loop that takes orders, steps, and reports once a step.

Messages are pickles behind their length, on a socket pair that only the two processes hold. The parent sends the
function that loads the engine, then `Order`s. The child answers with `EngineInfo` or `UserError`, then `Report`s.
An empty message is a ping, which a thread answers with `None` even in the middle of a step.
"""

import contextlib
import gc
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
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.system.errors import UserError
from aquaserve.worker.request import EngineInfo, EngineOutput, EngineStats, InvalidRequest, Request

if TYPE_CHECKING:
    from aquaserve.worker.grammar import Grammar, GrammarVocabulary

logger = logging.getLogger("aquaserve")

LENGTH = struct.Struct("<Q")
PING = LENGTH.pack(0)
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


Loader = Callable[[], EngineInterface]  # runs in the child, so it must pickle


@dataclass(frozen=True)
class Order:
    add: tuple[Request, ...] = ()
    abort: tuple[int, ...] = ()
    lexicon: "GrammarVocabulary | None" = None  # for the grammars of this order and later ones


@dataclass(frozen=True)
class Report:
    outputs: list[EngineOutput]
    refused: dict[int, InvalidRequest]
    stats: EngineStats | None
    orders: int  # how many the engine has taken since start-up
    busy: bool


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def load_engine(model: ModelConfig, config: EngineConfig) -> EngineInterface:
    from aquaserve.engine.engine import Engine  # brings in torch, which only the child needs

    return Engine.load(model, config)


class _Parent:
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


class _Lobby:
    """Where a request waits while a thread compiles its grammar, so that no step does."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.lexicon: GrammarVocabulary | None = None
        self.waiting: dict[int, tuple[Request, Future[Grammar]]] = {}  # in the order of compiling
        self._wake = wake
        self._compiler = ThreadPoolExecutor(1)

    def add(self, request: Request, source: str) -> None:
        assert self.lexicon, "it comes with the first grammar, or before"
        compiling = self._compiler.submit(self.lexicon.compile, source)
        self.waiting[request.id] = request, compiling
        compiling.add_done_callback(lambda _: self._wake())

    def abort(self, id: int) -> None:
        if id in self.waiting:
            self.waiting.pop(id)[1].cancel()

    def ready(self) -> "list[tuple[Request, Future[Grammar]]]":
        return [self.waiting.pop(id) for id in list(takewhile(lambda id: self.waiting[id][1].done(), self.waiting))]


def _serve(engine: EngineInterface, parent: _Parent) -> NoReturn:
    orders = 0
    stats_due = 0.0
    lobby = _Lobby(lambda: parent.inbox.put(b""))
    outputs: list[EngineOutput]
    refused: dict[int, InvalidRequest]

    def add(request: Request, compiled: "Future[Grammar] | None" = None) -> None:
        try:
            if compiled:
                engine.add(replace(request, params=replace(request.params, grammar=compiled.result())))
            elif request.params.grammar:
                lobby.add(request, request.params.grammar.source)
            else:
                engine.add(request)
        except InvalidRequest as error:
            refused[request.id] = error
        except Exception:
            logger.exception("The engine failed to take a request.")
            outputs.append(EngineOutput(request.id, finish="error", error="The engine failed to take the request."))

    while True:
        outputs, refused = [], {}
        # An idle engine sleeps on its next order. Counting first keeps a flood of orders from starving the steps.
        taken = parent.inbox.qsize() or int(not engine.busy)
        for _ in range(taken):
            order: Order | None = parent.receive()
            if order is None:
                continue
            orders += 1
            if order.lexicon:
                lobby.lexicon = order.lexicon
                order.lexicon.index()
            for request in order.add:
                add(request)
            for id in order.abort:
                lobby.abort(id)
                engine.abort(id)
        if lobby.waiting:
            for request, compiled in lobby.ready():
                add(request, compiled)
        if engine.busy:
            outputs += engine.step()
        stats = None
        now = time.monotonic()
        if taken or now >= stats_due or not engine.busy or any(output.finish for output in outputs):
            stats, stats_due = engine.stats(), now + _STATS_SECONDS
        parent.send(Report(outputs, refused, stats, orders, engine.busy or bool(lobby.waiting)))


def main() -> NoReturn:
    # A supervisor may signal every process at once. The parent then drains, and needs the engine to do so.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s engine: %(message)s")
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    parent = _Parent(connection)
    try:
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
        os._exit(1)  # without waiting for the threads of an engine in an unknown state
