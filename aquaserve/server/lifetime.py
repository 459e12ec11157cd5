"""The HTTP server's life: it starts once the engine has loaded, and ends on a signal or with the engine."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
from pathlib import Path

import uvloop

from aquaserve.engine.client import EngineClient
from aquaserve.frontend.input_processor import InputProcessor, read_sampling_defaults
from aquaserve.server.app import make_app
from aquaserve.server.config import ServerConfig
from aquaserve.server.http.listener import listen, url_of
from aquaserve.server.http.web_server import LAST_WORDS_SECONDS, WebServer
from aquaserve.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger("aquaserve")

_SHUTTING_DOWN = "The server is shutting down."


class HttpServer:
    def __init__(self, engine: EngineClient, folder: Path, config: ServerConfig) -> None:
        self._engine = engine
        self._config = config
        self._tokenizer = Tokenizer.load(folder, config.chat_template, config.tool_parser)
        self._defaults = read_sampling_defaults(folder)

    async def start(self) -> str:
        """Waits for the engine, then listens. Returns the server's URL."""
        info = await self._engine.connect()
        planner = InputProcessor(
            self._config.name, self._tokenizer, self._defaults, info, self._config.reasoning_parser
        )
        self._trial = planner.trial
        self._engine.share(planner.lexicon)
        self._uvicorn = WebServer(make_app(self._engine, planner, self._config))
        listener = listen(self._config)
        url = url_of(listener)
        self._serving = asyncio.create_task(self._uvicorn.serve([listener]))
        for line in info.summary:
            logger.info("%s", line)
        if not self._tokenizer.has_chat_template:
            logger.warning("The model has no chat template, so it answers only /v1/completions.")
        if not planner.lexicon:
            logger.warning("llguidance is not installed, so structured output and required tool calls are refused.")
        logger.info("Serving %s at %s/v1", self._config.name, url)
        return url

    def drain(self) -> None:
        """Refuses new requests and gives running ones a bounded time. A second call ends them at once."""
        if self._uvicorn.should_exit:
            self._engine.stop(_SHUTTING_DOWN)
            return
        logger.info("Shutting down. Running requests have %g seconds to finish.", self._config.drain_seconds)
        self._uvicorn.should_exit = True
        asyncio.get_running_loop().call_later(self._config.drain_seconds, self._engine.stop, _SHUTTING_DOWN)

    async def wait(self) -> int:
        """Returns the exit status once the server has ended."""
        stopped = asyncio.create_task(self._engine.stopped.wait())
        await asyncio.wait([self._serving, stopped], return_when=asyncio.FIRST_COMPLETED)
        self._engine.stop(_SHUTTING_DOWN)
        failed = self._engine.failure != _SHUTTING_DOWN
        if failed:
            logger.error("%s", self._engine.failure)
        await asyncio.wait([self._serving], timeout=LAST_WORDS_SECONDS)
        self._uvicorn.end_now()
        await asyncio.gather(self._serving, stopped)
        self._trial.close()
        return int(failed)


def run_until_signal(engine: EngineClient, folder: Path, config: ServerConfig) -> int:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 open files are fewer than the queue holds
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = HttpServer(engine, folder, config)
    gc.collect()
    gc.freeze()  # or each full collection walks all of transformers, while streams wait

    async def run() -> int:
        await server.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.drain)
        return await server.wait()

    return uvloop.run(run())
