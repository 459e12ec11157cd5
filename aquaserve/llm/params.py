"""What a script that was written for vLLM passes to `LLM`. The names and the defaults are vLLM's."""

from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any, Self, TypedDict


class TokensPrompt(TypedDict):
    """A prompt of token ids."""

    prompt_token_ids: list[int]


class TextPrompt(TypedDict):
    """A prompt of text."""

    prompt: str


@dataclass
class StructuredOutputsParams:
    """The shape that an answer must have. One field is set."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # which is refused
    json_object: bool | None = None


@dataclass
class SamplingParams:
    """How to continue a prompt. The fields mean what they do over HTTP, but no default is the model's."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # the context's end is a limit too, and with None the only one
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # which changes nothing, as with vLLM's usual tokenizers
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    truncate_prompt_tokens: int | None = None

    def clone(self) -> Self:
        return deepcopy(self)


def body_fields(params: SamplingParams) -> dict[str, Any]:
    """The fields of /v1/completions that ask for the same, but for `n`, whose limit is lower there."""
    return asdict(params) | {"n": 1, "max_tokens": -1 if params.max_tokens is None else params.max_tokens}


def prompt_fields(prompt: Any) -> dict[str, Any]:
    """The fields that a prompt stands for: text, token ids, or a dictionary with either."""
    if not isinstance(prompt, dict):
        return {"prompt": [prompt]}
    if others := sorted(name for name in prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"} if prompt[name]):
        raise ValueError(f"{others[0]} is not supported in a prompt.")
    return {"prompt": [prompt.get("prompt_token_ids", prompt.get("prompt"))], "cache_salt": prompt.get("cache_salt")}
