"""A request as the engine follows it. No torch."""

import secrets
from collections import Counter

from aquaserve.engine.request import FinishReason, Logprob, Request


class Sequence:
    """There is no prefill or decode phase: `computed` of the `tokens` are cached, and a step computes more."""

    def __init__(self, request: Request, eos_token_ids: frozenset[int]) -> None:
        self.id, self.prompt, self.params = request.id, request.prompt, request.params
        self.tokens = list(request.prompt)
        self.seed = secrets.randbits(64) if self.params.seed is None else self.params.seed % 2**64
        self.ends = self.params.stop_token_ids | eos_token_ids  # held back until min_tokens
        self.stops = self.params.stop_token_ids if self.params.ignore_eos else self.ends
        self.counts: Counter[int] = Counter()  # of the output's tokens
        self.prompt_logprobs: list[Logprob] = []
        self.blocks: tuple[int, ...] = ()
        self.computed = 0
        self.tail_full = False  # the last page computed is whole, and not yet sealed
        self.last_step = -1

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.counts[token] += 1
        return "stop" if token in self.stops else "length" if self.generated >= self.params.max_tokens else None
