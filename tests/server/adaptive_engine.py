"""The scripted engine, reporting a compressed cache. Apart from its test, so that its process imports little."""

from dataclasses import replace

from aquaserve.engine.info import CacheUsage
from tests.server.scripted_engine import INFO, ScriptedEngine

MIB = 1 << 20


class AdaptiveEngine(ScriptedEngine):
    info = replace(INFO, cache_mode="adaptive", bits_per_value=2.0, cache_bytes=16 * MIB, block_size=128)

    def stats(self):
        holdings = ("record", "device", 20, 4 * MIB), ("hot", "device", 4, 2 * MIB), ("record", "disk", 50, 10 * MIB)
        return replace(super().stats(), holdings=tuple(CacheUsage(*holding) for holding in holdings))
