"""OpenAI's replies. A field with a default is left out unless it is set. The OpenAPI document is made from these."""

from typing import Literal

from pydantic import BaseModel

FinishReason = Literal["stop", "length", "tool_calls"]


class Response(BaseModel, extra="forbid"):
    """A part of a reply."""

    def dump(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_unset=True)


class PromptTokensDetails(Response):
    """How much of the prompt was not computed again."""

    cached_tokens: int


class CompletionTokensDetails(Response):
    """How much of the output was reasoning."""

    reasoning_tokens: int


class RankedLogprob(Response):
    """A token that came, or might have, at a place in the prompt. Its rank is known only among the alternatives."""

    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]  # by token id. The first token has none.


class Usage(Response):
    """The tokens of a request. Each prompt counts once, whatever n is."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class TopLogprob(Response):
    """A token, with its log-probability."""

    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """A generated token, with its likeliest rivals."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(Response):
    """The scores of a chat's tokens."""

    content: list[TokenLogprob]


class CompletionLogprobs(Response):
    """The scores of a completion's tokens. An echoed prompt's first token has none."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class FunctionCall(Response):
    """The function of a tool call. In a stream, only a call's first chunk has its name."""

    name: str = ""
    arguments: str


class ReplyToolCall(Response):
    """A tool call or, in a stream, a part of the one with this index."""

    index: int = 0
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ReplyMessage(Response):
    """The assistant's message or, in a stream, what one token adds to it."""

    role: Literal["assistant"] = "assistant"
    content: str | None
    reasoning: str = ""
    reasoning_content: str = ""  # vLLM's earlier name for it, which many clients still read
    tool_calls: list[ReplyToolCall] = []


class CompletionChoice(Response):
    """One continuation of a prompt or, in a stream, what one token adds to it."""

    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    prompt_logprobs: PromptLogprobs = []


class ChatChoice(Response):
    """One answer to a chat."""

    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    token_ids: list[int] = []


class ChatChunkChoice(Response):
    """What one token adds to one answer."""

    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    token_ids: list[int] = []


class PromptProgress(Response):
    """How far the prompt has been read, in llama.cpp's words: its tokens, those that were cached, and those done."""

    total: int
    cache: int
    processed: int


class CompletionChunk(Response):
    """An event in the stream of /v1/completions."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | None = None
    prompt_progress: PromptProgress | None = None


class Completion(CompletionChunk):
    """The reply of /v1/completions."""

    usage: Usage


class ChatCompletionChunk(Response):
    """An event in the stream of /v1/chat/completions."""

    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChatChunkChoice]
    usage: Usage | None = None
    prompt_progress: PromptProgress | None = None
    prompt_token_ids: list[int] = []


class ChatCompletion(Response):
    """The reply of /v1/chat/completions."""

    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] = []
    prompt_logprobs: PromptLogprobs = []


class Model(Response):
    """The served model, under one of its names."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int


class Models(Response):
    """The reply of /v1/models."""

    object: Literal["list"]
    data: list[Model]


class Tokens(Response):
    """The reply of /tokenize."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(Response):
    """The reply of /detokenize."""

    prompt: str


class TokenizerInfo(Response):
    """What clients read of tokenizer_config.json. The rest of it may name the server's files."""

    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    model_max_length: int
    chat_template: str | None
