"""Calibration beside a running server, as the server's event loop sees it. No torch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from aquaserve.calibration.job import CalibrationJob
from aquaserve.config.settings import CalibrationConfig, Config, EngineConfig, ModelConfig
from aquaserve.engine.info import CalibrationStatus
from aquaserve.engine.loop import EngineInterface, load_engine

log = logging.getLogger("aquaserve")

REPORT_SECONDS = 0.25

Load = Callable[[ModelConfig, EngineConfig], EngineInterface]  # runs in the engine's process, so it must pickle


def calibrates_beside(config: Config) -> bool:
    """Whether `plan_start` left the bundle to be made while the server runs."""
    return bool(config.engine.reserved_bytes)


def loader(config: Config) -> Load:
    return partial(_load_interim, config.calibration) if calibrates_beside(config) else load_engine


def _load_interim(settings: CalibrationConfig, model: ModelConfig, config: EngineConfig) -> EngineInterface:
    from aquaserve.calibration.interim import InterimEngine  # brings in torch, which only the child needs

    return InterimEngine(model, config, settings)


async def calibrate_beside(
    config: Config, server_is_busy: Callable[[], bool], report: Callable[[CalibrationStatus], Awaitable[None]]
) -> CalibrationStatus:
    """Makes the bundle that `config` names, reporting as it goes. Returns the last status. Cancelling it kills it."""
    assert config.engine.kv_bundle
    try:
        job = CalibrationJob(config, config.engine.kv_bundle, background=True)
    except OSError as error:
        log.error("Calibration could not be started: %s. The server goes on with an exact cache.", error.strerror)
        await report(failed := CalibrationStatus("failed"))
        return failed
    with job:
        async with asyncio.TaskGroup() as tasks:
            supervising = tasks.create_task(job.supervise(server_is_busy))
            while not supervising.done():
                await report(job.status)
                await asyncio.wait([supervising], timeout=REPORT_SECONDS)
    await report(job.status)
    return job.status
