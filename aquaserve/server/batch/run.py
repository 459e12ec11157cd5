"""Sends a batch's rows to the application, so that each gets the answer or the error that it would over HTTP."""

import asyncio
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message
from tqdm import tqdm

from aquaserve.config.settings import Config
from aquaserve.engine.client import EngineClient
from aquaserve.server.app import start_app
from aquaserve.server.batch.journal import Journal
from aquaserve.server.batch.rows import Row, result_line
from aquaserve.server.http import request_log
from aquaserve.system.errors import UserError

_RETRY_SECONDS = 0.1  # when the queue is full


async def answer_rows(engine: EngineClient, config: Config, rows: Sequence[Row], journal: Journal) -> None:
    """Adds each row's result to the journal. Raises UserError if the engine ends first."""
    app, frontend = await start_app(engine, config)

    async def work(remaining: Iterator[Row]) -> None:
        for row in remaining:
            line = result_line(row) if row.fault else await _answer(app, row)
            if engine.failure:
                raise UserError(f"{engine.failure} Run the same command again to go on from here.")
            journal.add(line)
            bar.update()

    with (
        closing(frontend),
        _without_request_lines(),
        tqdm(total=len(rows), desc="Answering", unit=" rows", mininterval=1) as bar,
    ):
        shared, most = iter(rows), config.server.max_unfinished // 2
        workers = [asyncio.create_task(work(shared)) for _ in range(min(2 * config.engine.max_num_seqs, most))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)


@contextmanager
def _without_request_lines() -> Iterator[None]:
    """They would bury the progress bar, and the output says how each row went."""
    request_log.logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        request_log.logger.setLevel(logging.NOTSET)


async def _answer(app: ASGIApp, row: Row) -> bytes:
    scope = {"type": "http", "method": "POST", "path": row.url, "query_string": b"", "headers": []}
    while True:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": row.body})
        await app(dict(scope), inbox.get, outbox.put)
        head, body = outbox.get_nowait(), outbox.get_nowait()["body"]
        if head["status"] != 429:
            return result_line(row, head["status"], Headers(raw=head["headers"])["x-request-id"], json.loads(body))
        await asyncio.sleep(_RETRY_SECONDS)
