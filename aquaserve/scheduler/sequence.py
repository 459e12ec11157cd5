"""A request as the engine follows it. No torch."""

import secrets
from array import array
from collections.abc import Callable
from typing import Any

from aquaserve.config.paging import PAGE
from aquaserve.kv_cache.block_pool import RequestPages, first_key, next_key
from aquaserve.worker.grammar import GrammarMatcher
from aquaserve.worker.request import FinishReason, Logprob, Request

Fetch = Callable[[], list[Any] | None]  # None while a lower tier is being read, and then the records that it had


class Sequence:
    """There is no prefill or decode phase: `computed` of the `tokens` are cached, and a step computes more."""

    def __init__(self, request: Request, eos_token_ids: frozenset[int]) -> None:
        self.id, self.prompt, self.params = request.id, request.prompt, request.params
        self.tokens = list(request.prompt)
        self.seed = secrets.randbits(64) if self.params.seed is None else self.params.seed % 2**64
        self.ends = self.params.stop_token_ids | eos_token_ids  # held back until min_tokens
        self.guide = GrammarMatcher(self.params.grammar, self.ends) if self.params.grammar else None
        self.stops = self.params.stop_token_ids if self.params.ignore_eos and not self.guide else self.ends
        # The distinct tokens and their counts in the output, as arrays, so that penalties needn't walk the context.
        self._places: dict[int, int] = {}
        self.distinct, self.counts = array("q"), array("f")
        if self.params.repetition_penalty != 1:
            for token in set(request.prompt):
                self._place(token)
        self.prompt_logprobs: list[Logprob] = []
        self.lease = RequestPages()
        self.computed = 0
        self.cached: int | None = None  # how many tokens it had when it first computed any
        self.hot = False  # it attends to hot copies
        self.cold: list[int] = []  # its sealed pages whose hot copies may have to be rebuilt first
        self.fetch: Fetch | None = None
        self.last_step = 0
        self._keys = [first_key(self.params.cache_salt)]

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable_pages(self) -> int:
        """How many may come from a cache. The last token is always computed, and so is any that has to be scored."""
        scored = len(self.prompt_logprobs)
        scoring = self.params.prompt_logprobs is not None and scored < len(self.prompt) - 1
        return (scored if scoring else len(self.tokens) - 1) // PAGE

    def key(self, page: int) -> bytes:
        """Of a page whose tokens are all known."""
        while (known := len(self._keys) - 1) <= page:
            self._keys.append(next_key(self._keys[-1], self.tokens[known * PAGE : (known + 1) * PAGE]))
        return self._keys[page + 1]

    def _place(self, token: int) -> int:
        if (place := self._places.setdefault(token, len(self.distinct))) == len(self.distinct):
            self.distinct.append(token)
            self.counts.append(0)
        return place

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.counts[self._place(token)] += 1
        if self.guide and self.guide.failed:
            return "error"
        return "stop" if token in self.stops else "length" if self.generated >= self.params.max_tokens else None
