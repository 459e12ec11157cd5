"""The engine's side of the process boundary: a loop that takes orders, steps, and reports once a step.

Messages are pickles behind their length, on a socket pair that only the two processes hold. The parent sends the
function that loads the engine, then `Order`s. The child answers with `EngineInfo` or `UserError`, then `Report`s.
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
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NoReturn, Protocol

from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.request import EngineInfo, EngineStats, InvalidRequest, Output, Request
from aquaserve.errors import UserError

logger = logging.getLogger("aquaserve")

LENGTH = struct.Struct("<Q")
_STATS_SECONDS = 0.25  # stats cost a device sync, so a run of plain decode steps reports them only this often


class Steppable(Protocol):
    """What the loop needs of an engine."""

    @property
    def info(self) -> EngineInfo: ...
    @property
    def busy(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def abort(self, id: int, /) -> None: ...
    def step(self) -> list[Output]: ...
    def stats(self) -> EngineStats: ...


Loader = Callable[[], Steppable]  # runs in the child, so it must pickle


@dataclass(frozen=True)
class Order:
    add: tuple[Request, ...] = ()
    abort: tuple[int, ...] = ()


@dataclass(frozen=True)
class Report:
    outputs: list[Output]
    refused: dict[int, InvalidRequest]
    stats: EngineStats | None
    orders: int  # how many the engine has taken since start-up
    busy: bool


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def load_engine(model: ModelConfig, config: EngineConfig) -> Steppable:
    from aquaserve.engine.engine import Engine  # brings in torch, which only the child needs

    return Engine.load(model, config)


class _Parent:
    """The socket to the parent. Threads do all the waiting on it, so a step never does."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox: SimpleQueue[bytes] = SimpleQueue()
        self._connection = connection
        self._writer = ThreadPoolExecutor(1)
        self._overflow: Future[None] | None = None
        threading.Thread(target=self._read, daemon=True).start()

    def receive(self) -> Any:
        return pickle.loads(self.inbox.get())

    def send(self, message: object) -> None:
        data = frame(message)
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
                self.inbox.put(stream.read(size))
        finally:
            os._exit(1)  # the parent is gone


def _serve(engine: Steppable, parent: _Parent) -> NoReturn:
    orders = 0
    stats_due = 0.0
    while True:
        outputs: list[Output] = []
        refused: dict[int, InvalidRequest] = {}
        # An idle engine sleeps on its next order. Counting first keeps a flood of orders from starving the steps.
        taken = parent.inbox.qsize() or int(not engine.busy)
        for _ in range(taken):
            order: Order = parent.receive()
            for request in order.add:
                try:
                    engine.add(request)
                except InvalidRequest as error:
                    refused[request.id] = error
                except Exception:
                    logger.exception("The engine failed to take a request.")
                    outputs.append(Output(request.id, finish="error", error="The engine failed to take the request."))
            for id in order.abort:
                engine.abort(id)
        orders += taken
        if engine.busy:
            outputs += engine.step()
        stats = None
        now = time.monotonic()
        if taken or now >= stats_due or not engine.busy or any(output.finish for output in outputs):
            stats, stats_due = engine.stats(), now + _STATS_SECONDS
        parent.send(Report(outputs, refused, stats, orders, engine.busy))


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
