"""Tries each new grammar in a process that can be lost.

A few kilobytes of schema can overflow llguidance's stack or keep it compiling for minutes, and neither can be caught or
interrupted. The trial has less stack than the engine, so a grammar that survives here survives there.
"""

import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from multiprocessing.connection import Connection

from aquaserve.system.children import start_child

CPU_SECONDS = 2
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20
_KEPT_VERDICTS = 256


class GrammarTrial:
    """Its process starts with the first grammar, and again after one that ended it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # the child lives no longer than the thread that starts it
        self._child: subprocess.Popen[bytes] | None = None
        self.fault = lru_cache(_KEPT_VERDICTS)(self._submit)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if child := self._child:
            child.kill()
            child.wait()

    def _submit(self, source: str) -> Future[str]:
        """What is wrong with the grammar, or an empty string."""
        return self._thread.submit(self._try, source)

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
            self._child.wait()
            return "it is too complex to compile"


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
