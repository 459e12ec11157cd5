"""The server's entry point. It imports little, so that the engine's process starts before anything slow."""

from aquaserve.config.settings import Config
from aquaserve.engine.client import EngineClient
from aquaserve.engine.loop import Loader
from aquaserve.engine.process import EngineProcess


def serve(load: Loader, config: Config, process: EngineProcess | None = None) -> int:
    """Serves the engine that `load` makes, until a signal (status 0) or its failure (1). Raises UserError at start."""
    try:
        with EngineClient(load, config.engine.stall_seconds, process) as engine:
            from aquaserve.server.lifetime import run_until_signal  # takes seconds, in which the engine loads

            return run_until_signal(engine, config)
    except KeyboardInterrupt:  # during start-up. Once the server is up, it handles signals itself.
        return 0
