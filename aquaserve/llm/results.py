"""What `LLM` returns: a `Completion` for each choice or, given `SamplingParams`, a `RequestOutput` for each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aquaserve.frontend.request import ChoiceOutput
from aquaserve.llm.params import SamplingParams
from aquaserve.server.openai.reply import OpenAIReply, ranked_logprobs
from aquaserve.tokenizer.detokenizer import Vocabulary
from aquaserve.worker import request as engine


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One choice. `tool_calls` and `logprobs` have the shapes that they have over HTTP."""

    text: str
    finish_reason: str  # "stop", "length" or "tool_calls"
    reasoning: str
    tool_calls: list[dict[str, Any]]
    logprobs: dict[str, Any] | None
    prompt_tokens: int
    completion_tokens: int


@dataclass
class Logprob:
    """A token's log-probability. Its rank is known only if it is among the alternatives that were asked for."""

    logprob: float
    rank: int | None
    decoded_token: str


@dataclass
class CompletionOutput:
    """One choice of a prompt. Its `token_ids` include the EOS or stop token that ended it."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    """A prompt and its choices."""

    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


def completion(reply: OpenAIReply, prompt_tokens: int, choice: ChoiceOutput) -> Completion:
    written = reply.choice(choice).model_dump(exclude_unset=True)
    return Completion(
        text=choice.text,
        finish_reason=written["finish_reason"],
        reasoning=choice.reasoning,
        tool_calls=written.get("message", {}).get("tool_calls", []),
        logprobs=written["logprobs"],
        prompt_tokens=prompt_tokens,
        completion_tokens=choice.num_tokens,
    )


def request_output(
    id: int,
    text: str | None,
    tokens: Sequence[int],
    params: SamplingParams,
    choices: Sequence[ChoiceOutput],
    vocabulary: Vocabulary,
) -> RequestOutput:
    def ranked(token: int, found: engine.Logprob | None) -> dict[int, Logprob]:
        assert found
        entries = ranked_logprobs(token, found, len(found.top)).items()
        return {one: Logprob(value, rank, vocabulary.label(one)) for one, (value, rank) in entries}

    def output(index: int, choice: ChoiceOutput) -> CompletionOutput:
        scores = None if choice.scores is None else [ranked(token, found) for token, found, _ in choice.scores]
        total = None if choice.scores is None else sum(found.value for _, found, _ in choice.scores if found)
        shown = choice.text if params.detokenize else ""
        return CompletionOutput(index, shown, list(choice.token_ids), total, scores, choice.finish, choice.stop_reason)

    first, outputs = choices[0], [output(index, choice) for index, choice in enumerate(choices)]
    scored = None if first.prompt_logprobs is None else [None, *map(ranked, tokens[1:], first.prompt_logprobs)]
    return RequestOutput(str(id), text, list(tokens), scored, outputs, True, first.num_cached)
