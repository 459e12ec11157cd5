"""A request as the scheduler follows it."""

from typing import Any, NamedTuple

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kv_cache.block_pool import Page, RequestPages, first_key, next_key
from aquaserve.kv_cache.layout import BlockTable
from aquaserve.worker.request import FinishReason, Logprob, Request


class Rank(NamedTuple):
    """A sequence's place in line. The least goes first, and the greatest is the first to be preempted."""

    priority: int = 0
    surplus: bool = False  # it is beyond its request's share
    arrival: int = 0

    @property
    def precedence(self) -> tuple[int, bool]:
        """A waiting sequence may preempt one whose precedence is greater."""
        return self.priority, self.surplus


class Sequence:
    """A request's tokens and pages. There is no prefill or decode phase: each step computes some more of its tokens."""

    def __init__(self, request: Request, eos_token_ids: frozenset[int]) -> None:
        self.request, self.id, self.prompt, self.params = request, request.id, request.prompt, request.params
        self.tokens = list(request.prompt)
        self.group, self.rank = request.id if request.group is None else request.group, Rank()
        self.overtaken = 0  # by shorter prompts, while it was first in line and didn't fit
        self.started = 0.0  # when it was first given work, by the monotonic clock
        self.postponed = False  # a worker holds its next token's logits, and has yet to draw from them
        self.max_length = len(self.prompt) + self.params.max_tokens
        ignores_eos = self.params.ignore_eos and not self.params.grammar
        self.stops = self.params.stop_token_ids | (frozenset() if ignores_eos else eos_token_ids)
        self.prompt_logprobs: list[Logprob] = []
        self.hidden_states: list[Any] = []
        self.num_computed = 0
        self.num_cached: int | None = None  # how many tokens it had when it first computed any
        self.length = len(self.tokens)  # counting a token that a launched step is still drawing
        self.last_step = 0
        self.ended = False  # its id may then be another's
        # Only the KVCacheManager changes the rest.
        self.held: list[RequestPages] = []  # in each group
        self.tables: tuple[BlockTable, ...] = ()  # of those
        self.room = 0  # the length that it can reach as it is held
        self.exact_from = 0  # the first position that it has computed since its pages last came from a cache
        self.hot = False  # it attends to hot copies
        self.cold: list[int] = []  # its sealed pages whose hot copies may have to be rebuilt first
        self.fetch_id: int | None = None  # of the read from a lower tier that it waits for
        self.fetches_more = False  # once its windows have moved on
        self.fork = 0  # after so many pages it parts from a cached sequence
        self.state = RequestPages(0)  # its recurrent state, and the snapshots that it holds
        self.state_table = b""  # that state's blocks
        self.restore: Page | None = None  # the snapshot that its next span starts from
        self.reply_snapshot = 0  # the pages before the latest in its reply
        self._keys = [first_key(self.params.cache_salt)]

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def num_uncomputed(self) -> int:
        return self.length - self.num_computed

    @property
    def num_pages(self) -> int:
        """How many pages every group has opened."""
        return min([len(held.pages) for held in self.held])

    @property
    def num_whole_pages(self) -> int:
        return max(self.num_computed // PAGE, pages_for(self.exact_from))

    @property
    def may_open_a_page(self) -> bool:
        """Whether its output could go on past the page that it is in. Its last token is no input."""
        return pages_for(self.max_length - 1) > pages_for(self.length)

    @property
    def reusable_pages(self) -> int:
        """How many pages may come from a cache. The last token is always computed, and so is any that is scored."""
        scored = len(self.prompt_logprobs)
        scoring = self.params.prompt_logprobs is not None and scored < len(self.prompt) - 1
        return (scored if scoring else len(self.tokens) - 1) // PAGE

    @property
    def resume_points(self) -> tuple[int, int]:
        """The numbers of pages from which others are likely to go on: its fork, and the most that its prompt has."""
        return self.fork, (len(self.prompt) - 1) // PAGE

    def key(self, page: int) -> bytes:
        """The prefix cache's key for one of its pages, whose tokens must all be known."""
        while (known := len(self._keys) - 1) <= page:
            self._keys.append(next_key(self._keys[-1], self.tokens[known * PAGE : (known + 1) * PAGE]))
        return self._keys[page + 1]

    def limit_to(self, longest: int) -> bool:
        """Ends its output at this length at the latest. Returns False if that leaves no room for its next step."""
        self.max_length = min(self.max_length, longest)
        return len(self.tokens) + bool(self.params.max_tokens) <= longest

    def append(self, token: int) -> FinishReason | None:
        """Adds a sampled token, and returns why the sequence ends with it, if it does."""
        self.tokens.append(token)
        if (known := len(self.tokens)) > self.length:
            self.length = known
        return "stop" if token in self.stops else "length" if known >= self.max_length else None
