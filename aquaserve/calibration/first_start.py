"""Decides how a server with no bundle starts: at once, with calibration beside it, if memory can hold both."""

import logging
from dataclasses import replace

from aquaserve.calibration.bundles import cached_path, with_bundle
from aquaserve.calibration.sizes import AT_ONCE, CONTEXT, HELD_OUT_ROWS, LONG_CONTEXT, PIECE, slices_for, tokens_wanted
from aquaserve.config.settings import Config, ModelConfig
from aquaserve.kernels.choose import best_device, gpu_bytes
from aquaserve.kv_cache.budget import GPU_RESERVE
from aquaserve.models.loading.model import model_spec, runs_on_cpu, weight_bytes
from aquaserve.system.machine import available_memory, default_cache_bytes

log = logging.getLogger("aquaserve")

CALIBRATION_OVERHEAD = 2 << 30  # torch, transformers, one layer's backward pass, and what the allocator keeps
SERVER_OVERHEAD = 1 << 30  # torch and transformers in the server's two processes, and a step
WORKER_OVERHEAD = 512 << 20  # the same in each further worker
LEAST_CACHE = 256 << 20  # that is worth serving from


def calibration_bytes(model: ModelConfig) -> int:
    """An upper estimate of the memory that calibration takes on its device."""
    spec = model_spec(model)
    layers, width = len(spec.cached_layers), spec.heads.width
    slices = slices_for(spec.heads.kv, spec.heads.size)
    tokens = min(tokens_wanted(width // slices) + HELD_OUT_ROWS * CONTEXT, AT_ONCE * PIECE)
    writing = tokens * layers * 2 * width * spec.dtype.itemsize * 5 // 4  # an exact cache, and its spare pages
    if recurrent := spec.place("exact", None).recurrent:
        writing += tokens // PIECE * recurrent.state_bytes * 5 // 4
    # Only writing holds the whole model. Later come the Fisher matrices, three copies of the codes, and a long text.
    fitting = layers * ((8 + 3 * 16) * width**2 // slices + 2 * LONG_CONTEXT * width) + 64 * LONG_CONTEXT * spec.hidden
    weights, workers = weight_bytes(model), model.tensor_parallel_size
    if runs_on_cpu(model):
        return CALIBRATION_OVERHEAD + max(weights + writing + (workers - 1) * WORKER_OVERHEAD, weights // 2 + fitting)
    overhead = CALIBRATION_OVERHEAD + GPU_RESERVE  # which its engines leave unused
    return overhead + max((weights + writing) // workers, weights // 2 + fitting)


def _server_bytes_and_room(config: Config) -> tuple[int, int]:
    """The least memory that the servers on calibration's device need, and how much that device has."""
    workers, cache = config.model.tensor_parallel_size, config.engine.kv_cache_memory_bytes
    weights = weight_bytes(config.model) // (1 if runs_on_cpu(config.model) else workers)
    if (speculation := config.engine.speculative_config) and speculation.folder:
        weights += weight_bytes(replace(config.model, folder=speculation.folder))
    if not runs_on_cpu(config.model):
        total = gpu_bytes(best_device())
        room = total if cache else int(config.engine.gpu_memory_utilization * total)
        return weights + 4 * GPU_RESERVE + (cache or LEAST_CACHE), room  # with the largest step's activations
    room, replicas = available_memory(), config.server.replicas or 1
    weights, cache = weights + (workers - 1) * WORKER_OVERHEAD, cache and cache * workers
    if config.server.replicas:  # their caches are sized from the whole node, and a cluster's are mostly elsewhere
        cache, replicas = cache or default_cache_bytes(room // replicas), 1 if config.server.ray_address else replicas
    return replicas * (weights + SERVER_OVERHEAD + (cache or LEAST_CACHE)), room


def plan_start(config: Config) -> Config:
    """Names the bundle to serve with, after calibrating if need be.

    If calibration can instead run beside the server, the bundle is yet to be made, and `reserved_bytes` is set.
    """
    engine = config.engine
    if engine.kv_cache or engine.kv_bundle or (path := cached_path(config.model, config.calibration)).exists():
        return with_bundle(config)
    calibration, (server, room) = calibration_bytes(config.model), _server_bytes_and_room(config)
    if server + calibration > room:
        log.warning(
            "Memory can't hold the server (%s MiB) beside its calibration (%s MiB) in %s MiB, so calibration comes "
            "first. `--kv-cache exact` serves at once.",
            *(f"{size >> 20:,}" for size in (server, calibration, room)),
        )
        return with_bundle(config)
    log.info(
        "No calibration is cached for this model. The cache is exact while one is made, which takes minutes, once."
    )
    return replace(config, engine=replace(engine, kv_bundle=path, reserved_bytes=calibration))
