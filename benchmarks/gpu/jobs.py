"""Runs each job in a process of its own, since one bad address ends a process's use of the GPU."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from gpu.table import Row

Jobs = list[tuple[str, Callable[[], Iterable[Row]]]]

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "triton"])


def _work(name: str, job: Callable[[], Iterable[Row]], results: Connection) -> None:
    try:
        for row in job():
            results.send(row)
    except Exception as error:
        traceback.print_exc()
        results.send(Row(name, note=repr(error)[:200], crashed=True))
    results.send(None)


def _supervise(name: str, job: Callable[[], Iterable[Row]], seconds: float) -> list[Row]:
    results, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_work, args=(name, job, sender))
    process.start()
    sender.close()
    rows: list[Row] = []
    deadline = time.monotonic() + seconds
    try:
        while results.poll(max(0, deadline - time.monotonic())):
            if (row := results.recv()) is None:
                return rows
            rows.append(row)
        problem = f"did not end in {seconds:g} s"
    except EOFError:
        problem = "its process died"
    finally:
        process.kill()
        process.join()
    return [*rows, Row(name, note=problem, crashed=True)]


def run_jobs(jobs: Jobs, at_once: int, seconds: float = 240) -> Iterator[Row]:
    """A job that raises, dies or outlasts `seconds` keeps the rows that it gave, and adds one that fails."""
    with ThreadPoolExecutor(at_once) as pool:
        for rows in pool.map(lambda job: _supervise(job[0], job[1], seconds), jobs):
            yield from rows
