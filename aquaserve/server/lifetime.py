"""The HTTP server's life: it starts once the engine has loaded, and ends on a signal or with the engine."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal

import uvloop

from aquaserve.calibration.background import calibrate_beside, calibrates_beside
from aquaserve.config.settings import Config
from aquaserve.engine.client import EngineClient
from aquaserve.engine.info import CalibrationStatus
from aquaserve.server.app import start_app
from aquaserve.server.http.listener import listen, url_of
from aquaserve.server.http.web_server import LAST_WORDS_SECONDS, WebServer

logger = logging.getLogger("aquaserve")

_SHUTTING_DOWN = "The server is shutting down."


class HttpServer:
    """One engine behind one socket."""

    def __init__(self, engine: EngineClient, config: Config) -> None:
        self._engine, self._config = engine, config
        self._calibrating: asyncio.Task[CalibrationStatus] | None = None

    async def start(self) -> str:
        """Waits for the engine, then listens. Returns the server's URL."""
        app, self._frontend = await start_app(self._engine, self._config)
        self._uvicorn, listener = WebServer(app, self._config.server), listen(self._config.server)
        url, self._tracer = url_of(listener, self._config.server), app.state.tracer
        self._serving = asyncio.create_task(self._uvicorn.serve([listener]))
        logger.info("Serving %s at %s/v1", self._config.model_names[0], url)
        if calibrates_beside(self._config):
            self._engine.calibration = CalibrationStatus()
            work = calibrate_beside(self._config, lambda: self._engine.busy, self._follow_calibration)
            self._calibrating = asyncio.create_task(work)
        return url

    async def _follow_calibration(self, status: CalibrationStatus) -> None:
        self._engine.follow_calibration(status, self._config.engine)

    def drain(self) -> None:
        """Refuses new requests and gives running ones a bounded time. A second call ends them at once."""
        if self._uvicorn.should_exit:
            self._engine.stop(_SHUTTING_DOWN)
            return
        logger.info("Shutting down. Running requests have %g seconds to finish.", self._config.server.drain_seconds)
        self._uvicorn.should_exit = True
        self._stop_calibrating()
        asyncio.get_running_loop().call_later(self._config.server.drain_seconds, self._engine.stop, _SHUTTING_DOWN)

    def _stop_calibrating(self) -> None:
        if self._calibrating:
            self._calibrating.cancel()

    async def wait(self) -> int:
        """Returns the exit status once the server has ended."""
        stopped = asyncio.create_task(self._engine.stopped.wait())
        await asyncio.wait([self._serving, stopped], return_when=asyncio.FIRST_COMPLETED)
        self._engine.stop(_SHUTTING_DOWN)
        self._stop_calibrating()
        failed = self._engine.failure != _SHUTTING_DOWN
        if failed:
            logger.error("%s", self._engine.failure)
        await asyncio.wait([self._serving], timeout=LAST_WORDS_SECONDS)
        self._uvicorn.end_now()
        await asyncio.gather(self._serving, stopped)
        self._frontend.close()
        if self._tracer:
            self._tracer.close()
        return int(failed)


def run_until_signal(engine: EngineClient, config: Config) -> int:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 open files are fewer than the queue holds
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = HttpServer(engine, config)

    async def run() -> int:
        await server.start()
        gc.freeze()  # or each full collection walks all of transformers, while streams wait
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.drain)
        return await server.wait()

    return uvloop.run(run())
