"""Runs each job in a process of its own, since one bad address ends a process's use of the GPU."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue

from gpu.table import Row

Jobs = list[tuple[str, Callable[[], Iterable[Row]]]]

SILENCE_SECONDS = 240  # without a row, after which a job is taken to hang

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


def _supervise(name: str, job: Callable[[], Iterable[Row]], deadline: float, rows: SimpleQueue[Row | None]) -> None:
    if time.monotonic() >= deadline:
        return rows.put(Row(name, note="the deadline came before it began", crashed=True))
    results, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_work, args=(name, job, sender))
    process.start()
    sender.close()
    try:
        while results.poll(max(0, min(deadline - time.monotonic(), SILENCE_SECONDS))):
            if (row := results.recv()) is None:
                return
            rows.put(row)
        problem = "it did not end in time"
    except EOFError:
        problem = "its process died"
    finally:
        process.kill()
        process.join()
    rows.put(Row(name, note=problem, crashed=True))


def run_jobs(jobs: Jobs, at_once: int, deadline: float) -> Iterator[Row]:
    """Yields rows as they come. A job that raises, dies, hangs or meets the deadline adds one that fails."""
    rows: SimpleQueue[Row | None] = SimpleQueue()
    with ThreadPoolExecutor(at_once) as pool:
        futures = [pool.submit(_supervise, *job, deadline, rows) for job in jobs]
        for future in futures:
            future.add_done_callback(lambda _: rows.put(None))
        for _ in futures:
            yield from iter(rows.get, None)
    for future in futures:
        future.result()
