"""A step that has been launched, and the reading of its results."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.engine import device_sampler
from aquaserve.kernels.transfer import Download, on_device
from aquaserve.scheduler.scheduler import Plan
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker import sampler
from aquaserve.worker.request import Logprob, SamplingParams


class Result(NamedTuple):
    """For one chunk."""

    prompt_logprobs: list[Logprob]
    token: int | None = None  # None if none was due
    logprob: Logprob | None = None
    finite: bool = True


def take_rows(x: Tensor, rows: list[int]) -> Tensor:
    """`rows` ascend."""
    return x if len(rows) == len(x) else x.index_select(0, on_device(rows, x.device))


def _can_wait(params: SamplingParams) -> bool:
    return device_sampler.takes(params) and params.logprobs is None and params.prompt_logprobs is None


@dataclass
class PendingStep:
    """Chunks are named by their index in the plan."""

    plan: Plan
    scored: dict[int, list[Logprob]] = field(default_factory=dict)
    tokens: dict[int, int | None] = field(default_factory=dict)  # None if the logits were not numbers
    logprobs: dict[int, Logprob] = field(default_factory=dict)
    drawn: Tensor | None = None  # the tokens that are on the device
    places: dict[Sequence, int] = field(default_factory=dict)  # of each one's sequence in `drawn`
    _draws: tuple[list[int], Download] | None = None
    _checks: tuple[list[int], Download] | None = None

    @property
    def can_wait(self) -> bool:
        """Whether the next step can be scheduled and launched before this one's results are read."""
        plan = self.plan  # a slow step's time is what the other requests are owed, so it must be the real one
        return bool(plan.chunks) and not plan.slow and all(_can_wait(chunk.sequence.params) for chunk in plan.chunks)

    def check(self, sums: dict[int, Tensor]) -> None:
        """These chunks fail unless their sums are finite."""
        if sums:
            self._checks = list(sums), Download(torch.stack(list(sums.values())).isfinite())

    def draw(self, logits: Tensor, due: list[int], *, leave: bool) -> None:
        """`logits` has a row for each chunk that is due a token. If `leave`, those that can stay on the device do."""
        chunks = [self.plan.chunks[index] for index in due]
        there = [leave and device_sampler.takes(chunk.sequence.params) for chunk in chunks]
        if rows := [row for row, taken in enumerate(there) if taken]:
            self.drawn = device_sampler.sample(take_rows(logits, rows), [chunks[row] for row in rows])
            self.places = {chunks[row].sequence: place for place, row in enumerate(rows)}
            self._draws = [due[row] for row in rows], Download(self.drawn)
        if rows := [row for row, taken in enumerate(there) if not taken]:
            found = sampler.sample(take_rows(logits, rows), [chunks[row].sequence for row in rows])
            self.tokens.update(zip((due[row] for row in rows), found, strict=True))
        if rows := [row for row, chunk in enumerate(chunks) if chunk.sequence.params.logprobs is not None]:
            self._read_draws()
            asking, tops = [due[row] for row in rows], [chunks[row].sequence.params.logprobs or 0 for row in rows]
            values = sampler.logprobs(take_rows(logits, rows), [self.tokens[index] or 0 for index in asking], tops)
            self.logprobs = dict(zip(asking, values, strict=True))

    def _read_draws(self) -> None:
        if self._draws:
            (indices, download), self._draws = self._draws, None
            self.tokens.update((i, None if t < 0 else t) for i, t in zip(indices, download.wait(), strict=True))

    def results(self) -> list[Result]:
        """Waits for this step, and for none that was launched after it."""
        self._read_draws()
        spoiled = {index for index, token in self.tokens.items() if token is None}
        if self._checks:
            indices, download = self._checks
            spoiled.update(index for index, finite in zip(indices, download.wait(), strict=True) if not finite)
        return [
            Result(self.scored.get(index, []), self.tokens.get(index), self.logprobs.get(index), index not in spoiled)
            for index in range(len(self.plan.chunks))
        ]
