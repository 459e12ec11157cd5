"""The gateway on this process's own socket, with the connections and the drain of a single server."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Iterator

import uvicorn

from aquaserve.replicas.gateway import Gateway
from aquaserve.server.config import ServerConfig
from aquaserve.server.connection import Connection
from aquaserve.server.listener import IDLE_SECONDS, listen, url_of

logger = logging.getLogger("aquaserve")

_LAST_WORDS_SECONDS = 2  # for errors to reach their clients


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's handlers would raise the signal again after the drain


async def serve_until_signal(gateway: Gateway, config: ServerConfig) -> None:
    server = _Uvicorn(
        uvicorn.Config(
            gateway.app,
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",  # its warnings are about what clients send
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
    )
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    listener = listen(config)
    serving = asyncio.create_task(server.serve([listener]))
    logger.info("Serving %s at %s/v1", config.name, url_of(listener))

    async def wait(seconds: float | None) -> None:
        """Until the next signal, or the server's end."""
        waiting = asyncio.create_task(signalled.wait())
        await asyncio.wait([serving, waiting], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        signalled.clear()

    await wait(None)
    logger.info("Shutting down. Running requests have %g seconds to finish.", config.drain_seconds)
    server.should_exit = True
    await wait(config.drain_seconds)
    gateway.cut_off()
    await wait(_LAST_WORDS_SECONDS)
    server.force_exit = True
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await serving
