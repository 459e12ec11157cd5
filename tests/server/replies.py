"""A chat's reply as a client reads it, from given tokens or from random logits, without a server."""

import json
from dataclasses import replace

import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from aquaserve.frontend.grammar_trial import GrammarTrial
from aquaserve.frontend.input_processor import InputProcessor
from aquaserve.frontend.output_processor import Choice
from aquaserve.scheduler.sequence import Sequence
from aquaserve.server.openai.reply import Reply
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import EngineOutput, Request
from aquaserve.worker.sampler import sample
from tests.server.scripted_engine import EOS, INFO

HELLO = [{"role": "user", "content": "hello"}]
_TRIAL = GrammarTrial()  # one process for all tests


class Chat:
    def __init__(self, pretrained, reasoning_parser=None, **template):
        self.pretrained = pretrained
        self.planner = InputProcessor("tiny", Tokenizer(pretrained, **template), {}, INFO, reasoning_parser)
        self.planner.trial = _TRIAL

    def plan(self, **body):
        plan = self.planner.chat(json.dumps({"messages": HELLO} | body).encode())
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
        whole, state = self._whole(plan, deltas), ChatCompletionStreamState()
        events = self._reply(replace(plan, stream=True)).chunks(deltas, 0, 0).split(b"\n\n")[:-1]
        for event in events:
            state.handle_chunk(ChatCompletionChunk.model_validate_json(event.removeprefix(b"data: ")))
        assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
        assert [bool(delta.finish) for delta in deltas] == [False] * (len(deltas) - 1) + [True]
        return whole

    def allows(self, text, **body):
        sequence = self._sequence(self.plan(**body), 0)
        for token in [*self.tokens(text), EOS]:
            if sequence.guide.banned(sequence.tokens[len(sequence.prompt) :], INFO.vocab_size, may_end=True)[token]:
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
                (token,) = sample(logits, [sequence])
                outputs.append(EngineOutput(0, token, finish=sequence.append(token)))
            yield self._whole(plan, self._deltas(plan, outputs))

    def _sequence(self, plan, seed):
        prompt, params = plan.choices[0]
        return Sequence(Request(0, prompt.tokens, replace(params, seed=seed)), INFO.eos_token_ids)

    def _deltas(self, plan, outputs):
        choice = Choice(plan, 0, self.planner.tokenizer.vocabulary)
        return [choice.push(output) for output in outputs if not choice.finish]

    def _reply(self, plan):
        return Reply("id", "tiny", plan, self.planner.tokenizer.vocabulary)

    def _whole(self, plan, deltas):
        return ChatCompletion.model_validate_json(self._reply(plan).whole(deltas, 0, 0)).choices[0]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def summary(choice):
    message = choice.message
    ids = [call.id for call in message.tool_calls or ()]
    return message.content or "", getattr(message, "reasoning", None), calls_of(choice), ids, choice.finish_reason


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}
