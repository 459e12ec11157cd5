"""The followers' processes, and the thread that watches them. No torch."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

from aquaserve.system.children import FROZEN_SECONDS, describe_end, may_be_working, start_child

FOLLOWER = "aquaserve.parallel.follower"
BEAT_SECONDS = 0.5  # between a follower's signs of life

failure_handlers: list[Callable[[str], None]] = []  # called with the reason, by the watching thread


class Reply(NamedTuple):
    """A follower's answer to an order that wants one."""

    result: Any = None
    error: Exception | None = None


class Followers:
    """A process for each worker but the leader. If one ends or freezes, all are killed.

    A follower sends a Reply, None as a sign of life, or its last words.
    """

    def __init__(
        self, count: int, shared_files: Sequence[int], ending: Callable[[], None], unhandled: Callable[[str], None]
    ) -> None:
        """`ending` is called before they are killed. `unhandled` hears of a failure if no `failure_handlers` do."""
        self._ending = ending
        self.failure: str | None = None
        self.children: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._replies = [SimpleQueue[Reply]() for _ in range(count)]
        self._unhandled, self._lock, self._ended = unhandled, threading.Lock(), threading.Event()
        for rank in range(1, count + 1):
            ours, theirs = Pipe()
            with theirs:
                words = [str(number) for number in (theirs.fileno(), rank, count + 1)]
                self.children.append(start_child(FOLLOWER, words, pass_fds=[theirs.fileno(), *shared_files]))
            self._pipes.append(ours)
        threading.Thread(target=self._watch, name="workers", daemon=True).start()

    def send(self, order: bytes) -> None:
        for pipe in self._pipes:
            pipe.send_bytes(order)

    def replies(self) -> list[Reply]:
        """Waits for each follower's next reply, or for a failure."""
        return [replies.get() for replies in self._replies]

    def await_failure(self, seconds: float) -> str | None:
        self._ended.wait(seconds)
        return self.failure

    def end(self, reason: str) -> bool:
        """Kills them all. The first reason stands, and the result is whether this is it."""
        with self._lock:
            if self.failure:
                return False
            self.failure = reason
            self._ending()
        for child, replies in zip(self.children, self._replies, strict=True):
            child.kill()
            replies.put(Reply())
        for child in self.children:
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver can't be reaped
                child.wait(1)
        self._ended.set()
        return True

    def _watch(self) -> None:
        if self.end(reason := self._first_fault()):
            for handler in failure_handlers or [self._unhandled]:
                handler(reason)

    def _first_fault(self) -> str:
        # Ticks are counted instead of seconds, so that a pause of this process isn't blamed on a follower.
        silent, due = [0] * len(self.children), 0.0
        while True:
            ready = wait(self._pipes, BEAT_SECONDS)
            if ticks := time.monotonic() >= due:
                due = time.monotonic() + BEAT_SECONDS
            for index, (pipe, child) in enumerate(zip(self._pipes, self.children, strict=True)):
                name = f"Worker {index + 1}"
                if pipe in ready:
                    try:
                        message, silent[index] = pipe.recv(), 0
                    except (EOFError, OSError):
                        return f"{name} {describe_end(child)}."
                    if isinstance(message, str):
                        return f"{name} failed: {message}"
                    if message:
                        self._replies[index].put(message)
                elif ticks:
                    silent[index] = 0 if silent[index] > 1 and may_be_working(child.pid) else silent[index] + 1
                    if silent[index] * BEAT_SECONDS > FROZEN_SECONDS:
                        return f"{name} is frozen: it gave no sign of life for {FROZEN_SECONDS:g} seconds."
