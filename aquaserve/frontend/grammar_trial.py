"""Tries each new grammar in a process that can be lost.

A few kilobytes of schema can overflow llguidance's stack or keep it compiling for minutes, and neither can be caught or
interrupted. The trial has less stack than the engine, so a grammar that survives here survives there.
"""

import contextlib
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection

from aquaserve.system.children import start_child
from aquaserve.system.errors import InvalidRequest

CPU_SECONDS = 2
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20
_KEPT_VERDICTS = 256
_FROM_OUTSIDE = signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT
_KILLED, _TOO_COMPLEX = "the process that compiles it was killed, so try again", "it is too complex to compile"

Locate = Callable[[str, Callable[[str], str]], str]  # from a fault, and a way to try other grammars, to a better one


class GrammarTrial:
    """Its process starts with the first grammar, and again after one that ended it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # the child lives no longer than the thread that starts it
        self._child: subprocess.Popen[bytes] | None = None
        self._verdicts: dict[str, Future[str]] = {}  # by source, the oldest first
        self._lock = threading.Lock()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if child := self._child:
            child.kill()
            child.wait()

    def fault(self, source: str, locate: Locate | None = None) -> Future[str]:
        """What is wrong with the grammar, or an empty string. `locate` may try parts of it, to say where."""
        with self._lock:
            known = source in self._verdicts
            self._verdicts[source] = (
                self._verdicts.pop(source) if known else self._thread.submit(self._judge, source, locate)
            )
            if len(self._verdicts) > _KEPT_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
            return self._verdicts[source]

    def _judge(self, source: str, locate: Locate | None) -> str:
        if (fault := self._try(source)) == _KILLED and (fault := self._try(source)) == _KILLED:
            with self._lock:  # which says nothing of the grammar
                self._verdicts.pop(source, None)
        if not (fault and locate) or fault in (_KILLED, _TOO_COMPLEX):
            return fault
        deadline = time.monotonic() + CPU_SECONDS

        def fault_of(part: str) -> str:
            if time.monotonic() > deadline:
                raise TimeoutError
            return self._try(part)

        with contextlib.suppress(TimeoutError, InvalidRequest):
            return locate(fault, fault_of)
        return fault

    def _try(self, source: str) -> str:
        if not self._child or self._child.poll() is not None:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                options = {"pass_fds": [theirs.fileno()], "process_group": 0, "stderr": subprocess.DEVNULL}
                self._child = start_child(__name__, [str(theirs.fileno())], **options)
                self._connection = Connection(ours.detach())
        try:
            self._connection.send_bytes(source.encode())
            return self._connection.recv_bytes().decode()
        except (EOFError, OSError):
            return _KILLED if -self._child.wait() in _FROM_OUTSIDE else _TOO_COMPLEX


def _serve(connection: Connection) -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)
    while True:
        source = connection.recv_bytes().decode()
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
        matcher.compute_bitmask()
        connection.send_bytes(matcher.get_error().encode())


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[Connection(int(sys.argv[1]))]).start()
