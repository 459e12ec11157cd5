"""Calibration's stages, and how far along it is. No torch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from tqdm import tqdm

from aquaserve.engine.info import CalibrationStatus

REPORT_SECONDS = 0.25
TRUSTED_SHARE = 0.01  # of the work, after which its pace says something of the time left


class Stage(NamedTuple):
    """One part of a calibration."""

    title: str
    unit: str
    share: float  # of the whole time, as measured on a CPU


STAGES = {
    "text": Stage("Writing text", "tokens", 0.08),
    "sensitivity": Stage("Measuring sensitivity", "layers", 0.5),
    "fit": Stage("Fitting codes", "layers", 0.13),
    "loss": Stage("Measuring loss", "pages", 0.29),
}


class ProgressMeter:
    """Turns the stages' counts into statuses. The time left comes from the pace so far, pauses included."""

    def __init__(self, report: Callable[[CalibrationStatus], None]) -> None:
        self._report = report
        self._start: float | None = None
        self._worked = 0.0  # the share that this process has done, which leaves out stages that it resumed after
        self._last = ("", 0.0)  # the stage and the time of the last report

    def advance(self, name: str, done: int, total: int) -> None:
        """Notes that a stage has begun, if `done` is 0, or else that it has done one more of its units."""
        now, share = time.monotonic(), STAGES[name].share
        self._start = self._start or now
        self._worked += share / total if done else 0
        if name == self._last[0] and now < self._last[1] + REPORT_SECONDS:
            return
        self._last = name, now
        earlier = list(STAGES.values())[: list(STAGES).index(name)]
        progress = min(sum(stage.share for stage in earlier) + share * done / total, 1)
        left = (1 - progress) * (now - self._start) / self._worked if self._worked >= TRUSTED_SHARE else None
        self._report(CalibrationStatus("running", name, progress, left))


meter: ContextVar[ProgressMeter | None] = ContextVar("meter", default=None)


@contextmanager
def stage(name: str, total: int) -> Iterator[Callable[[], object]]:
    """Yields a function to call after each of the stage's `total` units. It moves the `meter`, or else a bar."""
    if current := meter.get():
        counts = iter(range(1, total + 1))
        current.advance(name, 0, total)
        yield lambda: current.advance(name, next(counts), total)
    else:
        with tqdm(desc=STAGES[name].title, total=total, unit=f" {STAGES[name].unit}") as bar:
            yield bar.update
