"""uvicorn, as a single server and the replicas' gateway both run it."""

import contextlib
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from aquaserve.config.settings import ServerConfig
from aquaserve.server.http.connection import Connection
from aquaserve.server.http.listener import IDLE_SECONDS
from aquaserve.server.http.tls import Certificates

LAST_WORDS_SECONDS = 2  # for errors to reach their clients, and for /health to be seen failing
_TICKS_A_SECOND = 10  # of uvicorn's


class WebServer(uvicorn.Server):
    """A uvicorn server that uses our `Connection` protocol, and leaves signals to its caller."""

    def __init__(self, app: ASGIApp, settings: ServerConfig) -> None:
        super().__init__(
            uvicorn.Config(
                app,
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
        self._certificates = Certificates(settings) if settings.ssl_certfile else None
        self._refreshes = settings.enable_ssl_refresh
        self.config.load()
        self.config.ssl = self._certificates.context if self._certificates else None

    async def on_tick(self, counter: int) -> bool:
        if self._certificates and self._refreshes and counter % _TICKS_A_SECOND == 0:
            self._certificates.refresh()
        return await super().on_tick(counter)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's handlers would raise the signal again after the drain

    def end_now(self) -> None:
        self.should_exit = self.force_exit = True
        for connection in list(self.server_state.connections):
            connection.transport.abort()
