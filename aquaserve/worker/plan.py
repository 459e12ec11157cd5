"""What the scheduler tells a worker to do in one step, and what it gets back. Plain data, with no torch."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from aquaserve.kv_cache.layout import PageAddress, Span
from aquaserve.worker.request import Logprob, Request

PageInEachGroup = tuple[PageAddress, ...]


class ScheduledChunk(NamedTuple):
    """One request's share of a step."""

    request_id: int
    span: Span
    completes: bool  # it reaches the request's last token, so the next one is sampled


@dataclass(frozen=True)
class CacheOperations:
    """Moves of pages between forms and tiers. A worker makes them in this order, before it computes any chunk."""

    saves: tuple[tuple[bytes, PageInEachGroup], ...] = ()  # records and snapshots to write to the lower tiers, by key
    moves: tuple[Mapping[int, int], ...] = ()  # blocks to copy to others, in turns
    touches: tuple[tuple[bytes, ...], ...] = ()  # the keys of prefixes that were used
    fetches: tuple[tuple[int, tuple[bytes, ...], int], ...] = ()  # reads to start: an id, the keys and their first page
    installs: tuple[tuple[int, tuple[PageInEachGroup, ...]], ...] = ()  # finished reads, and where their records go
    rebuilds: tuple[PageAddress, ...] = ()  # hot copies to make from records


@dataclass(frozen=True)
class SchedulerOutput:
    """The plan of one step."""

    step: int
    chunks: tuple[ScheduledChunk, ...] = ()
    new_requests: tuple[Request, ...] = ()  # those that have their first chunk here
    ended_ids: tuple[int, ...] = ()  # requests to forget first, since a new one may have the same id
    cache_operations: CacheOperations = CacheOperations()
    new_blocks: tuple[int, ...] = ()  # those that have changed hands since the last plan
    slow: bool = False  # its requests attend to records, and the others sit it out
    redraws: tuple[int, ...] = ()  # requests whose draws were postponed, the longest wait first


class StepResults(NamedTuple):
    """What came of a step, by each chunk's index in the plan. Its redraws are numbered on from its chunks."""

    tokens: Mapping[int, int]  # of the chunks that were due one
    logprobs: Mapping[int, Logprob] = {}
    prompt_logprobs: Mapping[int, list[Logprob]] = {}
    hidden_states: Mapping[int, Any] = {}
    overflowed: Set[int] = frozenset()  # their activations are not finite
    grammar_failed: Set[int] = frozenset()
    after_drafts: Mapping[int, list[tuple[int, Logprob | None]]] = {}  # the token drawn after each accepted draft
    postponed: Set[int] = frozenset()  # they were due a token, but the step had no time for their grammars' masks
