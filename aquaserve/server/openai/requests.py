"""OpenAI's request bodies. Types are checked here, and the ranges that the engine depends on in `engine.info`."""

import contextlib
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from aquaserve.frontend.json_limits import check_parts, excess
from aquaserve.frontend.request import MAX_CHOICES, Chat, GenerationRequest, OutputFormat, ToolSpec
from aquaserve.system.errors import InvalidRequest
from aquaserve.worker.request import MAX_LOGPROBS, SamplingParams

MAX_N = 128
MAX_MESSAGES = 8192
MAX_TOOLS = 512  # and calls in a message
MAX_ALTERNATIVES = 8192  # in structured_outputs.choice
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
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "store": (False,),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "structural_tag": (),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "allowed_token_ids": (),
    "logits_processors": ([],),
    "repetition_detection": (),
    "logprob_token_ids": ([],),
    "bad_words": ([],),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "return_token_ids": (False,),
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

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs to the end of the context
_ANY_OBJECT = {"type": "object"}
_TRANSLATED = {"max_tokens", "stop_token_ids", "logprobs"}
_SAMPLING_FIELDS = {field.name for field in dataclass_fields(SamplingParams)} - _TRANSLATED  # these pass as they are

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class _Object(BaseModel):
    """A JSON object in a request. A field that is null counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(_Object):
    """Whether a stream reports token usage: in a last chunk, and optionally in every chunk too."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


def _parsed_if_text(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    check_parts(schema)
    return from_json(schema)


_Schema = Annotated[dict[str, Any], BeforeValidator(_parsed_if_text)]
_Alternatives = Annotated[list[str], Field(min_length=1, max_length=MAX_ALTERNATIVES)]


class StructuredOutputs(_Object):
    """vLLM's way to constrain the answer: to a JSON Schema, any JSON object, a regex or one of some choices."""

    json_: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Alternatives | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_supported(cls, fields: Any) -> Any:
        options = ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")
        for name in ("grammar", "structural_tag", *options):
            if isinstance(fields, dict) and fields.get(name):
                raise ValueError(f"{name} is not supported by this server")
        return fields


class JsonSchema(_Object):
    """The JSON Schema that the answer must match."""

    schema_: _Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Object):
    """The format of the answer: free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs the field json_schema")
        return self


class Body(_Object):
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
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Alternatives | None = None

    def to_request(self, defaults: SamplingParams) -> GenerationRequest:
        """Translates the body. `defaults` are the model's. Raises InvalidRequest."""
        raise NotImplementedError

    def _request(self, prompts: Any, defaults: SamplingParams, logprobs: int | None, tokens: int) -> GenerationRequest:
        """Builds either route's request. `tokens` is the route's default max_tokens, if the context has room."""
        asked = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        params = replace(
            defaults,
            **self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True),
            max_tokens=tokens if asked is None else asked,
            stop_token_ids=frozenset(self.stop_token_ids),
            logprobs=logprobs,
            prompt_logprobs=logprobs if self.echo else None,
        )
        return GenerationRequest(
            prompts,
            params,
            self.n,
            fit_max_tokens=asked is None,
            stop=tuple(filter(None, self.stop)),
            output_format=self._output_format(),
            echo=self.echo,
            add_bos=self.add_special_tokens is not False,
            skip_special_tokens=self.skip_special_tokens,
        )

    def _output_format(self) -> OutputFormat | None:
        kind, given, vllms = self.response_format.type, self.response_format.json_schema, self.structured_outputs
        shapes: list[tuple[str, str, Any]] = [
            ("response_format", "json_schema", given.schema_ if given and kind == "json_schema" else None),
            ("response_format", "json_schema", _ANY_OBJECT if kind == "json_object" else None),
            ("structured_outputs", "json_schema", _ANY_OBJECT if vllms.json_object else None),
            ("structured_outputs", "json_schema", vllms.json_),
            ("structured_outputs", "regex", vllms.regex),
            ("structured_outputs", "choices", vllms.choice),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
        ]
        asked = [OutputFormat(param, **{name: value}) for param, name, value in shapes if value is not None]
        if len(asked) > 1:
            name = asked[1].param
            raise InvalidRequest(f"An answer can be constrained in only one way, and {name} adds a second.", name)
        return asked[0] if asked else None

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
    def parse(cls, raw: bytes, model_names: Sequence[str] = ()) -> Self:
        """Reads a body. Raises InvalidRequest, which names the first fault and doesn't quote the body."""
        fields = _load_json(raw)
        if not isinstance(fields, dict):
            raise InvalidRequest("The body must be a JSON object.")
        for name, harmless in cls.refused.items():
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


_Name = Annotated[str, Field(min_length=1, max_length=256)]


class Function(_Object):
    """A function that the model may call, with a JSON Schema of its parameters."""

    name: _Name
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Object):
    """A tool that is offered to the model or, in tool_choice, the one that it must call."""

    type: Literal["function"] = "function"
    function: Function


class CalledFunction(_Object):
    """The name and the arguments of a function that the assistant called."""

    name: str
    arguments: Any = ""

    def parsed_arguments(self) -> Any:
        """The arguments as templates take them. Those that were cut short, or are past the limits, stay text."""
        if isinstance(self.arguments, str):
            with contextlib.suppress(InvalidRequest):
                if not excess([parsed := _load_json(self.arguments.encode())]):
                    return parsed or {}
        return self.arguments or {}


class ToolCall(_Object):
    """A tool call in an earlier message of the assistant's."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Object):
    """One message of a chat. Its content is a string or a list of text parts."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its older name
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    def for_template(self) -> dict[str, Any]:
        """The message as templates take it. They ask whether a field is there, so an empty one is left out."""
        fields = self.model_dump(exclude_none=True)
        for dumped, call in zip(fields["tool_calls"], self.tool_calls, strict=True):
            dumped["function"]["arguments"] = call.function.parsed_arguments()
        if not self.tool_calls:
            del fields["tool_calls"]
        if thought := self.reasoning or self.reasoning_content:
            fields["reasoning"] = fields["reasoning_content"] = thought
        return fields

    @field_validator("function_call", "audio", mode="before")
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
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    reasoning_effort: Literal["none"] | None = None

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
        return Chat(
            messages=[message.for_template() for message in self.messages],
            variables=({"enable_thinking": False} if self.reasoning_effort else {}) | variables,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            tools=[ToolSpec(**dict(tool.function)) for tool in self.tools],
            tool_choice="required" if isinstance(self.tool_choice, Tool) else self.tool_choice,
            only_tool=self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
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
            raise ValueError('must be none, auto, required or {"type": "function", "function": {"name": …}}') from None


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


def _load_json(raw: bytes) -> Any:
    try:
        check_parts(raw)
    except ValueError as error:
        raise InvalidRequest(f"The body is too complex: {error}.") from None
    try:
        try:
            return from_json(raw)
        except ValueError:
            # A client that cuts a UTF-16 string inside an emoji sends a lone surrogate. Python's parser takes it.
            text = json.dumps(json.loads(raw), ensure_ascii=False)
            return from_json(re.sub("[\ud800-\udfff]", "\ufffd", text))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
