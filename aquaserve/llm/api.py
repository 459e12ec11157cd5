"""`LLM`: the generation path with no server. Options are in OpenAI's dialect, or in vLLM's `SamplingParams`."""

import json
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, islice
from typing import Any, Self, TypeVar, overload

from tqdm.auto import tqdm

from aquaserve.calibration.bundles import locate_files, with_bundle
from aquaserve.config.settings import Config
from aquaserve.engine.client import EngineUnavailable
from aquaserve.engine.loop import CacheReset, load_engine
from aquaserve.frontend.blocking import CLOSED, BlockingFrontend
from aquaserve.frontend.defaults import read_reply_limit
from aquaserve.frontend.frontend import GenerationFailed
from aquaserve.frontend.input_processor import PreparedRequest, encode_chat, most_text_bytes
from aquaserve.frontend.request import MAX_CHOICES, ChoiceOutput
from aquaserve.llm.keywords import check_names, parse_keywords
from aquaserve.llm.params import SamplingParams, body_fields, prompt_fields
from aquaserve.llm.results import Completion, RequestOutput, completion, request_output
from aquaserve.server.openai.reply import OpenAIReply
from aquaserve.server.openai.requests import Body, ChatBody, CompletionBody
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.tokenizer.loading import load_tokenizer

log = logging.getLogger("aquaserve")

T = TypeVar("T")
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams]
Bar = bool | Callable[..., tqdm] | None

_NOT_OPTIONS = {"model", "prompt", "messages", "stream", "stream_options", "prompt_logprobs", "return_token_ids"}
_NOT_OPTIONS |= {"return_progress"}
_OF_VLLMS_CHAT = {"tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs"}
_ONLY_NONE = ("lora_request", "chat_template", "tokenization_kwargs", "mm_processor_kwargs")  # in vLLM's calls


class LLM:
    """A model, on an engine in a process of its own. Threads may share it, and their requests are batched together.

    `model` is a name on the Hugging Face hub or a folder. The keywords are the flags of `aquaserve serve`, but for
    those of its HTTP server. Bad input raises ValueError or TypeError, and a failure of the engine RuntimeError.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        try:
            config = Config.from_settings(parse_keywords(settings | {"model": model}))
            self._config = config = with_bundle(locate_files(config))
        except UserError as error:
            raise ValueError(str(error)) from None
        with ExitStack() as owned:
            self._runner = BlockingFrontend(partial(load_engine, config.model, config.engine), config)
            owned.callback(self._runner.close)
            try:
                self._frontend = self._runner.started.result()
            except UserError as error:
                raise RuntimeError(str(error)) from None
            self._release = weakref.finalize(self, owned.pop_all().close)
        self._ids = count()
        for line in self._frontend.engine.info.summary:
            log.info("%s", line)

    @overload
    def generate(
        self, prompts: Any, sampling_params: None = None, *, use_tqdm: Bar = None, **options: Any
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompts: Any, sampling_params: Params, *, use_tqdm: Bar = None, **options: Any
    ) -> list[RequestOutput]: ...
    def generate(
        self, prompts: Any, sampling_params: Params | None = None, *, use_tqdm: Bar = None, **options: Any
    ) -> list[Any]:
        """Continues a prompt, or each of a list of them. A prompt is text or token ids.

        The options are the fields of /v1/completions, and the result has `n` completions for each prompt, in order.
        With `sampling_params` the arguments and the result are vLLM's.
        """
        batch = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], int))
        items = prompts if batch else [prompts]
        if sampling_params is None:
            return self._run(CompletionBody, options, [{"prompt": [one]} for one in items], use_tqdm)
        check_names(options, {"priority", *_ONLY_NONE})
        return self._run_as_vllm(items, prompt_fields, sampling_params, options, use_tqdm)

    @overload
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: None = None,
        use_tqdm: Bar = None,
        **options: Any,
    ) -> list[Completion]: ...
    @overload
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params,
        use_tqdm: Bar = None,
        **options: Any,
    ) -> list[RequestOutput]: ...
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params | None = None,
        use_tqdm: Bar = None,
        **options: Any,
    ) -> list[Any]:
        """Answers a conversation, or each of a list of them. A conversation is a list of OpenAI's messages.

        The options are the fields of /v1/chat/completions, and the result has `n` completions for each, in order.
        With `sampling_params` they are vLLM's, and as there, reasoning and tool calls stay in the text.
        """
        batch = isinstance(messages, list | tuple) and (not messages or isinstance(messages[0], list | tuple))
        items = messages if batch else [messages]
        if sampling_params is None:
            return self._run(ChatBody, options, [{"messages": one} for one in items], use_tqdm)
        check_names(options, {"priority", "chat_template_content_format", *_OF_VLLMS_CHAT, *_ONLY_NONE})
        given = {name: options[name] for name in options.keys() & _OF_VLLMS_CHAT}
        return self._run_as_vllm(items, partial(self._rendered, given), sampling_params, options, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers has it."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Those that the model's generation config, or the keywords that replace it, ask for."""
        names, defaults = (
            ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
            self._frontend.inputs.defaults,
        )
        params, limit = (
            SamplingParams(**{name: getattr(defaults, name) for name in names}),
            read_reply_limit(self._config.chat),
        )
        return replace(params, max_tokens=limit) if limit <= self._frontend.engine.info.max_model_len else params

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Forgets the cached prefixes, with `reset_connector` those on disk too. False if requests are running."""
        reset = CacheReset(reset_running_requests, reset_connector)
        with _as_builtin_errors():
            return self._runner.wait(partial(self._runner.client.reset_prefix_cache, reset))

    def close(self) -> None:
        """Ends the engine, and frees its memory. That also happens when the object is collected, and at exit."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> Any:
        """A copy, since the generation path's own is altered, and must stay as it is."""
        tokenizer = load_tokenizer(self._config.model.path)
        tokenizer.chat_template = self._config.chat.chat_template or tokenizer.chat_template
        return tokenizer

    def _run(
        self, kind: type[Body], options: dict[str, Any], items: list[dict[str, Any]], bar: Bar
    ) -> list[Completion]:
        check_names(options, kind.model_fields.keys() - _NOT_OPTIONS)
        inputs, replies = self._frontend.inputs, []

        def prepare(item: dict[str, Any]) -> PreparedRequest:
            body = kind.parse(json.dumps(options | item).encode())
            prepared = inputs.prepare(body.to_request(inputs.defaults))
            reply = OpenAIReply("", "", body, prepared, self._frontend.vocabulary)
            replies.extend([(reply, prepared.prompt_tokens)] * len(prepared.choices))
            return prepared

        choices = self._complete(self._prepare_all(items, prepare), bar)
        return [completion(*to, choice) for to, choice in zip(replies, choices, strict=True)]

    def _run_as_vllm(
        self,
        items: Sequence[Any],
        fields_of: Callable[[Any], dict[str, Any]],
        params: Params,
        options: dict[str, Any],
        bar: Bar,
    ) -> list[RequestOutput]:
        if name := next((name for name in _ONLY_NONE if options.get(name)), None):
            raise ValueError(f"{name} is not supported in a call." + " Give it to LLM." * (name == "chat_template"))
        each = _for_each("sampling_params", params, len(items))
        if not all(isinstance(one, SamplingParams) for one in each):
            raise TypeError("sampling_params must be aquaserve.SamplingParams, or a list of them.")
        inputs, texts = self._frontend.inputs, []

        def prepare(entry: tuple[Any, SamplingParams, Any]) -> PreparedRequest:
            item, own, priority = entry
            if type(own.n) is not int or not 1 <= own.n <= MAX_CHOICES:
                raise InvalidRequest(f"n must be a whole number from 1 to {MAX_CHOICES}.")
            fields = body_fields(own) | fields_of(item) | {"priority": priority}
            rendered = fields.pop("rendered", None)
            request = CompletionBody.parse(json.dumps(fields, default=_plain).encode()).to_request(inputs.defaults)
            prepared = inputs.prepare(replace(request, n=own.n, fit_max_tokens=True))
            texts.append(rendered or prepared.choices[0][0].text)
            return prepared

        entries = list(zip(items, each, _for_each("priority", options.get("priority"), len(items)), strict=True))
        requests, vocabulary = self._prepare_all(entries, prepare), self._frontend.vocabulary
        choices = iter(self._complete(requests, True if bar is None else bar))
        return [
            request_output(
                next(self._ids), text, one.choices[0][0].tokens, own, list(islice(choices, own.n)), vocabulary
            )
            for one, text, own in zip(requests, texts, each, strict=True)
        ]

    def _rendered(self, options: dict[str, Any], messages: Conversation) -> dict[str, Any]:
        """A conversation as a prompt of token ids, with its text."""
        chat = ChatBody.parse(json.dumps(options | {"messages": messages}).encode()).to_chat()
        tokenizer, most = self._frontend.inputs.tokenizer, most_text_bytes(self._frontend.engine.info.max_model_len)
        tokens = list(encode_chat(tokenizer, chat, max_bytes=most).tokens)
        return {"prompt": [tokens], "rendered": tokenizer.pretrained.decode(tokens)}

    def _prepare_all(self, items: Sequence[T], prepare: Callable[[T], PreparedRequest]) -> list[PreparedRequest]:
        """Checks all of a batch before any of it runs, so that a bad item wastes no work."""
        if not self._release.alive:
            raise RuntimeError(CLOSED)
        requests = []
        for index, item in enumerate(items):
            try:
                requests.append(prepared := prepare(item))
                prepared.check_grammar()
            except InvalidRequest as error:
                raise ValueError(f"Item {index} of the batch: {error}" if len(items) > 1 else str(error)) from None
        return requests

    def _complete(self, requests: list[PreparedRequest], bar: Bar) -> list[ChoiceOutput]:
        total = sum(len(one.choices) for one in requests)
        with _as_builtin_errors(), ExitStack() as stack:
            shown = (bar if callable(bar) else tqdm)(total=total, desc="Processed prompts") if bar else None
            return self._runner.complete(requests, int if shown is None else stack.enter_context(shown).update)


@contextmanager
def _as_builtin_errors() -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise ValueError(str(error)) from None
    except (EngineUnavailable, GenerationFailed) as error:
        raise RuntimeError(str(error)) from None


def _for_each(name: str, given: Any, prompts: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * prompts
    if len(given) != prompts:
        raise ValueError(f"There are {prompts} prompts, but {name} has {len(given)} items.")
    return given


def _plain(value: Any) -> Any:
    """Scripts often have their numbers and token ids from NumPy or torch."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} can't be a part of a prompt or of SamplingParams.")
    return value.tolist()
