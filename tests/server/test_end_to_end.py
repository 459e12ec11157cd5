"""The official client, the HTTP server, the engine's process and a real model."""

from functools import partial
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.loop import load_engine
from tests.server.live_server import NAME, LiveServer, eventually

pytestmark = pytest.mark.real_model

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(smollm):
    engine = EngineConfig(kv_cache_memory_bytes=128 << 20, max_model_len=1024)
    with LiveServer(partial(load_engine, ModelConfig(smollm, dtype="float32"), engine), smollm) as server:
        yield server


def test_a_chat_is_answered_and_ends_by_itself_streamed_or_not(server):
    (whole,) = server.chat(QUESTION, temperature=0, max_tokens=100).choices
    assert "Paris" in whole.message.content
    assert whole.finish_reason == "stop"
    chunks = server.chat(QUESTION, temperature=0, max_tokens=100, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    (cut,) = server.chat(QUESTION, temperature=0, stop="ance").choices
    assert (cut.message.content, cut.finish_reason) == (whole.message.content.partition("ance")[0], "stop")


def test_ignore_eos_runs_to_the_length(server):
    answer = server.chat(QUESTION, temperature=0, max_tokens=24, extra_body={"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (24, "length")


def test_echoed_logprobs_are_those_of_transformers(server, smollm):
    text = "The naïve fox jumps over the lazy dog 🙂."
    (choice,) = server.complete(text, echo=True, logprobs=1, max_tokens=0).choices
    tokens = AutoTokenizer.from_pretrained(smollm)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)(tokens).logits
    expected = logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    assert (choice.text, choice.logprobs.token_logprobs[0]) == (text, None)
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=0.01)


def test_seeded_choices_repeat_and_differ_from_each_other(server):
    def texts():
        return [choice.text for choice in server.complete("Once upon a", n=3, seed=7, temperature=1.2).choices]

    first = texts()
    assert len(set(first)) == 3
    assert texts() == first


def test_extreme_but_valid_values_act_as_their_limit(server):
    def text(**fields):
        return server.complete("One, two,", max_tokens=3, extra_body={"seed": 2**64 - 1} | fields).choices[0].text

    greedy = text(temperature=0)
    for fields in ({"temperature": 5e-324}, {"top_p": 0}, {"top_k": 1, "temperature": 1e30}, {"min_p": 1}):
        assert text(**fields) == greedy, fields
    for fields in ({"temperature": 1e308}, {"repetition_penalty": 1e308}, {"repetition_penalty": 5e-324}):
        assert text(seed=-(2**63), top_k=2**63 - 1, min_tokens=3, **fields), fields


def test_neither_an_overflow_nor_a_disconnect_leaves_anything_in_the_cache(server):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024"):
        server.complete("word " * 1024)
    with server.complete("Count: 1, 2,", max_tokens=1000, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        assert server.metric("vllm:kv_cache_usage_perc") > 0
    eventually(server.is_idle)
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert server.metric("vllm:request_success_total", finished_reason="abort") == 1


class City(BaseModel):
    name: Literal["Paris", "Rome"]
    capital: bool


class Answer(BaseModel):
    city: City


def test_the_client_parses_each_choice_into_its_model(server):
    messages = [{"role": "user", "content": QUESTION}]
    answer = server.client.chat.completions.parse(
        model=NAME, messages=messages, response_format=Answer, n=2, seed=0, max_tokens=200
    )
    assert [type(choice.message.parsed.city) for choice in answer.choices] == [City, City]


def test_a_streamed_call_joins_to_the_unstreamed_one_and_its_result_goes_back(server):
    messages, tools = [{"role": "user", "content": QUESTION}], [openai.pydantic_function_tool(City)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with server.client.chat.completions.stream(model=NAME, messages=messages, **fields) as stream:
        (streamed,) = stream.get_final_completion().choices
    (call,) = streamed.message.tool_calls
    assert (type(call.function.parsed_arguments), streamed.finish_reason) == (City, "tool_calls")
    (whole,) = server.chat(messages, **fields).choices
    assert whole.message.tool_calls[0].function.arguments == call.function.arguments
    messages += [streamed.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Paris"}]
    assert (
        server.chat(messages, tools=tools, tool_choice="none", temperature=0, max_tokens=3).choices[0].message.content
    )


def test_a_completion_takes_a_constraint_and_a_stop_string_cuts_it(server):
    fields = {"extra_body": {"structured_outputs": {"regex": "[0-9]{3}-[a-z]{2}"}}, "stop": "-", "logprobs": 1}
    (choice,) = server.complete("Call", **fields).choices
    assert (len(choice.text), choice.text.isdigit(), choice.finish_reason) == (3, True, "stop")
