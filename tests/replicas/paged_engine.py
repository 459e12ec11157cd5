"""The scripted engine with a prefix cache: whole pages of the prompts that this process has seen."""

import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import Config, EngineConfig, ModelConfig, ServerConfig
from tests.server.scripted_engine import ScriptedEngine

KEY = "a-key"


class PagedEngine(ScriptedEngine):
    def __init__(self, model, config):
        super().__init__()
        self._pages = set()
        assert int(os.environ["OMP_NUM_THREADS"]) <= max(1, os.cpu_count() // 2)
        assert config.kv_cache_memory_bytes

    def add(self, request):
        pages = [(request.params.cache_salt, request.prompt[:end]) for end in range(PAGE, len(request.prompt), PAGE)]
        self._running[request.id] = self._outputs(request, PAGE * len(self._pages.intersection(pages)))
        self._pages.update(pages)

    def switch_cache(self, config):
        assert config.kv_bundle.read_text() == "calibrated"
        self.info = replace(self.info, cache_mode="adaptive")
        return []


def main():
    """Serves two replicas of it, with the model in the folder named, whose calibration finds its work done."""
    from aquaserve.replicas.run import serve_replicas

    logging.basicConfig(format="%(message)s")
    logging.getLogger("aquaserve").setLevel(logging.INFO)
    server = ServerConfig(
        replicas=2, port=0, root_path="/llm", api_key=(KEY,), allowed_origins=("http://localhost:3000",)
    )
    folder = Path(sys.argv[1])
    (folder / "bundle").write_text("calibrated")
    engine = EngineConfig(kv_bundle=folder / "bundle", reserved_bytes=1)
    return serve_replicas(Config(ModelConfig("tiny", folder=folder), engine=engine, server=server), PagedEngine)
