"""Runs independent pieces of work in parallel, each on its own cores.

Fitting an expert is a long run of small operations. Split among the cores, each one would end with all of them
waiting for the slowest, which on a busy machine takes many times longer than the arithmetic.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

MEMORY = 6 << 30  # bytes, for all the pieces in progress


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device, size: int
) -> list[Result]:
    """Maps `work` over `items`, on several threads if `device` is a CPU. One call needs about `size` bytes."""
    cores = torch.get_num_threads()
    threads = min(cores, len(items), MEMORY // size)
    if device.type != "cpu" or threads < 2:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,))
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)  # the pool's setting also became the default for new threads
