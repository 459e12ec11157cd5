"""A calibration in a child process, whose end returns all of its memory. The parent's side needs no torch."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Self

from aquaserve.calibration.progress import STAGES, ProgressMeter, meter
from aquaserve.config.settings import Config
from aquaserve.engine.info import CalibrationStatus
from aquaserve.system import logs
from aquaserve.system.children import start_child
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

# While the server has work, a job beside it runs for one slice in so many. Niceness alone means nothing to a GPU, and
# on a CPU the niceness that would protect streams would never let a calibration finish under a steady load.
SLICE_SECONDS = 0.05
SLICES = 10
NICENESS = 5
LOG_SECONDS = 30
RECENT_SLICES = 600  # the time left assumes that the server stays as busy as it was in about so many


@dataclass(frozen=True)
class _Order:
    """What the child is to do."""

    config: Config
    path: Path
    background: bool
    weights: bool


class CalibrationJob:
    """Writes a bundle to `path`. Leaving its `with` kills it, and a later job resumes from its last stage.

    In the `background` it has a low priority and reports a status. Otherwise it draws progress bars.
    With `weights` it fills the store of quantized weights at `path` instead.
    """

    def __init__(self, config: Config, path: Path, *, background: bool, weights: bool = False) -> None:
        self._title = "Quantization" if weights else "Calibration"
        self.status = self._reported = CalibrationStatus()
        self.error: str | None = None  # why it failed
        self._pipe, theirs = Pipe()
        with theirs:
            self._child = start_child(
                __name__,
                [str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                process_group=0 if background else None,  # Ctrl-C is for the server, which drains
            )
        self._pipe.send(_Order(config, path, background, weights))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver can't be reaped
            self._child.wait(10)

    def wait(self) -> bool:
        """Waits for a job in the foreground, and returns whether it succeeded."""
        self._child.wait()
        self._poll()
        return not self.error

    async def supervise(self, server_is_busy: Callable[[], bool]) -> None:
        """Follows a job in the background to its end: keeps `status`, logs it, and pauses the job for the server."""
        paused, logged = False, (self.status.stage, time.monotonic())
        ran, recent_share = 0, 1.0  # of the slices
        for number in itertools.count(1):
            ran, recent_share = ran + (not paused), recent_share + ((not paused) - recent_share) / RECENT_SLICES
            self._poll(slowdown=ran / number / recent_share)
            if self.status.state != "running":
                break
            if paused != (paused := number % SLICES != 0 and server_is_busy()):
                with contextlib.suppress(ProcessLookupError):  # its group has its other workers too
                    os.killpg(self._child.pid, signal.SIGSTOP if paused else signal.SIGCONT)
            if self.status.stage != logged[0] or time.monotonic() > logged[1] + LOG_SECONDS:
                logged = self.status.stage, time.monotonic()
                log.info("%s", _describe(self.status))
            await asyncio.sleep(SLICE_SECONDS)
        if self.error:
            log.error("%s The server goes on with an exact cache, and calibrates again at its next start.", self.error)

    def _poll(self, slowdown: float = 1) -> None:
        """Updates `status`. The child estimates the time left from its pace so far, which `slowdown` corrects."""
        code = self._child.poll()
        with contextlib.suppress(EOFError, OSError):
            while self._pipe.poll():
                if isinstance(message := self._pipe.recv(), CalibrationStatus):
                    self._reported = message
                else:
                    self.error = f"{self._title} failed: {message}"
        left = self._reported.seconds_left
        self.status = replace(self._reported, seconds_left=left and left * slowdown)
        if code == 0:
            self.status = replace(self.status, state="done", progress=1, seconds_left=0)
        elif code is not None:
            killed = f"{self._title} was killed, probably for want of memory."
            self.error = self.error or (
                killed if code == -signal.SIGKILL else f"{self._title} ended with status {code}."
            )
            self.status = replace(self.status, state="failed", seconds_left=None)


def _describe(status: CalibrationStatus) -> str:
    doing = STAGES[status.stage].title.lower() if status.stage in STAGES else status.stage
    line, left = f"Calibrating: {status.progress:.0%} done, {doing}", status.seconds_left
    if left is None:
        return f"{line}."
    return f"{line}, about {f'{left / 60:.0f} min' if left >= 90 else f'{left:.0f} s'} left."


def _give_way() -> None:
    """Makes this process the one to wait for a core, and the one to be killed if memory runs out."""
    os.nice(NICENESS)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or its threads spin against the engine's
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def main() -> int:
    parent = Connection(int(sys.argv[1]))
    order: _Order = parent.recv()
    logs.configure()
    if order.background:
        _give_way()
        meter.set(ProgressMeter(parent.send))
    try:
        from aquaserve.calibration.calibrate import write_bundle  # loads torch, which reads the environment once
        from aquaserve.calibration.quantization.fill import fill_store

        config = order.config
        if order.weights:
            fill_store(config.model, order.path)
        else:
            write_bundle(config.model, config.calibration, order.path, if_absent=True, engine=config.engine)
    except UserError as error:
        parent.send(str(error))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        log.exception("Calibration met an unexpected error.")
        parent.send(f"{type(error).__name__}: {str(error).rstrip('.')}.")
    else:
        logs.flush()
        os._exit(0)  # unloading torch takes seconds, and many more while it is paused
    return 1
