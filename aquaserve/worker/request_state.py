"""What a worker remembers of a request from one step to the next."""

import secrets
from array import array

from aquaserve.worker.grammar import GrammarMatcher
from aquaserve.worker.request import Request


class RequestState:
    """A request's tokens so far, and what the sampler needs to know of them."""

    def __init__(self, request: Request, eos_token_ids: frozenset[int]) -> None:
        self.prompt, self.params, self.tokens = request.prompt, request.params, list(request.prompt)
        params = self.params
        self.seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.ends = params.stop_token_ids | eos_token_ids  # held back until min_tokens
        self.matcher = GrammarMatcher(params.grammar, self.ends, len(self.prompt)) if params.grammar else None
        self.penalized = bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)
        self.num_scored = 0  # prompt tokens whose log-probabilities were reported
        # The distinct tokens and their counts in the output, as arrays, so that penalties needn't walk the context.
        self._places: dict[int, int] = {}
        self.distinct, self.counts = array("q"), array("f")
        for token in set(self.prompt) if params.repetition_penalty != 1 else ():
            self._place(token)

    @property
    def allows_overlap(self) -> bool:
        """Whether its next step can be launched before the host has read this one's token."""
        scored = self.params.logprobs is not None or self.params.prompt_logprobs is not None
        return not (self.matcher or self.penalized or scored)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.counts[self._place(token)] += 1

    def _place(self, token: int) -> int:
        if (place := self._places.setdefault(token, len(self.distinct))) == len(self.distinct):
            self.distinct.append(token)
            self.counts.append(0)
        return place
