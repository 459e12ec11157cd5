"""What goes into the engine and what comes out. Plain data that crosses the process boundary; no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from aquaserve.worker.grammar import Grammar

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class SamplingParams:
    """How one choice's tokens are drawn, when it ends, and what is reported of it."""

    max_tokens: int = 16  # 0 only scores the prompt
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # any integer; the engine draws one if there is none
    repetition_penalty: float = 1.0  # on the prompt's tokens and the output's
    presence_penalty: float = 0.0  # on the output's alone
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: frozenset[int] = frozenset()  # if there are any, no other is drawn
    bad_sequences: tuple[tuple[int, ...], ...] = ()  # no token is drawn that ends one, unless nothing else is allowed
    min_tokens: int = 0  # until then no EOS or stop token is drawn
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each output token's log-probability, and this many alternatives
    prompt_logprobs: int | None = None  # the same for the prompt, from its second token
    hidden_states: bool = False  # report the last layer's output for each position that is computed
    cache_salt: str = field(default="", repr=False)  # only requests with the same one share cached prefixes
    grammar: Grammar | None = None  # once it allows nothing more the output stops, despite min_tokens and ignore_eos
    priority: int = 0  # the least is served first
    reports_progress: bool = False  # through its prompt, in outputs that come before the first token's


@dataclass(frozen=True)
class Request:
    """One choice, as the engine receives it."""

    id: int  # unique among unfinished requests
    prompt: tuple[int, ...]
    params: SamplingParams
    group: int | None = None  # the id of the first of the choices that were submitted together with it


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability and its likeliest rivals', before penalties and temperature. Always finite."""

    value: float
    top: tuple[tuple[int, float], ...]  # (token, log-probability), likeliest first


class EngineOutput(NamedTuple):
    """One step's news of one request. A request that isn't aborted gets exactly one `finish`, in its last output."""

    id: int
    token: int | None = None  # an EOS or stop token is reported too; None with max_tokens 0 and on an error
    logprob: Logprob | None = None
    prompt_logprobs: tuple[Logprob, ...] | None = None  # all len(prompt) − 1 of them, in the first output
    finish: FinishReason | None = None
    error: str | None = None
    error_code: str | None = None  # set if the request itself is at fault, and not the engine
    cached_tokens: int = 0  # of the prompt, which were not computed for this request; in the first output
    hidden_states: tuple[Any, ...] = ()  # tensors, [positions, hidden], of the steps since the last output
    started: float = 0  # when it was first given work, by the monotonic clock; in the first output
    progress: int = 0  # if not 0, so many of the prompt's tokens are done, and there is no token yet
