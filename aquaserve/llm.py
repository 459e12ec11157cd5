"""The Python API. Its options are checked as `serve`'s flags are, and its requests as the server's are."""

import argparse
import difflib
import json
import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from aquaserve.cli import options, serve
from aquaserve.engine.client import EngineUnavailable
from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.loop import load_engine
from aquaserve.frontend.blocking import Completion, EmbeddedEngine
from aquaserve.frontend.input_processor import InputProcessor, Plan, read_sampling_defaults
from aquaserve.server.config import ServerConfig
from aquaserve.server.openai.requests import Body, ChatBody, CompletionBody
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import InvalidRequest

log = logging.getLogger("aquaserve")

Conversation = Sequence[Mapping[str, Any]]
_NOT_OPTIONS = {"model", "prompt", "messages", "stream", "stream_options"}


class LLM:
    """A model, on an engine in a process of its own. Threads may share it, and their requests are batched together.

    `model` is a name on the Hugging Face hub or a folder. The rest are flags of `aquaserve serve`, with its defaults.
    Bad input raises ValueError or TypeError, and a failure of the engine RuntimeError.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: str | None = None,
        max_model_len: int | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache: str | None = None,
        kv_cache_memory_bytes: int | str | None = None,
        kv_bundle: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        flags = {name: value for name, value in locals().items() if name != "self" and value is not None}
        try:
            config, engine, server = _configure(flags)
        except (UserError, argparse.ArgumentError) as error:
            raise ValueError(str(error)) from None
        with ExitStack() as owned:
            self._engine = EmbeddedEngine(partial(load_engine, config, engine), server.stall_seconds)
            owned.callback(self._engine.close)
            try:
                tokenizer = Tokenizer.load(config.path, server.chat_template, server.tool_parser)
                defaults, info = read_sampling_defaults(config.path), self._engine.info.result()
                self._planner = InputProcessor(server.name, tokenizer, defaults, info, server.reasoning_parser)
            except UserError as error:
                raise RuntimeError(str(error)) from None
            owned.callback(self._planner.trial.close)
            self._release = weakref.finalize(self, owned.pop_all().close)
        for line in info.summary:
            log.info("%s", line)

    def generate(
        self, prompts: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]], /, **options: Any
    ) -> list[Completion]:
        """Continues a prompt, or each of a list of them. A prompt is text or token ids.

        The options are the fields of /v1/completions. Gives `n` completions for each prompt, in the prompts' order.
        """
        batch = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], int))
        _check_names(options, CompletionBody)
        bodies = [options | {"prompt": [prompt]} for prompt in (prompts if batch else [prompts])]
        return self._run(self._planner.completion, bodies)

    def chat(self, messages: Conversation | Sequence[Conversation], /, **options: Any) -> list[Completion]:
        """Answers a conversation, or each of a list of them. A conversation is a list of OpenAI's messages.

        The options are the fields of /v1/chat/completions. Gives `n` completions for each conversation, in order.
        """
        batch = isinstance(messages, list | tuple) and (not messages or isinstance(messages[0], list | tuple))
        _check_names(options, ChatBody)
        bodies = [options | {"messages": one} for one in (messages if batch else [messages])]
        return self._run(self._planner.chat, bodies)

    def close(self) -> None:
        """Ends the engine, and frees its memory. That also happens when the object is collected, and at exit."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, plan: Callable[[bytes], Plan], bodies: list[dict[str, Any]]) -> list[Completion]:
        if not self._release.alive:
            raise RuntimeError("This LLM is closed.")
        plans = []
        for index, body in enumerate(bodies):  # all are checked before any runs, so that a bad one wastes no work
            try:
                plans.append(plan(json.dumps(body).encode()))
                plans[-1].check_grammar()
            except InvalidRequest as error:
                raise ValueError(f"Item {index} of the batch: {error}" if len(bodies) > 1 else str(error)) from None
        try:
            return self._engine.run(plans, self._planner.tokenizer.vocabulary)
        except InvalidRequest as error:
            raise ValueError(str(error)) from None
        except EngineUnavailable as error:
            raise RuntimeError(str(error)) from None


def _check_names(given: Mapping[str, Any], body: type[Body]) -> None:
    """The server ignores a field that it doesn't know. Here it would be a typing mistake."""
    known = body.model_fields.keys() - _NOT_OPTIONS
    if unknown := sorted(given.keys() - known):
        near = difflib.get_close_matches(unknown[0], known, 1, cutoff=0.75)
        raise TypeError(f"{unknown[0]} is not an option." + (f" Did you mean {near[0]}?" if near else ""))


def _configure(flags: Mapping[str, Any]) -> tuple[ModelConfig, EngineConfig, ServerConfig]:
    """Downloads the model and calibrates it, if need be."""
    parser = argparse.ArgumentParser(exit_on_error=False)
    serve.add_arguments(parser)
    args = parser.parse_args([f"--{name.replace('_', '-')}={value}" for name, value in flags.items()])
    if args.kv_cache == "exact" and args.kv_bundle:
        raise UserError("kv_bundle has no effect with the exact cache.")
    model, server = options.model_config(args), serve.server_config(args)
    return model, serve.engine_config(args, model), server
