"""A step that has been launched, and the reading of its results."""

from dataclasses import dataclass, field

from torch import Tensor

from aquaserve.kernels.transfer import Download
from aquaserve.worker.plan import ChunkResult, SchedulerOutput
from aquaserve.worker.request import Logprob
from aquaserve.worker.request_state import RequestState


@dataclass
class PendingStep:
    """A launched step, whose results may still be on the device. Chunks are named by their index in the plan."""

    plan: SchedulerOutput
    states: list[RequestState]  # of each chunk's request
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    logprobs: dict[int, Logprob] = field(default_factory=dict)
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    sampled: Tensor | None = None  # the tokens, on the device
    places: dict[RequestState, int] = field(default_factory=dict)  # of each request's token in `sampled`
    tokens: Download | None = None  # `sampled`, on its way to the host
    checked: list[int] = field(default_factory=list)  # the chunks that fail unless their activations are finite
    finite: Download | None = None

    @property
    def allows_overlap(self) -> bool:
        """Whether the next step can be scheduled and launched before this one's results are read."""
        # A slow step's time is what the other requests are owed, so it must be the real one.
        return bool(self.states) and not self.plan.slow and all(state.allows_overlap for state in self.states)

    def results(self) -> list[ChunkResult]:
        """Waits for this step, and for none that was launched after it. Call it once."""
        tokens, results = self.tokens.wait() if self.tokens else [], []
        finite = dict(zip(self.checked, self.finite.wait() if self.finite else [], strict=True))
        for index, state in enumerate(self.states):
            token = tokens[self.places[state]] if state in self.places else None
            if token is not None:
                state.append(token)
            scored, logprob = self.prompt_logprobs.get(index, []), self.logprobs.get(index)
            sound, failed = finite.get(index, True) and token != -1, bool(state.matcher and state.matcher.failed)
            results.append(ChunkResult(scored, token, logprob, sound, failed, self.hidden_states.get(index)))
        return results
