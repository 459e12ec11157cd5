"""One replica: an engine and the usual app, answering calls from the gateway instead of a socket."""

import asyncio
import gc
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from functools import partial

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from starlette.types import Message

from aquaserve.calibration.background import Load, calibrates_beside
from aquaserve.config.settings import Config, EngineConfig
from aquaserve.engine.client import EngineClient, EngineUnavailable
from aquaserve.engine.info import CalibrationStatus
from aquaserve.engine.loop import CacheReset
from aquaserve.replicas.call import Call, Refusal
from aquaserve.replicas.cluster import keep_replica_on_loopback
from aquaserve.replicas.files import Files, Read, read_piece
from aquaserve.replicas.shares import with_memory
from aquaserve.system import logs
from aquaserve.system.errors import UserError
from aquaserve.system.machine import available_memory

logger = logging.getLogger("aquaserve")

# Ray's cost is for each message, not each byte. So a replica sends one in this time, however many replies it writes.
_MESSAGE_SECONDS = 0.002


@dataclass(frozen=True)
class Blueprint:
    """All that a replica needs in order to start, on any node."""

    load: Load
    config: Config
    model_files: Files
    bundle_file: Files | None
    origin: str  # the id of the node that has those files
    draft_files: Files | None = None


class Replica:
    """The Ray Serve deployment."""

    async def __init__(self, blueprint: Blueprint) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        self._name, server = serve.get_replica_context().replica_id.unique_id, blueprint.config.server
        logs.configure(
            server.log_format, server.log_level, source=f"replica {self._name}", force=True
        )  # Ray forwards it
        self._running: set[asyncio.Task[None]] = set()
        config, self._read = _on_this_node(blueprint), _reader(blueprint.origin)
        self._engine_config = _take_share(config.engine, config.model.tensor_parallel_size)
        load = partial(blueprint.load, config.model, self._engine_config)
        self._engine = EngineClient(load, config.engine.stall_seconds)
        self._engine.calibration = CalibrationStatus() if calibrates_beside(blueprint.config) else None
        from aquaserve.server.app import start_app  # takes seconds, in which the engine loads

        self._app, _ = await start_app(self._engine, config)
        gc.freeze()  # or each full collection walks all of transformers, while streams wait
        logger.info("Replica %s is ready, as process %d.", self._name, os.getpid())

    async def check_health(self) -> None:
        """Raises if the engine is gone, at which Ray replaces the replica."""
        if self._engine.failure:
            raise EngineUnavailable(self._engine.failure)

    async def answer(self, call: Call) -> AsyncIterator[list[Message] | Refusal]:
        """The app's ASGI messages, in batches. Cancelling this is the client's disconnect."""
        if self._engine.failure:
            yield Refusal(self._name, self._engine.failure)
            return
        if self._name not in call.refused_by and (id := call.stored_response()) and id not in self._app.state.responses:
            yield Refusal(self._name, "")  # once all have, one is asked again, and gives the error
            return
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": call.body})
        task = asyncio.create_task(self._app(dict(call.scope), inbox.get, outbox.put))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: outbox.put_nowait({}))  # marks the end
        try:
            while True:
                batch = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                if messages := [message for message in batch if message]:
                    yield messages
                if not batch[-1]:
                    return
                await asyncio.wait([task], timeout=_MESSAGE_SECONDS * len(self._running))
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

    async def follow_calibration(self, status: CalibrationStatus, bundle: Files | None) -> bool:
        """Takes a calibration's status, and its bundle once there is one. Returns whether the engine is busy."""
        config = self._engine_config
        if bundle and config.kv_bundle and self._engine.calibration and self._engine.calibration.state == "running":
            try:
                config = replace(
                    config, kv_bundle=await asyncio.to_thread(bundle.here, self._read) / config.kv_bundle.name
                )
            except UserError as error:
                logger.error("%s", error)
                status = replace(status, state="failed")
        self._engine.follow_calibration(status, config)
        return self._engine.busy

    async def reset_prefix_cache(self, reset: CacheReset) -> bool:
        return await self._engine.reset_prefix_cache(reset)

    async def scrape(self) -> tuple[str, bytes]:
        """This replica's name, and its /metrics. They are empty once its engine is gone."""
        call = Call({"type": "http", "method": "GET", "path": "/metrics", "query_string": b"", "headers": []})
        batches = [batch async for batch in self.answer(call) if not isinstance(batch, Refusal)]
        return self._name, b"".join(message.get("body", b"") for batch in batches for message in batch)


def _reader(node: str) -> Read:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(read_piece).options(num_cpus=0, scheduling_strategy=there)
    return lambda path, offset: ray.get(task.remote(path, offset))


def _on_this_node(blueprint: Blueprint) -> Config:
    read = _reader(blueprint.origin)
    model, engine = replace(blueprint.config.model, folder=blueprint.model_files.here(read)), blueprint.config.engine
    if engine.kv_bundle and blueprint.bundle_file:
        engine = replace(engine, kv_bundle=blueprint.bundle_file.here(read) / engine.kv_bundle.name)
    if engine.speculative_config and blueprint.draft_files:
        speculation = replace(engine.speculative_config, folder=blueprint.draft_files.here(read))
        engine = replace(engine, speculative_config=speculation)
    if ray.get_runtime_context().get_node_id() != blueprint.origin:  # calibration runs there
        engine = replace(engine, reserved_bytes=0)
    return replace(blueprint.config, model=model, engine=engine)


def _take_share(engine: EngineConfig, workers: int) -> EngineConfig:
    """Holds the engine to the part of this node that Ray assigned, in threads and in memory."""
    context = ray.get_runtime_context()
    assigned = context.get_assigned_resources()
    (whole,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    threads, asked = max(1, int(assigned.get("CPU", 0))), os.environ.get("OMP_NUM_THREADS", "")
    os.environ["OMP_NUM_THREADS"] = str(min(threads, int(asked)) if asked.isdigit() else threads)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    unit = "GPU" if "GPU" in assigned else "CPU"
    return with_memory(engine, unit == "GPU", int(available_memory() * assigned[unit] / whole[unit]), workers)
