"""The workers of one model, as any of them sees the others.

Only the leader decides anything. Whatever needs the other workers, it has them do too, by naming a function. So they
all make the same collectives in the same order.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from aquaserve.parallel.share import WHOLE, Share

T = TypeVar("T")
Sum = Callable[[Tensor], None]
MakeSum = Callable[[int, int, int], Sum]  # from a shared file's descriptor, the rank and the number of workers

_PATIENCE = timedelta(days=1)  # of a collective. Hangs are for the watching thread and --stall-seconds to find.


class Peers:
    """A worker that leads nobody: the only one, or a follower. `Leader` also has the others do what it does."""

    def __init__(self, share: Share = WHOLE) -> None:
        self.share, (self.rank, self.workers) = share, share
        self.calls, self.bytes = Counter[str](), Counter[str]()  # by collective: how many, and what this worker put in
        self._group: Any = None
        self._shared_sum: Sum | None = None

    def join(self, meeting: int, memory: int, gpu_share: float, make_sum: MakeSum) -> None:
        """Connects to the others through two file descriptors: by NCCL if it may take a share of a GPU, or else by
        gloo and shared memory.

        The group is not torch's default one, since other libraries in the process would take that for theirs.
        """
        store, device = dist.FileStore(f"/proc/self/fd/{meeting}", -1), None
        if gpu_share:
            torch.cuda.set_device(device := torch.device("cuda", self.rank))
            torch.cuda.set_per_process_memory_fraction(gpu_share, device)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _PATIENCE
            self._group = dist.ProcessGroupNCCL(store, self.rank, self.workers, options)
        else:
            self._group = dist.ProcessGroupGloo(store, self.rank, self.workers, _PATIENCE)
            with suppress(ImportError):  # of the C++ kernels, whose absence start-up has warned of
                self._shared_sum = make_sum(memory, self.rank, self.workers)
        # Each kind of collective connects at its first use, and takes memory then, which a cache's size must allow for.
        self.all_reduce(trial := torch.zeros(self.workers, device=device))
        self.broadcast(self.all_to_all(trial, [1] * self.workers, [1] * self.workers))

    def leave(self) -> None:
        """Disconnects. All must call it together, since NCCL waits for the others."""
        if self._group is not None:
            self._group.shutdown()
        self._group = self._shared_sum = None

    def together(self, function: Callable[..., object], *arguments: Any) -> AbstractContextManager[None]:
        """Has the followers call a function while the leader is inside the `with`. Any exception ends them all.

        An argument that `make` returned stands for each worker's own, and so does the object of a method.
        """
        return nullcontext()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function on every worker, as `together` does, and returns the leader's result."""
        with self.together(function, *arguments):
            return function(*arguments)

    def ask(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Every worker's result of a function that makes no collective. If one raises, so does this, and all go on."""
        return [function(*arguments)]

    def make(self, function: Callable[..., T], *arguments: Any) -> T:
        """As `ask`, but it returns the leader's result. Each follower keeps its own for as long as that lives."""
        return function(*arguments)

    def close(self) -> None:
        """Ends the followers."""

    def _count(self, name: str, x: Tensor) -> None:
        self.calls[name] += 1
        self.bytes[name] += x.nbytes

    def _launch(self, name: str, x: Tensor, collective: Callable[..., Any], *arguments: Any, options: Any) -> None:
        self._count(name, x)
        options.asyncOp = False  # so NCCL queues it among the kernels, and leaves nothing to wait for
        if (work := collective(*arguments, options)) is not None:
            work.wait()

    def all_reduce(self, x: Tensor) -> None:
        """Overwrites x with the sum of all workers', which is the same on each to the last bit."""
        if self._shared_sum:
            self._count("all_reduce", x)
            self._shared_sum(x)
        else:
            self._launch("all_reduce", x, self._group.allreduce, [x], options=dist.AllreduceOptions())

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with the leader's."""
        if self.workers > 1:
            self._launch("broadcast", x, self._group.broadcast, [x], options=dist.BroadcastOptions())

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each worker in turn so many of x's rows. Returns the rows that they send here, in their order."""
        out, size = x.new_empty(sum(received), *x.shape[1:]), math.prod(x.shape[1:]) * x.itemsize
        target, source = (one.reshape(-1).view(torch.uint8) for one in (out, x))
        splits = [n * size for n in received], [n * size for n in sent]
        self._launch(
            "all_to_all", x, self._group.alltoall_base, target, source, *splits, options=dist.AllToAllOptions()
        )
        return out

    def gather(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """On the leader, every worker's x, of so many `rows` each, in their order. On the others, no rows."""
        nothing = [0] * self.workers
        return self.all_to_all(x, [len(x), *nothing[1:]], nothing if self.rank else rows)

    def scatter(self, x: Tensor) -> Tensor:
        """This worker's row of the leader's x, which has one for each. The others' x has none."""
        nothing = [0] * self.workers
        return self.all_to_all(x, nothing if self.rank else [1] * self.workers, [1, *nothing[1:]])[0]
