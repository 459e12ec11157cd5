"""How replicas divide a cluster's cores, and a node's memory. No Ray."""

import math
from collections.abc import Sequence
from dataclasses import replace

from aquaserve.config.settings import EngineConfig
from aquaserve.system.machine import default_cache_bytes


def cores_each(nodes: Sequence[int], replicas: int) -> float:
    """The most cores that every replica can have, on nodes with so many each. A fraction if they must share."""
    for cores in range(max(nodes), 0, -1):
        if sum(node // cores for node in nodes) >= replicas:
            return cores
    return math.floor(10_000 / math.ceil(replicas / max(sum(nodes), 1))) / 10_000  # Ray counts in these steps


def with_memory(engine: EngineConfig, on_gpu: bool, free_bytes: int, workers: int = 1) -> EngineConfig:
    """Fills in the size that an engine would take from all of the node's memory, from a replica's part of it."""
    if on_gpu:
        return replace(engine, kv_host_memory_bytes=free_bytes // 2) if engine.kv_host_memory_bytes is None else engine
    return replace(
        engine, kv_cache_memory_bytes=engine.kv_cache_memory_bytes or default_cache_bytes(free_bytes) // workers
    )
