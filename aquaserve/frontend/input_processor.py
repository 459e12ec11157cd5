"""Turns a request's body into work that the engine is sure to accept. Slow, so it runs off the event loop."""

import hashlib
import json
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from aquaserve.frontend.grammar_trial import GrammarTrial
from aquaserve.frontend.grammars import Calls, Constraint
from aquaserve.frontend.json_limits import excess
from aquaserve.models.families.registry import read_json
from aquaserve.server.http.errors import unknown_model
from aquaserve.server.openai.requests import MAX_CHOICES, MAX_ECHOED, Body, ChatBody, CompletionBody, Tool, unsupported
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.chat_template import ChatOptions
from aquaserve.tokenizer.reasoning import CLOSE, OPEN, Thinking, thinking_after, thinking_within
from aquaserve.tokenizer.tokenizer import Prompt, Tokenizer
from aquaserve.tokenizer.tool_calls import Calling
from aquaserve.worker.grammar import Grammar, GrammarVocabulary
from aquaserve.worker.request import EngineInfo, InvalidRequest, SamplingParams, validate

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
    thinking: Thinking = Thinking.NO
    include_reasoning: bool = True
    calling: Calling | None = None
    constraint: Constraint | None = None
    trial: Future[str] | None = None  # of its grammar; apart from planning, so that a slow one holds up no other kind

    def check_grammar(self) -> None:
        """Waits for the trial, and raises InvalidRequest if it failed. It comes before the engine sees the plan."""
        if self.constraint and self.trial and (fault := self.trial.result()):
            raise self.constraint.refusal(fault)


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    if not path.exists():
        return {}
    config = read_json(path)
    try:
        body = Body.parse(json.dumps({name: config.get(name) for name in _MODEL_DEFAULTS}).encode())
    except InvalidRequest as error:
        raise UserError(f"Cannot use {path}: {error}") from None
    return _sampling_fields(body)


class InputProcessor:
    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        defaults: dict[str, Any],
        info: EngineInfo,
        reasoning_parser: str | None = None,
    ) -> None:
        self.name = name
        self.aliases: tuple[str, ...] = ()  # other names that clients may send
        self.tokenizer = tokenizer
        self.info = info
        self.trial = GrammarTrial()
        self._defaults = defaults
        self._reasoning_parser = reasoning_parser
        vocabulary = tokenizer.vocabulary
        self.lexicon = None
        if find_spec("llguidance"):
            tokens = [vocabulary.bytes_of(token) for token in range(vocabulary.size)]
            self.lexicon = GrammarVocabulary(tokens, frozenset(vocabulary.added.values()))
        if reasoning_parser and not {OPEN, CLOSE} <= vocabulary.added.keys():
            raise UserError(f"--reasoning-parser needs the tokens {OPEN} and {CLOSE}, which this model lacks.")
        try:
            validate((0,), SamplingParams(max_tokens=0, **defaults), info)
        except InvalidRequest as error:
            raise UserError(f"Cannot use the model's generation_config.json: {error}") from None

    def completion(self, raw: bytes) -> Plan:
        body = CompletionBody.parse(raw)
        self.check_model(body)
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise InvalidRequest(f"A request makes at most {MAX_CHOICES} choices: its prompts times n.", "n")
        prompts = (  # lazily, so that the first bad one spares tokenizing the rest
            self.tokenizer.encode(prompt, self.info.max_model_len, add_bos=body.add_special_tokens is not False)
            if isinstance(prompt, str)
            else Prompt(tuple(prompt))
            for prompt in body.prompt
        )
        plan = self._plan(body, prompts, body.logprobs, max(_COMPLETION_TOKENS, body.min_tokens))
        if plan.echo and plan.prompt_tokens * plan.n * (1 + (body.logprobs or 0)) > MAX_ECHOED:
            raise InvalidRequest(f"With echo, prompt tokens × n × (1 + logprobs) must be at most {MAX_ECHOED}.", "echo")
        return self._constrained(plan, Constraint(*answer)) if (answer := body.answer()) else plan

    def chat(self, raw: bytes) -> Plan:
        body = ChatBody.parse(raw)
        self.check_model(body)
        if body.echo or body.add_special_tokens:
            raise unsupported("echo" if body.echo else "add_special_tokens")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        calls, answer = self._calls(body), body.answer()
        prompt = self._encode_chat(body, self.info.max_model_len)
        try:
            plan = self._plan(body, [prompt], body.top_logprobs if body.logprobs else None, self.info.max_model_len)
        except InvalidRequest as error:
            raise InvalidRequest(str(error), "messages" if error.param == "prompt" else error.param) from None
        plan = replace(plan, thinking=self._thinking(body, prompt), include_reasoning=body.include_reasoning)
        if calls:
            names = frozenset(function.name for function in calls.functions)
            plan = replace(plan, calling=Calling(calls.format, names, calls.required, calls.parallel))
        enforced = calls and (calls.required or any(function.strict for function in calls.functions))
        if not (answer or enforced):
            return plan
        param = answer[0] if answer and not (calls and calls.required) else "tools"
        return self._constrained(plan, Constraint(param, answer[1] if answer else None, calls, plan.thinking))

    def chat_tokens(self, body: bytes, max_bytes: int = sys.maxsize) -> list[int]:
        """The prompt that a chat makes, even if it is too long to answer."""
        chat = ChatBody.parse(body)
        self.check_model(chat)
        return list(self._encode_chat(chat, sys.maxsize, max_bytes).tokens)

    def _encode_chat(self, body: ChatBody, max_tokens: int, max_bytes: int = sys.maxsize) -> Prompt:
        continues = body.continue_final_message
        if continues and body.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise InvalidRequest(message, "continue_final_message")
        variables = {"enable_thinking": False} if body.reasoning_effort else {}
        variables |= {name: value for name, value in body.chat_template_kwargs.items() if value is not None}
        # Tools stay in the prompt when none may be called, so that the chat's cached prefix stays too.
        tools = [{"type": "function", "function": tool.function.model_dump(exclude={"strict"})} for tool in body.tools]
        options = ChatOptions(tools, body.add_generation_prompt is not False and not continues, continues)
        messages = [message.for_template() for message in body.messages]
        calls = (call["function"] for message in messages for call in message.get("tool_calls", ()))
        for param, values in (
            ("tools", (tool.function.parameters for tool in body.tools)),
            ("messages", (call["arguments"] for call in calls)),
            ("chat_template_kwargs", [variables]),
        ):
            if fault := excess(values):
                raise InvalidRequest(f"The JSON in {param} {fault}.", param)
        return self.tokenizer.encode_chat(messages, variables, max_tokens, options, max_bytes)

    def _calls(self, body: ChatBody) -> Calls | None:
        """Those that a reply may make."""
        choice, template = body.tool_choice, self.tokenizer.template
        functions = [tool.function for tool in body.tools]
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if isinstance(choice, Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions:
            raise InvalidRequest("tool_choice asks for a function that tools doesn't have.", "tool_choice")
        if choice == "auto" and not template.knows_format:
            raise InvalidRequest(
                "tool_choice cannot be auto, since this model's format for tool calls is not known. Send required or "
                "name a function, or start the server with --tool-call-parser.",
                "tool_choice",
            )
        parallel = body.parallel_tool_calls and not isinstance(choice, Tool)
        return Calls(template.tool_format, functions, required=choice != "auto", parallel=parallel)

    def _thinking(self, body: ChatBody, prompt: Prompt) -> Thinking:
        if not self._reasoning_parser:
            return Thinking.NO
        if body.continue_final_message:
            return thinking_within(body.messages[-1].content)
        return thinking_after(prompt.tokens, self.tokenizer.vocabulary, self._reasoning_parser)

    def _constrained(self, plan: Plan, constraint: Constraint) -> Plan:
        if not self.lexicon:
            raise constraint.refusal("the server lacks the package llguidance")
        grammar = Grammar(constraint.source(self.tokenizer.vocabulary.added), self.lexicon)
        choices = tuple((prompt, replace(params, grammar=grammar)) for prompt, params in plan.choices)
        trial = self.trial.fault(replace(constraint, thinking=Thinking.NO).source({}))  # it knows bytes, and no tags
        return replace(plan, choices=choices, constraint=constraint, trial=trial)

    def check_model(self, body: Body) -> None:
        if body.model and body.model not in (self.name, *self.aliases):
            raise unknown_model(self.name)

    def _plan(self, body: Body, prompts: Iterable[Prompt], logprobs: int | None, default_tokens: int) -> Plan:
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
            prompt_tokens=sum(len(prompt.tokens) for prompt, _ in choices[:: body.n]),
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
