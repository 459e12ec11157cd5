"""Request bodies. Types are checked here; ranges that the engine depends on, in `engine.request.validate`."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from aquaserve.engine.request import MAX_LOGPROBS, InvalidRequest

MAX_N = 128
MAX_CHOICES = 1024  # prompts × n
MAX_ECHOED = 1 << 22  # prompt tokens × n × (1 + logprobs), all of which the reply holds in memory at once
MAX_MESSAGES = 8192
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias and in stop_token_ids, which the engine applies on every step

# Fields of OpenAI's and vLLM's that would change the answer, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"}, {}),
    "suffix": ("",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "store": (False,),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "use_beam_search": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "chat_template": (),
    "documents": ([],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class _Object(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(_Object):
    """What both routes take. A sampling field left at None takes the model's default."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_N)
    best_of: _Int64 | None = None
    max_tokens: Annotated[_Int64, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[_Int64, Field(ge=0)] | None = None
    min_tokens: _Int64 = 0
    temperature: float | None = None
    top_k: Annotated[_Int64, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[_Int64, float] = {}
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    stop_token_ids: list[_Int64] = Field([], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    add_special_tokens: bool | None = None
    # An empty one is refused: it would share with every unsalted request, which its sender meant to avoid.
    cache_salt: str = Field("", min_length=1, max_length=MAX_SALT_LENGTH)

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        # Field(max_length) would first collect an error for each of a million bad entries.
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"must have at most {MAX_LISTED_TOKENS} entries")
        return biases

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Raises InvalidRequest, which names the first fault and doesn't quote the body."""
        fields = _load_json(raw)
        if not isinstance(fields, dict):
            raise InvalidRequest("The body must be a JSON object.")
        for name, harmless in _UNSUPPORTED.items():
            if fields.get(name) is not None and fields[name] not in harmless:
                raise unsupported(name)
        try:
            body = cls.model_validate(fields)
        except ValidationError as faults:
            fault = faults.errors(include_input=False)[0]
            param = "".join(f"[{at}]" if isinstance(at, int) else f".{at[:40]}" for at in fault["loc"])[1:]
            param = param.removesuffix(".[key]")
            raise InvalidRequest(f"Invalid {param}: {fault['msg'].removeprefix('Value error, ')}.", param) from None
        if body.best_of not in (None, 1, body.n):
            raise InvalidRequest("best_of is not supported, unless it equals n.", "best_of")
        return body


class CompletionBody(Body):
    prompt: list[Any]  # of strings, or of lists of token ids
    logprobs: _LogprobCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _prompt_as_list(cls, prompt: Any) -> list[Any]:
        prompts = prompt if isinstance(prompt, list) and prompt and type(prompt[0]) is not int else [prompt]
        if len(prompts) > MAX_CHOICES:
            raise ValueError(f"a request takes at most {MAX_CHOICES} prompts")
        if not all(isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) <= {int}) for one in prompts):
            raise ValueError("must be a string, a list of token ids, or a list of either")
        return prompts

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""
    name: str | None = None
    tool_calls: None = None
    function_call: None = None
    audio: None = None

    @field_validator("role", mode="before")
    @classmethod
    def _no_tool_results(cls, role: Any) -> Any:
        if role in ("tool", "function"):
            raise ValueError("tools are not supported by this server")
        return role

    @field_validator("tool_calls", "function_call", "audio", mode="before")
    @classmethod
    def _only_text(cls, value: Any) -> None:
        if value:
            raise ValueError("not supported by this server")

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = []
        for part in content:
            kind = part.get("type", "text") if isinstance(part, dict) else "text"
            if kind != "text":
                raise ValueError(f"only text parts are supported, not {str(kind)[:40]}")
            if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                raise ValueError('each part must be {"type": "text", "text": a string}')
            texts.append(part["text"])
        return "\n".join(texts)


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: _LogprobCount = 0
    chat_template_kwargs: dict[str, Any] = {}


def unsupported(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is not supported by this server.", name)


def _load_json(raw: bytes) -> Any:
    try:
        try:
            return from_json(raw)
        except ValueError:
            # A client that cuts a UTF-16 string inside an emoji sends a lone surrogate. Python's parser takes it.
            text = json.dumps(json.loads(raw), ensure_ascii=False)
            return from_json(re.sub("[\ud800-\udfff]", "\ufffd", text))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
