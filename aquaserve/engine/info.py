"""What the engine tells the process that fronts it, and which requests it takes. Plain data, with no torch."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from aquaserve.config.values import MAX_LOGPROBS
from aquaserve.system.errors import InvalidRequest, context_overflow
from aquaserve.worker.request import SamplingParams


@dataclass(frozen=True)
class PathLoss:
    """What calibration measured for one way of reading the cache."""

    path: str  # "record", "hot", or "rebuilt": a hot copy made from a record
    kl: float
    perplexity_rise: float
    context: int


@dataclass(frozen=True)
class EngineInfo:
    """The engine's limits and its cache's shape. They change only when the cache is replaced."""

    vocab_size: int
    max_model_len: int  # the longest sequence, prompt and output together, that both the model and the cache allow
    eos_token_ids: frozenset[int]
    cache_mode: str
    block_size: int
    num_blocks: int  # block_size × num_blocks tokens fit
    cache_bytes: int
    bits_per_value: float
    summary: tuple[str, ...]  # lines for the operator
    losses: tuple[PathLoss, ...] = ()
    hot_length: int = 0  # in the adaptive mode, longer sequences attend to records and not to hot copies
    recent: int = 0  # as in Bundle


@dataclass(frozen=True)
class CalibrationStatus:
    """How far along the calibration is that runs beside a server."""

    state: Literal["running", "done", "failed"] = "running"
    stage: str = "starting"  # then each of calibration.progress.STAGES, "switching", and at the end none
    progress: float = 0.0  # 0 to 1. It falls back when a fit has to be widened.
    seconds_left: float | None = None  # None until there is a pace to go by


@dataclass(frozen=True)
class CacheUsage:
    """How much of one form is in one tier, whether in use or only cached."""

    form: str  # "exact", "hot" or "record"; or "state", for recurrent states and their snapshots
    tier: str  # "device", "host" or "disk"
    pages: int
    bytes: int


@dataclass(frozen=True)
class DraftCounts:
    """What speculation has done since start-up."""

    drafts: int
    tokens: int  # in those
    accepted: tuple[int, ...]  # of those, by position in the draft


@dataclass(frozen=True)
class EngineStats:
    """The engine's gauges and counters, for /metrics."""

    running: int = 0
    waiting: int = 0
    deferred: int = 0  # of those waiting, the ones that only the compressed cache will hold
    cache_usage: float = 0.0  # 0 to 1. What could be evicted counts as free.
    holdings: tuple[CacheUsage, ...] = ()
    preemptions: int = 0  # this and the rest count from start-up
    prefix_queries: int = 0  # prompt tokens
    prefix_hits: int = 0  # those that were cached
    rebuilds: int = 0  # pages whose hot copy was made from their record
    expert_load: tuple[tuple[int, ...], ...] = ()  # for each expert layer and expert, its tokens
    speculation: DraftCounts | None = None


def validate(prompt: tuple[int, ...], params: SamplingParams, info: EngineInfo) -> None:
    """Raises InvalidRequest unless the engine can run this to its end."""
    if not prompt:
        raise InvalidRequest("The prompt is empty.", "prompt")
    if len(prompt) + params.max_tokens > info.max_model_len:
        needs = f"{len(prompt) + params.max_tokens}: {len(prompt)} in the prompt and {params.max_tokens} to generate"
        param = "prompt" if len(prompt) >= info.max_model_len else "max_tokens"
        raise context_overflow(info.max_model_len, f"the request needs {needs}", param)
    listed = {name: getattr(params, name) for name in ("stop_token_ids", "logit_bias", "allowed_token_ids")}
    for name, ids in {"prompt": prompt, **listed, "bad_words": [*chain(*params.bad_sequences)]}.items():
        if ids and not 0 <= min(ids) <= max(ids) < info.vocab_size:
            raise InvalidRequest(f"{name} has a token id outside the vocabulary, 0 to {info.vocab_size - 1}.", name)
    ranges: dict[str, tuple[float, float]] = {
        "max_tokens": (0, info.max_model_len),
        "min_tokens": (0, params.max_tokens),
        "temperature": (0, math.inf),
        "top_k": (0, math.inf),
        "top_p": (0, 1),
        "min_p": (0, 1),
        "repetition_penalty": (math.ulp(0), math.inf),
        "presence_penalty": (-2, 2),
        "frequency_penalty": (-2, 2),
        "logprobs": (0, MAX_LOGPROBS),
        "prompt_logprobs": (0, MAX_LOGPROBS),
    }
    for name, (low, high) in ranges.items():
        value = getattr(params, name)
        if value is not None and not (low <= value <= high and value < math.inf):
            bound = "above 0" if 0 < low < 1 else f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InvalidRequest(f"{name} must be a finite number, {bound}.", name)
    if not all(-100 <= bias <= 100 for bias in params.logit_bias.values()):
        raise InvalidRequest("Each logit_bias must be from -100 to 100.", "logit_bias")
    ends, allowed = params.stop_token_ids | info.eos_token_ids, params.allowed_token_ids
    if params.min_tokens and (len(ends) >= info.vocab_size or (allowed and allowed <= ends)):
        raise InvalidRequest("min_tokens leaves no token to draw, since every token is a stop token.", "min_tokens")
    if params.grammar and not params.stop_token_ids | info.eos_token_ids:
        raise InvalidRequest("With no EOS token, constrained output needs stop_token_ids.", "stop_token_ids")
