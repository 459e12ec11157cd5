"""A follower's process: it calls what the leader names, in order."""

import gc
import io
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from aquaserve.parallel.leader import PEERS, Order
from aquaserve.parallel.peers import Peers
from aquaserve.parallel.processes import BEAT_SECONDS, Reply
from aquaserve.parallel.share import Share
from aquaserve.system import logs
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")


class _Unpickler(pickle.Unpickler):
    """Reads a number as this worker's own thing."""

    def __init__(self, file: io.BytesIO, kept: dict[int, Any]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, number: int) -> Any:
        return self._kept[number]


def _described(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    log.error("A worker met an unexpected error.", exc_info=error)
    logs.flush()
    return f"{type(error).__name__}: {error}"


def _obey(message: bytes, kept: dict[int, Any], send: Callable[[object], None]) -> None:
    order: Order = pickle.load(stream := io.BytesIO(message))
    for number in order.forget:
        kept.pop(number, None)
    if order.forget:
        gc.unfreeze()
        gc.collect()
    if order.threads != torch.get_num_threads():
        torch.set_num_threads(order.threads)
    function, *arguments = _Unpickler(stream, kept).load()
    if order.kind == "run":
        function(*arguments)
        return
    try:
        result = function(*arguments)
    except Exception as error:
        return send(Reply(error=(UserError if isinstance(error, UserError) else RuntimeError)(_described(error))))
    if order.kind == "make":
        kept[order.number], result = result, None
        gc.freeze()  # or each full collection walks all of torch, while every worker waits
    send(Reply(result))


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # the leader may need it, to finish its requests
        signal.signal(number, signal.SIG_IGN)
    descriptor, rank, workers = map(int, sys.argv[1:])
    logs.configure(source=f"worker {rank}")
    leader, sending, kept = Connection(descriptor), threading.Lock(), {PEERS: Peers(Share(rank, workers))}

    def send(message: object) -> None:
        with sending:
            leader.send(message)

    def beat() -> NoReturn:
        try:
            while True:
                send(None)
                time.sleep(BEAT_SECONDS)
        finally:
            os._exit(1)  # the leader is gone

    threading.Thread(target=beat, daemon=True).start()
    torch.set_grad_enabled(False)
    try:
        while True:
            _obey(leader.recv_bytes(), kept, send)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        time.sleep(BEAT_SECONDS / 2)  # if another worker's end is the cause, the leader is about to say so, and kill us
        send(_described(error))
    finally:
        os._exit(1)
