"""A step that has been launched, and the reading of its results."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from aquaserve.kernels.transfer import Download
from aquaserve.worker.logprobs import PendingLogprobs
from aquaserve.worker.plan import SchedulerOutput, StepResults
from aquaserve.worker.request_state import RequestState


@dataclass
class PendingStep:
    """A launched step, whose results may still be on the device. Chunks are named by their index in the plan."""

    plan: SchedulerOutput
    states: list[RequestState]  # of each chunk's request, and then of each redraw's
    due: list[int] = field(default_factory=list)  # the chunks that draw a token
    logits: Tensor | None = None  # theirs, until they have drawn
    postponed: set[int] = field(default_factory=set)  # those that were due, and whose masks had to wait
    mask_seconds: float = 0.0
    drafted: dict[int, range] = field(default_factory=dict)  # chunks with drafts, and the logits' rows after those
    draft_logits: Tensor | None = None
    sampled: Tensor | None = None  # the tokens, on the device
    drawers: list[RequestState] = field(default_factory=list)  # whose each of those is
    tokens: Download | None = None
    logprobs: tuple[list[int], PendingLogprobs] | None = None  # with the chunks that asked for them
    prompt_logprobs: dict[int, list[PendingLogprobs]] = field(default_factory=dict)
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    checked: dict[int, slice] = field(default_factory=dict)  # chunks that fail unless these rows are finite
    row_sums: Download | None = None

    @property
    def allows_overlap(self) -> bool:
        """Whether the next step can be scheduled and launched before this one's results are read."""
        # A slow step's time is what the other requests are owed, so it must be the real one.
        return bool(self.states) and not self.plan.slow and not self.drafted

    def results(self) -> StepResults:
        """Waits for this step, and for none that was launched after it. Call it once."""
        tokens = dict(zip(self.due, self.tokens.wait() if self.tokens else [], strict=True))
        for state, token in zip(self.drawers, tokens.values(), strict=True):
            state.tokens.append(token if token > 0 else 0)  # a failed draw's request ends, but may be a step ahead
        sums = self.row_sums.wait() if self.row_sums else []
        overflowed = {index for index, rows in self.checked.items() if not math.isfinite(sum(sums[rows]))}
        return StepResults(
            tokens,
            dict(zip(self.logprobs[0], self.logprobs[1].wait(), strict=True)) if self.logprobs else {},
            {index: [one for part in parts for one in part.wait()] for index, parts in self.prompt_logprobs.items()},
            self.hidden_states,
            overflowed | {index for index, token in tokens.items() if token < 0},
            {index for index, state in enumerate(self.states) if state.matcher and state.matcher.failed},
            postponed=self.postponed,
        )
