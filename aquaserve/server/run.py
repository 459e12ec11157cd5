"""The server's entry point. It imports little, so that the engine's process starts before anything slow."""

from functools import partial
from pathlib import Path

from aquaserve.engine.client import EngineClient
from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.loop import Loader, load_engine
from aquaserve.server.config import ServerConfig
from aquaserve.server.http.listener import listen


def check_address(config: ServerConfig) -> None:
    """Raises UserError if the server couldn't listen where it is told to."""
    listen(config).close()


def serve(model: ModelConfig, engine: EngineConfig, config: ServerConfig) -> int:
    """Serves until a signal (status 0) or the engine's failure (1). A fault at start-up raises UserError."""
    return serve_engine(partial(load_engine, model, engine), model.path, config)


def serve_engine(load: Loader, folder: Path, config: ServerConfig) -> int:
    """`serve`, for the engine that `load` makes and the tokenizer in `folder`."""
    try:
        with EngineClient(load, config.stall_seconds) as engine:
            from aquaserve.server.lifetime import run_until_signal  # takes seconds, in which the engine loads

            return run_until_signal(engine, folder, config)
    except KeyboardInterrupt:  # during start-up. Once the server is up, it handles signals itself.
        return 0
