"""A first start with replicas: one calibration, on the gateway's machine, which they all follow."""

import asyncio
import contextlib
from typing import NoReturn

from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from aquaserve.calibration.background import calibrate_beside
from aquaserve.config.settings import Config
from aquaserve.engine.info import CalibrationStatus
from aquaserve.replicas.files import Files

_ANSWER_SECONDS = 60  # in which a replica may be copying the bundle
_REMIND_SECONDS = 2


async def calibrate_for(replicas: DeploymentHandle, config: Config) -> NoReturn:
    """Calibrates, and then goes on announcing the result, since a replica that is replaced starts as the first did."""
    path, busy = config.engine.kv_bundle, False
    assert path

    async def announce(status: CalibrationStatus) -> None:
        nonlocal busy
        with contextlib.suppress(TimeoutError, RayServeException):
            bundle = Files.of(path.parent, [path.name]) if status.state == "done" and path.exists() else None
            calls = replicas.broadcast("follow_calibration", status, bundle)
            busy = True in await calls.results_async(timeout_s=_ANSWER_SECONDS, return_exceptions=True)

    result = await calibrate_beside(config, lambda: busy, announce)
    while True:
        await asyncio.sleep(_REMIND_SECONDS)
        await announce(result)
