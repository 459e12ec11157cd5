"""Turns a request into work that the engine is sure to accept. Slow, so a server runs it off the event loop."""

import hashlib
import logging
import random
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from aquaserve.config.settings import ChatConfig
from aquaserve.engine.client import EngineConnection
from aquaserve.engine.info import validate
from aquaserve.frontend.constraints import calling_of, constraint_of
from aquaserve.frontend.defaults import read_reply_limit
from aquaserve.frontend.grammar_trial import GrammarTrial
from aquaserve.frontend.grammars import Constraint
from aquaserve.frontend.json_limits import excess
from aquaserve.frontend.request import MAX_CHOICES, Chat, GenerationRequest
from aquaserve.frontend.stop_strings import marks_for
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.tokenizer.chat_template import ChatOptions
from aquaserve.tokenizer.reasoning import CLOSE, OPEN, Thinking, thinking_after, thinking_within
from aquaserve.tokenizer.tokenizer import Prompt, Tokenizer, check_bytes
from aquaserve.tokenizer.tools.calls import ToolCallOptions
from aquaserve.tokenizer.tools.formats import CALL, CHANNEL, MESSAGE
from aquaserve.worker.grammar import Grammar, GrammarVocabulary
from aquaserve.worker.request import SamplingParams

logger = logging.getLogger("aquaserve")

MAX_ECHOED = 1 << 22  # prompt tokens × n × (1 + logprobs), all of which the reply holds in memory at once
MAX_TEXT_BYTES = 1 << 20
_NO_SETTINGS = ChatConfig()
# Programs rely on these families' reasoning being in the text of a chat completion, unless a flag says otherwise.
_KEEP_REASONING_IN_TEXT = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "mixtral",
    "qwen3_moe",
    "olmoe",
    "granitemoe",
    "aquaserve_aoe",
}


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has been checked, rendered and tokenized."""

    request: GenerationRequest
    choices: tuple[tuple[Prompt, SamplingParams], ...]  # n for each prompt, in prompt order
    prompt_tokens: int  # each prompt counts once, whatever n is
    thinking: Thinking = Thinking.NO
    include_reasoning: bool = True
    calling: ToolCallOptions | None = None
    constraint: Constraint | None = None
    trial: Future[str] | None = None  # of its grammar. It runs apart, so that a slow one holds up no other kind.
    stop_marks: dict[int, tuple[str, str]] = field(default_factory=dict)  # as `marks_for` gives them

    def check_grammar(self) -> None:
        """Waits for the grammar's trial, and raises InvalidRequest if it failed. Call it before generating."""
        if self.constraint and self.trial and (fault := self.trial.result()):
            raise self.constraint.refusal(fault)


def most_text_bytes(context: int) -> int:
    """The longest text that is tokenized whatever its tokens. Tokenizing takes up to 350 times its size in memory."""
    return max(MAX_TEXT_BYTES, 8 * context)


def encode_chat(
    tokenizer: Tokenizer, chat: Chat, max_tokens: int = sys.maxsize, max_bytes: int = sys.maxsize
) -> Prompt:
    """The prompt that a chat makes."""
    calls = (call["function"] for message in chat.messages for call in message.get("tool_calls", ()))
    for param, values in (
        ("tools", (tool.parameters for tool in chat.tools)),
        ("messages", (call["arguments"] for call in calls)),
        ("chat_template_kwargs", [chat.variables]),
    ):
        if fault := excess(values):
            raise InvalidRequest(f"The JSON in {param} {fault}.", param)
    # Tools stay in the prompt when none may be called, so that the chat's cached prefix stays too.
    described = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in chat.tools)
    tools: list[dict[str, Any]] = [{"type": "function", "function": function} for function in described]
    options = ChatOptions(tools, chat.add_generation_prompt, chat.continue_final_message)
    return tokenizer.encode_chat(chat.messages, chat.variables, max_tokens, options, max_bytes)


class InputProcessor:
    """Validates, renders and tokenizes requests. Several threads may call it at once."""

    def __init__(
        self,
        engine: EngineConnection,
        tokenizer: Tokenizer,
        defaults: SamplingParams,
        config: ChatConfig = _NO_SETTINGS,
        family: str = "llama",
    ) -> None:
        """`defaults` are the model's, on which an API's dialect sets what its client sent."""
        self.tokenizer, self.defaults, self.trial = tokenizer, defaults, GrammarTrial()
        self._engine, self._config = engine, config
        self._longest_reply = read_reply_limit(config)
        self._seeds = None if config.seed is None else random.Random(config.seed)
        self._warned_of_priority = False
        added, template, parser = tokenizer.vocabulary.added, tokenizer.template, config.reasoning_parser
        self._in_channels = parser == "openai_gptoss" or template.tool_format.syntax == "channels"
        needed = (CHANNEL, MESSAGE) if self._in_channels else (OPEN, CLOSE)
        has_tags = all(tag in added for tag in needed)
        if (parser not in (None, "olmo3") or self._in_channels) and not has_tags:  # OLMo spells its tags out
            asker = "--reasoning-parser" if parser else "The format of gpt-oss"
            raise UserError(f"{asker} needs the tokens {' and '.join(needed)}, which this model lacks.")
        self._can_split = bool(parser) or any(tag in template.source for tag in (OPEN, CLOSE, "[THINK]"))
        self._always_splits = bool(parser) or family not in _KEEP_REASONING_IN_TEXT
        self._special = {text: token for text, token in added.items() if token in tokenizer.vocabulary.special}
        try:
            self.prepare(GenerationRequest([(0,)], replace(defaults, max_tokens=0)))
        except InvalidRequest as error:
            source = (
                "--override-generation-config"
                if config.override_generation_config
                else "--generation-config"
                if config.generation_config
                else "the model's generation_config.json"
            )
            raise UserError(f"Cannot use {source}: {error}") from None

    @cached_property
    def grammar_vocabulary(self) -> GrammarVocabulary | None:
        """The tokens as grammars see them. None if llguidance is not installed."""
        vocabulary = self.tokenizer.vocabulary
        tokens = [vocabulary.bytes_of(token) for token in range(vocabulary.size)]
        return GrammarVocabulary(tokens, frozenset(vocabulary.added.values())) if find_spec("llguidance") else None

    def prepare(self, request: GenerationRequest) -> PreparedRequest:
        """Raises InvalidRequest unless the engine can run the request to its end."""
        if isinstance(request.prompts, Chat):
            return self._prepare_chat(request, request.prompts)
        if len(request.prompts) * request.n > MAX_CHOICES:
            raise InvalidRequest(f"A request makes at most {MAX_CHOICES} choices: its prompts times n.", "n")
        longest, most = self._text_limits(request)

        def encode(text: str) -> Prompt:
            check_bytes(text.encode(), most, "prompt")
            return self.tokenizer.encode(text, longest, add_bos=request.add_bos)

        # Lazily, so that the first bad one spares tokenizing the rest.
        prompts = (encode(one) if isinstance(one, str) else Prompt(tuple(one)) for one in request.prompts)
        return self._constrained(self._with_choices(request, prompts), constraint_of(request.output_format))

    def _text_limits(self, request: GenerationRequest) -> tuple[int, int]:
        """The most tokens and bytes of a prompt. One that is to be truncated may pass the context."""
        longest = self._engine.info.max_model_len
        return (longest, sys.maxsize) if request.truncate_to is None else (sys.maxsize, most_text_bytes(longest))

    def _prepare_chat(self, request: GenerationRequest, chat: Chat) -> PreparedRequest:
        calling = calling_of(chat, self.tokenizer.template)
        prompt = encode_chat(self.tokenizer, chat, *self._text_limits(request))
        ends = {self.tokenizer.vocabulary.added.get(CALL)} if self._in_channels else set()
        try:
            prepared = self._with_choices(request, [prompt], frozenset(filter(None, ends)))
        except InvalidRequest as error:
            error.param = "messages" if error.param == "prompt" else error.param
            raise
        thinking = self._thinking(chat, prompt)
        prepared = replace(prepared, thinking=thinking, include_reasoning=chat.include_reasoning, calling=calling)
        return self._constrained(prepared, constraint_of(request.output_format, chat, calling, thinking))

    def _thinking(self, chat: Chat, prompt: Prompt) -> Thinking:
        if self._in_channels:
            return Thinking.NO if chat.continue_final_message else Thinking.CHANNELS
        if not (self._can_split and (self._always_splits or chat.splits_reasoning)):
            return Thinking.NO
        if chat.continue_final_message:
            return thinking_within(chat.messages[-1]["content"])
        return thinking_after(prompt.tokens, self.tokenizer.vocabulary, self._config.reasoning_parser or "")

    def _constrained(self, prepared: PreparedRequest, constraint: Constraint | None) -> PreparedRequest:
        if not constraint:
            return prepared
        if not self.grammar_vocabulary:
            raise constraint.refusal("the server lacks the package llguidance")
        if prepared.request.params.allowed_token_ids:
            raise InvalidRequest(f"allowed_token_ids can't be combined with {constraint.param}.", "allowed_token_ids")
        grammar = Grammar(constraint.source(self.tokenizer.vocabulary.added), self.grammar_vocabulary)
        choices = tuple((prompt, replace(params, grammar=grammar)) for prompt, params in prepared.choices)
        in_bytes = replace(constraint, thinking=Thinking.NO).source({})  # the trial knows no tags
        return replace(
            prepared, choices=choices, constraint=constraint, trial=self.trial.fault(in_bytes, constraint.locate)
        )

    def _with_choices(
        self, request: GenerationRequest, prompts: Iterable[Prompt], ends: frozenset[int] = frozenset()
    ) -> PreparedRequest:
        """`ends` are tokens that stop it, beyond those that were asked for."""
        info, asked, choices = self._engine.info, request.params, []
        self._check_logprobs(request)
        asked = replace(
            asked,
            priority=self._priority(request.priority),
            top_k=0 if asked.top_k == -1 else min(asked.top_k, info.vocab_size),  # vLLM's clients switch it off by −1
            max_tokens=min(asked.max_tokens, self._longest_reply),
            stop_token_ids=asked.stop_token_ids | ends,
            bad_sequences=self._spellings(request.bad_words),
        )
        fits = request.fit_max_tokens or self._config.fit_max_tokens
        kept = (
            max(info.max_model_len - (1 if fits else asked.max_tokens), 1)
            if request.truncate_to == -1
            else request.truncate_to
        )
        for prompt in prompts:
            prompt = Prompt(prompt.tokens[-kept:]) if kept and len(prompt.tokens) > kept else prompt
            room = max(1, info.max_model_len - len(prompt.tokens)) if fits else asked.max_tokens
            params = replace(asked, max_tokens=min(asked.max_tokens, room))
            validate(prompt.tokens, params, info)
            seed = self._seeds.getrandbits(63) if self._seeds and asked.seed is None else asked.seed
            choices += [(prompt, replace(params, seed=_seed(seed, number))) for number in range(request.n)]
        count, scored = sum(len(prompt.tokens) for prompt, _ in choices[:: request.n]), asked.prompt_logprobs
        if (request.echo or scored is not None) and count * request.n * (1 + (scored or 0)) > MAX_ECHOED:
            name = "echo" if request.echo else "prompt_logprobs"
            raise InvalidRequest(f"With {name}, prompt tokens × n × (1 + logprobs) must be at most {MAX_ECHOED}.", name)
        marks = marks_for(request.stop, self._special) if request.skip_special_tokens else {}
        return PreparedRequest(request, tuple(choices), count, stop_marks=marks)

    def _check_logprobs(self, request: GenerationRequest) -> None:
        params, most = request.params, self._config.max_logprobs
        own = "top_logprobs" if isinstance(request.prompts, Chat) else "logprobs"
        for name, count in ((own, params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count is not None and count > most:
                raise InvalidRequest(f"{name} must be at most {most}, the server's --max-logprobs.", name)

    def _priority(self, asked: Any) -> int:
        if self._config.scheduling_policy != "priority":
            if asked and not self._warned_of_priority:
                self._warned_of_priority = True
                logger.warning("A request has a priority, which counts only with --scheduling-policy priority.")
            return 0
        if type(asked) is not int or abs(asked) >= 2**63:
            raise InvalidRequest("priority must be a whole number that fits in 64 bits.", "priority")
        return asked

    def _spellings(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """Each word's tokens, alone and after a space."""
        texts = {space + word.lstrip() for word in words for space in ("", " ")}
        return tuple(
            filter(None, (self.tokenizer.encode(text, sys.maxsize, add_bos=False).tokens for text in sorted(texts)))
        )


def _seed(seed: int | None, number: int) -> int | None:
    """The seed of a prompt's choice. It is hashed, since seed + number would repeat the choices of the next seed."""
    if seed is None or number == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, number), digest_size=8).digest()) >> 1
