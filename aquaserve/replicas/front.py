"""The gateway on this process's own socket, with the connections and the drain of a single server."""

import asyncio
import logging
import signal

from ray.serve.handle import DeploymentHandle

from aquaserve.calibration.background import calibrates_beside
from aquaserve.config.settings import Config
from aquaserve.replicas.calibrating import calibrate_for
from aquaserve.replicas.gateway import Gateway
from aquaserve.server.http.listener import listen, url_of
from aquaserve.server.http.web_server import LAST_WORDS_SECONDS, WebServer

logger = logging.getLogger("aquaserve")


async def serve_until_signal(replicas: DeploymentHandle, config: Config) -> None:
    gateway = Gateway(replicas, config.server, config.model_names[0])
    server = WebServer(gateway.app, config.server)
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    listener = listen(config.server)
    serving = asyncio.create_task(server.serve([listener]))
    logger.info("Serving %s at %s/v1", config.model_names[0], url_of(listener, config.server))
    calibrating = asyncio.create_task(calibrate_for(replicas, config)) if calibrates_beside(config) else None

    async def wait(seconds: float | None) -> None:
        """Waits for the next signal, or the server's end."""
        waiting = asyncio.create_task(signalled.wait())
        await asyncio.wait([serving, waiting], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        signalled.clear()

    await wait(None)
    logger.info("Shutting down. Running requests have %g seconds to finish.", config.server.drain_seconds)
    server.should_exit = True
    if calibrating:
        calibrating.cancel()
    await wait(config.server.drain_seconds)
    gateway.cut_off()
    await wait(LAST_WORDS_SECONDS)
    server.end_now()
    await serving
