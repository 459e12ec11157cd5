"""Turns a request's body into work that the engine is sure to accept. Slow, so it runs off the event loop."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aquaserve.engine.request import EngineInfo, InvalidRequest, SamplingParams, validate
from aquaserve.errors import UserError
from aquaserve.server.errors import unknown_model
from aquaserve.server.schemas import MAX_CHOICES, MAX_ECHOED, Body, ChatBody, CompletionBody, unsupported
from aquaserve.server.tokenizer import Prompt, Tokenizer

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs to the end of the context


@dataclass(frozen=True)
class Plan:
    chat: bool
    choices: tuple[tuple[Prompt, SamplingParams], ...]  # n for each prompt, in prompt order
    n: int
    prompt_tokens: int  # each prompt counts once, whatever n is
    stops: tuple[str, ...]
    echo: bool
    skip_special_tokens: bool
    stream: bool
    final_usage: bool  # a stream ends with a chunk of usage
    running_usage: bool  # and each chunk has the usage so far


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    if not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        body = Body.parse(json.dumps({name: config.get(name) for name in _MODEL_DEFAULTS}).encode())
    except (OSError, ValueError, InvalidRequest) as error:
        raise UserError(f"Cannot use {path}: {error}") from None
    return _sampling_fields(body)


class Planner:
    def __init__(self, name: str, tokenizer: Tokenizer, defaults: dict[str, Any], info: EngineInfo) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.info = info
        self._defaults = defaults
        try:
            validate((0,), SamplingParams(max_tokens=0, **defaults), info)
        except InvalidRequest as error:
            raise UserError(f"Cannot use the model's generation_config.json: {error}") from None

    def completion(self, raw: bytes) -> Plan:
        body = CompletionBody.parse(raw)
        self._check_model(body)
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise InvalidRequest(f"A request makes at most {MAX_CHOICES} choices: its prompts times n.", "n")
        prompts = [
            self.tokenizer.encode(prompt, self.info.max_model_len, add_bos=body.add_special_tokens is not False)
            if isinstance(prompt, str)
            else Prompt(tuple(prompt))
            for prompt in body.prompt
        ]
        plan = self._plan(body, prompts, body.logprobs, max(_COMPLETION_TOKENS, body.min_tokens))
        if plan.echo and plan.prompt_tokens * plan.n * (1 + (body.logprobs or 0)) > MAX_ECHOED:
            raise InvalidRequest(f"With echo, prompt tokens × n × (1 + logprobs) must be at most {MAX_ECHOED}.", "echo")
        return plan

    def chat(self, raw: bytes) -> Plan:
        body = ChatBody.parse(raw)
        self._check_model(body)
        if body.echo or body.add_special_tokens:
            raise unsupported("echo" if body.echo else "add_special_tokens")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        prompt = self.tokenizer.encode_chat(
            [message.model_dump(exclude_none=True) for message in body.messages],
            {name: value for name, value in body.chat_template_kwargs.items() if value is not None},
            self.info.max_model_len,
        )
        try:
            return self._plan(body, [prompt], body.top_logprobs if body.logprobs else None, self.info.max_model_len)
        except InvalidRequest as error:
            raise InvalidRequest(str(error), "messages" if error.param == "prompt" else error.param) from None

    def _check_model(self, body: Body) -> None:
        if body.model and body.model != self.name:
            raise unknown_model(self.name)

    def _plan(self, body: Body, prompts: list[Prompt], logprobs: int | None, default_tokens: int) -> Plan:
        shared = SamplingParams(
            **self._defaults | _sampling_fields(body),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=body.logit_bias,
            min_tokens=body.min_tokens,
            stop_token_ids=frozenset(body.stop_token_ids),
            ignore_eos=body.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=logprobs if body.echo else None,
            cache_salt=body.cache_salt,
        )
        shared = replace(shared, top_k=min(shared.top_k, self.info.vocab_size))
        asked = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        choices = []
        for prompt in prompts:
            room = max(1, self.info.max_model_len - len(prompt.tokens))
            params = replace(shared, max_tokens=min(default_tokens, room) if asked is None else asked)
            validate(prompt.tokens, params, self.info)
            choices += [(prompt, replace(params, seed=_seed(body.seed, number))) for number in range(body.n)]
        usage = body.stream_options
        return Plan(
            chat=isinstance(body, ChatBody),
            choices=tuple(choices),
            n=body.n,
            prompt_tokens=sum(len(prompt.tokens) for prompt in prompts),
            stops=tuple(stop for stop in body.stop if stop),
            echo=body.echo,
            skip_special_tokens=body.skip_special_tokens,
            stream=body.stream,
            final_usage=usage.include_usage,
            running_usage=usage.include_usage and usage.continuous_usage_stats,
        )


def _sampling_fields(body: Body) -> dict[str, Any]:
    fields = body.model_dump(include=set(_MODEL_DEFAULTS), exclude_none=True)
    if fields.get("top_k") == -1:  # how vLLM's clients switch it off
        fields["top_k"] = 0
    return fields


def _seed(seed: int | None, number: int) -> int | None:
    """The seed of a prompt's choice. Hashed, since seed + number would repeat the choices of the next seed."""
    if seed is None or number == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, number), digest_size=8).digest()) >> 1
