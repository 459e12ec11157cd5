"""The Python API. Its keywords are the settings of `serve`, and its options and results are in OpenAI's dialect."""

import difflib
import json
import logging
import os
import weakref
from argparse import ArgumentTypeError
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from aquaserve.calibration.bundles import locate_files, with_bundle
from aquaserve.config.option import options_of
from aquaserve.config.settings import SECTIONS, Config, ServerConfig
from aquaserve.engine.client import EngineUnavailable
from aquaserve.engine.loop import load_engine
from aquaserve.frontend.blocking import CLOSED, BlockingFrontend
from aquaserve.frontend.frontend import GenerationFailed
from aquaserve.frontend.request import ChoiceOutput
from aquaserve.server.openai.reply import OpenAIReply
from aquaserve.server.openai.requests import Body, ChatBody, CompletionBody
from aquaserve.system.errors import InvalidRequest, UserError

log = logging.getLogger("aquaserve")

Conversation = Sequence[Mapping[str, Any]]
KEYWORDS = {name: one for part in SECTIONS if part is not ServerConfig for name, one in options_of(part).items()}
_NOT_OPTIONS = {"model", "prompt", "messages", "stream", "stream_options", "prompt_logprobs", "return_token_ids"}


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


class LLM:
    """A model, on an engine in a process of its own. Threads may share it, and their requests are batched together.

    `model` is a name on the Hugging Face hub or a folder. The keywords are the flags of `aquaserve serve`, but for
    those of its HTTP server. Bad input raises ValueError or TypeError, and a failure of the engine RuntimeError.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        _check_names(settings, KEYWORDS)
        try:
            config = with_bundle(locate_files(Config.from_settings(_parsed(settings | {"model": model}))))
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
        for line in self._frontend.engine.info.summary:
            log.info("%s", line)

    def generate(
        self, prompts: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]], /, **options: Any
    ) -> list[Completion]:
        """Continues a prompt, or each of a list of them. A prompt is text or token ids.

        The options are the fields of /v1/completions. Gives `n` completions for each prompt, in the prompts' order.
        """
        batch = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], int))
        return self._run(CompletionBody, options, [{"prompt": [one]} for one in (prompts if batch else [prompts])])

    def chat(self, messages: Conversation | Sequence[Conversation], /, **options: Any) -> list[Completion]:
        """Answers a conversation, or each of a list of them. A conversation is a list of OpenAI's messages.

        The options are the fields of /v1/chat/completions. Gives `n` completions for each conversation, in order.
        """
        batch = isinstance(messages, list | tuple) and (not messages or isinstance(messages[0], list | tuple))
        return self._run(ChatBody, options, [{"messages": one} for one in (messages if batch else [messages])])

    def close(self) -> None:
        """Ends the engine, and frees its memory. That also happens when the object is collected, and at exit."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, kind: type[Body], options: dict[str, Any], items: list[dict[str, Any]]) -> list[Completion]:
        _check_names(options, kind.model_fields.keys() - _NOT_OPTIONS)
        if not self._release.alive:
            raise RuntimeError(CLOSED)
        inputs, requests, replies = self._frontend.inputs, [], []
        for index, item in enumerate(items):  # all are checked before any runs, so that a bad one wastes no work
            try:
                body = kind.parse(json.dumps(options | item).encode())
                requests.append(prepared := inputs.prepare(body.to_request(inputs.defaults)))
                prepared.check_grammar()
            except InvalidRequest as error:
                raise ValueError(f"Item {index} of the batch: {error}" if len(items) > 1 else str(error)) from None
            reply = OpenAIReply("", "", body, prepared, self._frontend.vocabulary)
            replies += [(reply, prepared.prompt_tokens)] * len(prepared.choices)
        try:
            return [
                _completion(*to, choice) for to, choice in zip(replies, self._runner.complete(requests), strict=True)
            ]
        except InvalidRequest as error:
            raise ValueError(str(error)) from None
        except (EngineUnavailable, GenerationFailed) as error:
            raise RuntimeError(str(error)) from None


def _completion(reply: OpenAIReply, prompt_tokens: int, choice: ChoiceOutput) -> Completion:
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


def _check_names(given: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuses an unknown keyword. The server would ignore such a field, but here it would be a typing mistake."""
    if unknown := sorted(given.keys() - known):
        near = difflib.get_close_matches(unknown[0], known, 1, cutoff=0.75)
        raise TypeError(f"{unknown[0]} is not an option." + (f" Did you mean {near[0]}?" if near else ""))


def _parsed(settings: Mapping[str, Any]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for name, value in settings.items():
        try:
            parsed |= {} if value is None else {name: KEYWORDS[name].convert(value)}
        except ArgumentTypeError as error:
            raise ValueError(f"{name}: {error}") from None
    return parsed
