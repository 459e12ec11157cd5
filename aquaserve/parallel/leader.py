"""The worker that starts the others, and tells them what to call."""

import io
import logging
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from aquaserve.parallel.peers import MakeSum, Peers
from aquaserve.parallel.processes import Followers
from aquaserve.parallel.share import Share
from aquaserve.system import logs
from aquaserve.system.errors import UserError
from aquaserve.system.machine import usable_cores

log = logging.getLogger("aquaserve")

T = TypeVar("T")

PEERS = 0  # the number of each worker's own Peers, among the things that it keeps
_LAST_WORDS_SECONDS = 1


class Order(NamedTuple):
    """What comes before the pickle of a function and its arguments."""

    kind: Literal["run", "ask", "make"]
    number: int  # under which to keep what is made
    forget: list[int]  # what the leader no longer has
    threads: int  # for torch, as the leader now has


class Leader(Peers):
    """Worker 0. Worker r has GPU r, or else an equal share of the cores."""

    def __init__(self, workers: int, make_sum: MakeSum, *, on_gpu: bool) -> None:
        super().__init__(Share(0, workers))
        if sys.platform != "linux":
            raise UserError("--tensor-parallel-size above 1 needs Linux.")
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # or they listen on the network, for anyone
            os.environ.setdefault(variable, "lo")
        self._numbers, self._next_number = {id(self): PEERS}, count(PEERS + 1)  # of what `make` returned, by its id
        self._forgotten: list[int] = []
        self._inside, self._on_gpu, self._threads = False, on_gpu, torch.get_num_threads()
        # The workers meet by a file with no name, where torch's usual way would open a port on every interface.
        self._meeting = tempfile.TemporaryFile()  # noqa: SIM115
        self._memory = memory = os.memfd_create("aquaserve sums")
        files = self._meeting.fileno(), memory
        self.followers = Followers(workers - 1, files, lambda: _abandon(memory), _give_up if on_gpu else lambda _: None)
        torch.set_num_threads(max(min(self._threads, usable_cores()) // workers, 1))
        try:
            self.ask(int)  # they have all started
            self.run(self.join, *files, torch.cuda.get_per_process_memory_fraction() if on_gpu else 0, make_sum)
        except BaseException:
            self.close()
            raise

    def _send(self, kind: Literal["run", "ask", "make"], call: tuple[Any, ...], number: int = 0) -> None:
        if self.followers.failure:
            raise UserError(self.followers.failure)
        forget = [self._forgotten.pop() for _ in range(len(self._forgotten))]
        pickle.dump(Order(kind, number, forget, torch.get_num_threads()), order := io.BytesIO())
        _Pickler(order, self._numbers).dump(call)
        self.followers.send(order.getvalue())

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Ends the followers if this worker falls out of step with them."""
        try:
            yield
        except BaseException as error:
            # When a follower dies, a collective here raises, and says less than the watching thread will.
            if isinstance(error, Exception) and (failure := self.followers.await_failure(_LAST_WORDS_SECONDS)):
                raise UserError(failure) from None
            self.followers.end(f"Worker 0 failed: {type(error).__name__}: {error}")
            raise

    @contextmanager
    def together(self, function: Callable[..., object], *arguments: Any) -> Iterator[None]:
        if self._inside:  # the followers are in the same function, and come to this by themselves
            yield
            return
        with self._in_step():
            self._send("run", (function, *arguments))
            self._inside = True
            try:
                yield
            finally:
                self._inside = False

    def _answers(self, kind: Literal["ask", "make"], call: tuple[Any, ...], number: int = 0) -> list[Any]:
        assert not self._inside
        with self._in_step():
            self._send(kind, call, number)
        try:
            own = call[0](*call[1:])
        finally:
            replies = self.followers.replies()
        if self.followers.failure:
            raise UserError(self.followers.failure)
        if errors := [reply.error for reply in replies if reply.error]:
            raise errors[0]
        return [own, *(reply.result for reply in replies)]

    def ask(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        return self._answers("ask", (function, *arguments))

    def make(self, function: Callable[..., T], *arguments: Any) -> T:
        number = next(self._next_number)
        try:
            made = self._answers("make", (function, *arguments), number)[0]
        except Exception:
            self._forgotten.append(number)
            raise
        self._numbers[id(made)] = number
        weakref.finalize(made, lambda key: self._forgotten.append(self._numbers.pop(key)), id(made))
        return made

    def close(self) -> None:
        if self._meeting.closed:
            return
        if not self.followers.failure:
            self.run(self.leave)
        elif not self._on_gpu:
            self.leave()
        self.followers.end("The workers were closed.")
        self._meeting.close()
        os.close(self._memory)
        torch.set_num_threads(self._threads)


class _Pickler(pickle.Pickler):
    """Writes what every worker has as its number."""

    def __init__(self, file: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._numbers = numbers

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(id(value))


def _abandon(memory: int) -> None:
    """Makes every worker that waits for another's part of a sum raise, now and later."""
    os.pwrite(memory, b"\1", 0)


def _give_up(reason: str) -> None:
    """Ends this process, since NCCL would wait for a dead worker for ever."""
    log.error("%s", reason)
    logs.flush()
    os._exit(1)
