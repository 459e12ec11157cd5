"""What goes into the generation path and what comes out of it, in no API's dialect."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from aquaserve.tokenizer.tools.calls import CallDelta
from aquaserve.worker.request import Logprob, SamplingParams

MAX_CHOICES = 1024  # prompts × n


class ToolSpec(NamedTuple):
    """A function that the model may call. If it is `strict`, calls are held to the JSON schema `parameters`."""

    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool


class OutputFormat(NamedTuple):
    """The shape that an answer must have: JSON that fits a schema, a regex's match, or one of some strings."""

    param: str  # the caller's name for it, to blame in errors
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation to be answered."""

    messages: list[dict[str, Any]]  # as chat templates take them
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[ToolSpec] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: frozenset[str] | None = None  # the names of those that may be called, if not all
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    splits_reasoning: bool = False  # even for a family whose replies otherwise keep it in their text


@dataclass(frozen=True)
class GenerationRequest:
    """Prompts or a chat, and how to continue them."""

    prompts: Sequence[str | Sequence[int]] | Chat
    params: SamplingParams
    n: int = 1  # choices for each prompt
    fit_max_tokens: bool = False  # lowers max_tokens to the room that the context has left, rather than refusing
    stop: tuple[str, ...] = ()
    output_format: OutputFormat | None = None
    echo: bool = False
    add_bos: bool = True  # to a text prompt
    skip_special_tokens: bool = True
    include_stop: bool = False  # the stop string, or stop token, stays in the text
    bad_words: tuple[str, ...] = ()
    truncate_to: int | None = None  # keeps only so many of a prompt's last tokens; −1 is as many as fit
    priority: Any = 0  # as the client sent it. It is checked only where it counts.


class TokenScore(NamedTuple):
    """A token of a choice, with its log-probability."""

    token: int
    logprob: Logprob | None  # None for a prompt's first token
    offset: int  # where the token's text starts in the choice's


class ChoiceOutput(NamedTuple):
    """What one token adds to a choice or, once they are joined, the whole choice."""

    choice: int  # its number in the generation
    first: bool
    num_tokens: int  # generated
    text: str
    scores: list[TokenScore] | None  # None unless logprobs were asked for
    finish: str | None  # "stop", "length" or "tool_calls"
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    hidden_states: Sequence[Any] = ()
    arrival: float = 0  # when it came from the engine, by the monotonic clock
    token_ids: Sequence[int] = ()
    num_reasoning_tokens: int = 0
    stop_reason: str | int | None = None  # the stop string or stop token that ended it
    prompt_logprobs: Sequence[Logprob] | None = None  # in the first, from the prompt's second token
    num_cached: int = 0  # of the prompt's tokens; in the first, and with `progress`
    started: float = 0  # in the first: when the engine began on it
    progress: int = 0  # if not 0, so many of the prompt's tokens are done, and this is no token's output
