"""Turns a request into work that the engine is sure to accept. Slow, so a server runs it off the event loop."""

import hashlib
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from aquaserve.engine.client import EngineConnection
from aquaserve.engine.info import validate
from aquaserve.frontend.grammar_trial import GrammarTrial
from aquaserve.frontend.grammars import AllowedCalls, Constraint
from aquaserve.frontend.json_limits import excess
from aquaserve.frontend.request import MAX_CHOICES, Chat, GenerationRequest
from aquaserve.models.loading.configs import read_json
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.tokenizer.chat_template import ChatOptions
from aquaserve.tokenizer.reasoning import CLOSE, OPEN, Thinking, thinking_after, thinking_within
from aquaserve.tokenizer.tokenizer import Prompt, Tokenizer
from aquaserve.tokenizer.tool_calls import ToolCallOptions
from aquaserve.worker.grammar import Grammar, GrammarVocabulary
from aquaserve.worker.request import SamplingParams

MAX_ECHOED = 1 << 22  # prompt tokens × n × (1 + logprobs), all of which the reply holds in memory at once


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

    def check_grammar(self) -> None:
        """Waits for the grammar's trial, and raises InvalidRequest if it failed. Call it before generating."""
        if self.constraint and self.trial and (fault := self.trial.result()):
            raise self.constraint.refusal(fault)


class _ModelDefaults(BaseModel):
    """The fields of generation_config.json that affect sampling."""

    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def read_sampling_defaults(folder: Path) -> SamplingParams:
    path = folder / "generation_config.json"
    try:
        defaults = _ModelDefaults.model_validate(read_json(path) if path.exists() else {})
    except ValidationError as faults:
        fault = faults.errors()[0]
        raise UserError(f"Cannot use {path}: Invalid {fault['loc'][0]}: {fault['msg']}.") from None
    return SamplingParams(**defaults.model_dump(exclude_none=True))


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
        reasoning_parser: str | None = None,
    ) -> None:
        """`defaults` are the model's, on which an API's dialect sets what its client sent."""
        self.tokenizer, self.defaults, self.trial = tokenizer, defaults, GrammarTrial()
        self._engine, self._reasoning_parser = engine, reasoning_parser
        if reasoning_parser and not {OPEN, CLOSE} <= tokenizer.vocabulary.added.keys():
            raise UserError(f"--reasoning-parser needs the tokens {OPEN} and {CLOSE}, which this model lacks.")
        try:
            self.prepare(GenerationRequest([(0,)], replace(defaults, max_tokens=0)))
        except InvalidRequest as error:
            raise UserError(f"Cannot use the model's generation_config.json: {error}") from None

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
        longest = self._engine.info.max_model_len
        prompts = (  # lazily, so that the first bad one spares tokenizing the rest
            self.tokenizer.encode(one, longest, add_bos=request.add_bos) if isinstance(one, str) else Prompt(tuple(one))
            for one in request.prompts
        )
        prepared = self._with_choices(request, prompts)
        if request.echo and prepared.prompt_tokens * request.n * (1 + (request.params.logprobs or 0)) > MAX_ECHOED:
            raise InvalidRequest(f"With echo, prompt tokens × n × (1 + logprobs) must be at most {MAX_ECHOED}.", "echo")
        answer = request.output_format
        return self._constrained(prepared, Constraint(answer.param, answer)) if answer else prepared

    def _prepare_chat(self, request: GenerationRequest, chat: Chat) -> PreparedRequest:
        calls, answer = self._allowed_calls(chat), request.output_format
        prompt = encode_chat(self.tokenizer, chat, self._engine.info.max_model_len)
        try:
            prepared = self._with_choices(request, [prompt])
        except InvalidRequest as error:
            error.param = "messages" if error.param == "prompt" else error.param
            raise
        prepared = replace(prepared, thinking=self._thinking(chat, prompt), include_reasoning=chat.include_reasoning)
        if calls:
            names = frozenset(function.name for function in calls.functions)
            prepared = replace(prepared, calling=ToolCallOptions(calls.format, names, calls.required, calls.parallel))
        enforced = calls and (calls.required or any(function.strict for function in calls.functions))
        if not (answer or enforced):
            return prepared
        param = answer.param if answer and not (calls and calls.required) else "tools"
        return self._constrained(prepared, Constraint(param, answer, calls, prepared.thinking))

    def _allowed_calls(self, chat: Chat) -> AllowedCalls | None:
        choice, template = chat.tool_choice, self.tokenizer.template
        if choice == "none" or (choice == "auto" and not chat.tools):
            return None
        if not (functions := [tool for tool in chat.tools if chat.only_tool in (None, tool.name)]):
            raise InvalidRequest("tool_choice asks for a function that tools doesn't have.", "tool_choice")
        if choice == "auto" and not template.knows_format:
            raise InvalidRequest(
                "tool_choice cannot be auto, since this model's format for tool calls is not known. Send required or "
                "name a function, or start the server with --tool-call-parser.",
                "tool_choice",
            )
        parallel = chat.parallel_tool_calls and not chat.only_tool
        return AllowedCalls(template.tool_format, functions, required=choice == "required", parallel=parallel)

    def _thinking(self, chat: Chat, prompt: Prompt) -> Thinking:
        if not self._reasoning_parser:
            return Thinking.NO
        if chat.continue_final_message:
            return thinking_within(chat.messages[-1]["content"])
        return thinking_after(prompt.tokens, self.tokenizer.vocabulary, self._reasoning_parser)

    def _constrained(self, prepared: PreparedRequest, constraint: Constraint) -> PreparedRequest:
        if not self.grammar_vocabulary:
            raise constraint.refusal("the server lacks the package llguidance")
        grammar = Grammar(constraint.source(self.tokenizer.vocabulary.added), self.grammar_vocabulary)
        choices = tuple((prompt, replace(params, grammar=grammar)) for prompt, params in prepared.choices)
        trial = self.trial.fault(replace(constraint, thinking=Thinking.NO).source({}))  # it knows bytes, and no tags
        return replace(prepared, choices=choices, constraint=constraint, trial=trial)

    def _with_choices(self, request: GenerationRequest, prompts: Iterable[Prompt]) -> PreparedRequest:
        info, asked, choices = self._engine.info, request.params, []
        top_k = 0 if asked.top_k == -1 else min(asked.top_k, info.vocab_size)  # −1 is how vLLM's clients switch it off
        for prompt in prompts:
            room = max(1, info.max_model_len - len(prompt.tokens)) if request.fit_max_tokens else asked.max_tokens
            params = replace(asked, top_k=top_k, max_tokens=min(asked.max_tokens, room))
            validate(prompt.tokens, params, info)
            choices += [(prompt, replace(params, seed=_seed(asked.seed, number))) for number in range(request.n)]
        return PreparedRequest(request, tuple(choices), sum(len(prompt.tokens) for prompt, _ in choices[:: request.n]))


def _seed(seed: int | None, number: int) -> int | None:
    """The seed of a prompt's choice. It is hashed, since seed + number would repeat the choices of the next seed."""
    if seed is None or number == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, number), digest_size=8).digest()) >> 1
