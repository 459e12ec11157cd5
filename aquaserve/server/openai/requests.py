"""OpenAI's request bodies. Types are checked here, and the ranges that the engine depends on in `engine.info`."""

import sys
from collections.abc import Sequence
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator

from aquaserve.config.values import MAX_LOGPROBS
from aquaserve.frontend.json_limits import check_parts
from aquaserve.frontend.request import MAX_CHOICES, Chat, GenerationRequest, OutputFormat, ToolSpec
from aquaserve.server.http.json_body import JsonObject, load_json, validated
from aquaserve.server.openai.messages import MAX_MESSAGES, MAX_TOOLS, AllowedTools, Message, Tool, effort_variables
from aquaserve.server.openai.output_formats import ANY_OBJECT, Alternatives, ResponseFormat, Schema, StructuredOutputs
from aquaserve.system.errors import InvalidRequest
from aquaserve.worker.request import SamplingParams

MAX_N = 128
MAX_BAD_WORDS = 128  # and characters in each
MAX_ALLOWED_TOKENS = 1 << 18
MAX_DETOKENIZED = 1 << 20  # tokens, each of which may stand for a hundred bytes
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias and in stop_token_ids, which the engine applies on every step

# Fields of OpenAI's and vLLM's that would change the answer, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "suffix": ("",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "guided_grammar": (),
    "grammar": ("",),
    "ebnf": ("",),
    "guided_whitespace_pattern": (),
    "structural_tag": (),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "logits_processors": ([],),
    "repetition_detection": (),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "return_tokens_as_token_ids": (False,),
    "chat_template": (),
    "documents": ([],),
}
_ONLY_IN_CHATS: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}

NO_LIMIT = 2**62 + 1  # what a max_tokens of −1 becomes
_COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs to the end of the context
_TRANSLATED = {"max_tokens", "stop_token_ids", "allowed_token_ids", "logprobs", "prompt_logprobs", "priority"}
_SAMPLING_FIELDS = {field.name for field in dataclass_fields(SamplingParams)} - _TRANSLATED  # these pass as they are

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(JsonObject):
    """Whether a stream reports token usage: in a last chunk, and optionally in every chunk too."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(JsonObject):
    """The fields that completions and chats share. A sampling field left at None takes the model's default."""

    refused: ClassVar = _UNSUPPORTED | _ONLY_IN_CHATS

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
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Alternatives | None = None
    json_schema: Schema | None = None  # llama.cpp's and SGLang's
    regex: str | None = None  # SGLang's
    format: Any = None  # Ollama's: "json", or a schema
    allowed_token_ids: list[_Int64] | None = Field(None, min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True)
    bad_words: list[Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORDS)]] = Field([], max_length=MAX_BAD_WORDS)
    truncate_prompt_tokens: Annotated[_Int64, Field(ge=-1)] | None = None
    include_stop_str_in_output: bool = False
    prompt_logprobs: _LogprobCount | None = None
    return_token_ids: bool = False
    priority: Any = 0
    return_progress: Any = False  # llama.cpp's

    def to_request(self, defaults: SamplingParams) -> GenerationRequest:
        """Translates the body. `defaults` are the model's. Raises InvalidRequest."""
        raise NotImplementedError

    def _request(self, prompts: Any, defaults: SamplingParams, logprobs: int | None, tokens: int) -> GenerationRequest:
        """Builds either route's request. `tokens` is the route's default max_tokens, if the context has room."""
        asked = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs can't be streamed.", "prompt_logprobs")
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")
        scored = [count for count in (logprobs if self.echo else None, self.prompt_logprobs) if count is not None]
        params = replace(
            defaults,
            **self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True),
            max_tokens=tokens if asked is None else asked,
            stop_token_ids=frozenset(self.stop_token_ids),
            logprobs=logprobs,
            prompt_logprobs=max(scored, default=None),
            allowed_token_ids=frozenset(self.allowed_token_ids or ()),
            reports_progress=self.stream and self.return_progress is True,
        )
        return GenerationRequest(
            prompts,
            params,
            self.n,
            fit_max_tokens=asked is None or asked == NO_LIMIT,
            stop=tuple(filter(None, self.stop)),
            output_format=self._output_format(),
            echo=self.echo,
            add_bos=self.add_special_tokens is not False,
            skip_special_tokens=self.skip_special_tokens,
            include_stop=self.include_stop_str_in_output,
            bad_words=tuple(self.bad_words),
            truncate_to=self.truncate_prompt_tokens,
            priority=self.priority,
        )

    def _output_format(self) -> OutputFormat | None:
        vllms, ollamas = self.structured_outputs, ANY_OBJECT if self.format == "json" else self.format
        shapes: list[tuple[str, str, Any]] = [
            ("response_format", "json_schema", self.response_format.wanted),
            ("structured_outputs", "json_schema", ANY_OBJECT if vllms.json_object else None),
            ("structured_outputs", "json_schema", vllms.json_),
            ("structured_outputs", "regex", vllms.regex),
            ("structured_outputs", "choices", vllms.choice),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
        ]
        others: list[tuple[str, str, Any]] = [
            ("json_schema", "json_schema", self.json_schema),
            ("regex", "regex", self.regex or None),
            ("format", "json_schema", ollamas if isinstance(ollamas, dict) else None),
        ]
        asked, foreign = (
            [OutputFormat(param, **{name: value}) for param, name, value in own if value is not None]
            for own in (shapes, others)
        )
        if foreign:  # such a field may come beside one that says the same, or only that the answer is JSON
            asked = [one for one in asked if one[1:] != foreign[0][1:] and one.json_schema != ANY_OBJECT] + foreign
        if len(asked) > 1:
            name = asked[1].param
            raise InvalidRequest(f"An answer can be constrained in only one way, and {name} adds a second.", name)
        return asked[0] if asked else None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("max_tokens", "max_completion_tokens", mode="before")
    @classmethod
    def _no_limit(cls, tokens: Any) -> Any:
        return NO_LIMIT if type(tokens) is int and tokens == -1 else tokens  # as llama.cpp has it

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        # Field(max_length) would first collect an error for each of a million bad entries.
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"must have at most {MAX_LISTED_TOKENS} entries")
        return biases

    @classmethod
    def parse(cls, raw: bytes, model_names: Sequence[str] = ()) -> Self:
        """Reads a body. Raises InvalidRequest, which names the first fault and doesn't quote the body."""
        fields = load_json(raw)
        if not isinstance(fields, dict):
            raise InvalidRequest("The body must be a JSON object.")
        for name, harmless in cls.refused.items():
            if fields.get(name) is not None and fields[name] not in harmless:
                raise unsupported(name)
        body = validated(cls, fields)
        if body.best_of not in (None, 1, body.n):
            raise InvalidRequest("best_of is not supported, unless it equals n.", "best_of")
        if model_names and body.model and body.model not in model_names:
            raise unknown_model(model_names[0])
        return body


class CompletionBody(Body):
    """The body of /v1/completions."""

    prompt: list[Any]  # of strings, or of lists of token ids
    logprobs: _LogprobCount | None = None

    def to_request(self, defaults: SamplingParams) -> GenerationRequest:
        return self._request(self.prompt, defaults, self.logprobs, max(_COMPLETION_TOKENS, self.min_tokens))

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


class ChatBody(Body):
    """The body of /v1/chat/completions."""

    refused: ClassVar = _UNSUPPORTED

    # Without fail_fast, pydantic would collect an error for each of millions of bad calls.
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: _LogprobCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # unless the final message is continued
    continue_final_message: bool = False
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    reasoning_effort: str | None = None

    def to_request(self, defaults: SamplingParams) -> GenerationRequest:
        if self.echo or self.add_special_tokens:
            raise unsupported("echo" if self.echo else "add_special_tokens")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._request(self.to_chat(), defaults, self.top_logprobs if self.logprobs else None, sys.maxsize)

    def to_chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise InvalidRequest(message, "continue_final_message")
        variables = {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        choice, allowed = self.tool_choice, None
        if isinstance(choice, Tool):
            allowed, choice = frozenset([choice.function.name]), "required"
        elif isinstance(choice, AllowedTools):
            listed = choice.allowed_tools
            choice, allowed = listed.mode, frozenset(tool.function.name for tool in listed.tools)
        return Chat(
            messages=[message.for_template() for message in self.messages],
            variables=effort_variables(self.reasoning_effort) | variables,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            tools=[ToolSpec(**dict(tool.function)) for tool in self.tools],
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, Tool),
            include_reasoning=self.include_reasoning,
        )

    @field_validator("messages")
    @classmethod
    def _arguments_are_few(cls, messages: list[Message]) -> list[Message]:
        arguments = (call.function.arguments for message in messages for call in message.tool_calls)
        check_parts(*(text for text in arguments if isinstance(text, str)))
        return messages

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_message_for_both_kinds(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except ValidationError:
            raise ValueError(
                "must be none, auto, required, a function with its name, or allowed_tools with its list"
            ) from None


class TokenizeBody(Body):
    """The body of /tokenize. If it has messages, it is then read again as a ChatBody."""

    refused: ClassVar = {}

    prompt: str | None = None
    messages: Any = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    """The body of /detokenize."""

    refused: ClassVar = {}

    tokens: list[Any]

    @field_validator("tokens")
    @classmethod
    def _are_ids(cls, tokens: list[Any]) -> list[int]:
        if len(tokens) > MAX_DETOKENIZED or not set(map(type, tokens)) <= {int}:
            raise ValueError(f"must be a list of at most {MAX_DETOKENIZED} token ids")
        return tokens


def unknown_model(served: str) -> InvalidRequest:
    return InvalidRequest(f"That model does not exist. This server serves {served}.", "model", "model_not_found")


def unsupported(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is not supported by this server.", name)
