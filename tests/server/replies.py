"""A chat's reply as a client reads it, from given tokens or from random logits, without a server."""

import json
from dataclasses import replace
from types import SimpleNamespace

import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from aquaserve.config.settings import ChatConfig
from aquaserve.frontend.grammar_trial import GrammarTrial
from aquaserve.frontend.input_processor import InputProcessor
from aquaserve.frontend.output_processor import OutputProcessor, join_outputs
from aquaserve.kernels.choose import choose_backend
from aquaserve.server.openai.reply import OpenAIReply
from aquaserve.server.openai.requests import ChatBody, CompletionBody
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import EngineOutput, SamplingParams
from tests.server.scripted_engine import EOS, INFO
from tests.worker.sampling import Drawing, sample

HELLO = [{"role": "user", "content": "hello"}]
_OPS = choose_backend("cpu")
_TRIAL = GrammarTrial()  # one process for all tests


def inputs_of(tokenizer, defaults=None, info=INFO, family="llama", **config):
    inputs = InputProcessor(
        SimpleNamespace(info=info), tokenizer, defaults or SamplingParams(), ChatConfig(**config), family
    )
    inputs.trial = _TRIAL
    return inputs


def prepare(inputs, **body):
    parsed = (ChatBody if "messages" in body else CompletionBody).parse(json.dumps(body).encode())
    return inputs.prepare(parsed.to_request(inputs.defaults))


class Chat:
    def __init__(self, pretrained, reasoning_parser=None, family="llama", **template):
        self.pretrained = pretrained
        self.inputs = inputs_of(Tokenizer(pretrained, **template), family=family, reasoning_parser=reasoning_parser)

    def plan(self, **body):
        plan = prepare(self.inputs, **{"messages": HELLO} | body)
        plan.check_grammar()
        return plan

    def tokens(self, text):
        return self.pretrained.encode(text, add_special_tokens=False)

    def says(self, text, finish="stop", **body):
        """The choice, once the openai client has joined its stream to the same."""
        tokens = (self.tokens(text) if isinstance(text, str) else text) + [EOS] * (finish == "stop")
        outputs = [
            EngineOutput(0, token, finish=finish if i == len(tokens) else None) for i, token in enumerate(tokens, 1)
        ]
        plan = self.plan(**body)
        deltas = self._deltas(plan, outputs)
        whole, state = self._whole(deltas), ChatCompletionStreamState()
        events = self._reply(True).chunks(deltas, 0, 0).split(b"\n\n")[:-1]
        for event in events:
            state.handle_chunk(ChatCompletionChunk.model_validate_json(event.removeprefix(b"data: ")))
        assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
        assert [bool(delta.finish) for delta in deltas] == [False] * (len(deltas) - 1) + [True]
        return whole

    def allows(self, text, **body):
        sequence = self._sequence(self.plan(**body), 0)
        for token in [*self.tokens(text), EOS]:
            if (
                not sequence.state.matcher.allowed(sequence.tokens, INFO.vocab_size, True)[token // 32] >> token % 32
                & 1
            ):
                return False
            sequence.append(token)
        return True

    def babbles(self, count, favoured='"]}', **body):
        """Choices of a model that finds nearly every token as likely as any other."""
        plan = self.plan(**{"max_tokens": 300} | body)
        logits = torch.zeros(1, INFO.vocab_size)
        logits[0, [EOS, *(token for text in favoured for token in self.tokens(text))]] = 3.5
        for seed in range(count):
            sequence, outputs = self._sequence(plan, seed), []
            while not (outputs and outputs[-1].finish):
                (token,) = sample(logits, [sequence], _OPS)
                outputs.append(EngineOutput(0, token, finish=sequence.append(token)))
            yield self._whole(self._deltas(plan, outputs))

    def _sequence(self, plan, seed):
        prompt, params = plan.choices[0]
        return Drawing(prompt.tokens, replace(params, seed=seed), INFO.eos_token_ids)

    def _deltas(self, plan, outputs):
        choice = OutputProcessor(plan, 0, 0, self.inputs.tokenizer.vocabulary)
        return [choice.push(output) for output in outputs if not choice.finish]

    def _reply(self, stream):
        return OpenAIReply(
            "id",
            "tiny",
            ChatBody(messages=HELLO, stream=stream),
            SimpleNamespace(prompt_tokens=0),
            self.inputs.tokenizer.vocabulary,
        )

    def _whole(self, deltas):
        return ChatCompletion.model_validate_json(self._reply(False).whole([join_outputs(deltas)], 0, 0)).choices[0]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def summary(choice):
    message = choice.message
    ids = [call.id for call in message.tool_calls or ()]
    return message.content or "", getattr(message, "reasoning", None), calls_of(choice), ids, choice.finish_reason


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}
