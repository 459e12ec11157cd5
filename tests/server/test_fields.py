"""vLLM's further fields, and the operator's defaults."""

from types import SimpleNamespace

import pytest
import torch

from aquaserve.config.settings import ChatConfig
from aquaserve.frontend.defaults import read_sampling_defaults
from aquaserve.frontend.input_processor import InputProcessor
from aquaserve.frontend.output_processor import OutputProcessor
from aquaserve.frontend.request import GenerationRequest
from aquaserve.kernels.choose import choose_backend
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import EngineOutput, SamplingParams
from tests.server.replies import HELLO, Chat, inputs_of, prepare, tool
from tests.server.scripted_engine import INFO
from tests.tokenizer import tiny_tokenizers
from tests.worker.sampling import Drawing, sample


@pytest.fixture(scope="module")
def chat():
    return Chat(tiny_tokenizers.tagged(), reasoning_parser="qwen3")


def test_a_reply_can_give_its_token_ids_its_prompts_scores_and_what_stopped_it(server):
    def ask(route, **body):
        reply = server.http.post(f"/v1/{route}", json=body).json()
        return reply, reply["choices"][0]

    _, choice = ask(
        "completions",
        prompt=[9, 7, 8, 6],
        truncate_prompt_tokens=3,
        return_token_ids=True,
        stop_token_ids=[6],
        prompt_logprobs=1,
    )
    assert (choice["prompt_token_ids"], choice["token_ids"], choice["stop_reason"]) == ([7, 8, 6], [7, 8, 6], 6)
    first, second, _ = choice["prompt_logprobs"]
    assert (first, {id: (one["logprob"], one["rank"]) for id, one in second.items()}) == (
        None,
        {"8": (-1.008, None), "510": (-0.5, 1)},
    )
    _, choice = ask("completions", prompt="abcd", stop="bc", include_stop_str_in_output=True)
    assert (choice["text"], choice["stop_reason"]) == ("abc", "bc")
    reply, choice = ask(
        "chat/completions",
        messages=HELLO,
        return_token_ids=True,
        prompt_logprobs=0,
        store=True,
        verbosity="low",
        reasoning_effort="high",
        max_tokens=-1,
    )
    assert reply["prompt_token_ids"] == choice["token_ids"][:-1] and choice["stop_reason"] is None
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}


def test_only_allowed_tokens_are_drawn_and_no_bad_word_is_finished(chat):
    x, y, z = map(chat.tokens, "XYZ")
    prompt, params = chat.plan(allowed_token_ids=x + y + z, bad_words=["XY", "Z"], max_tokens=200, seed=0).choices[0]
    sequence, ops = Drawing(prompt.tokens, params, INFO.eos_token_ids), choose_backend("cpu")
    for _ in range(100):
        sequence.append(*sample(torch.zeros(1, INFO.vocab_size), [sequence], ops))
    text = chat.pretrained.decode(sequence.tokens[len(prompt.tokens) :])
    assert set(text) <= {"X", "Y"} and "XY" not in text and text.endswith("XXXX")


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone(chat):
    tools, call = [tool("a"), tool("b")], '<tool_call>\n{"name":"NAME","arguments":{}}\n</tool_call>'
    for mode in ("auto", "required"):
        body = {
            "tools": tools,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}},
        }
        texts = call.replace("NAME", "a"), call.replace("NAME", "b"), "Text"
        assert [chat.allows(text, **body) for text in texts] == [False, True, mode == "auto"]
        assert chat.plan(**body).choices[0][0] == chat.plan(tools=tools).choices[0][0]


def test_refusals_and_reasoning_reach_the_template_in_any_shape():
    chat = Chat(tiny_tokenizers.byte_level(), chat_template="{{ messages[0].reasoning }}|{{ messages[0].content }}")
    for fields in (
        {"content": [{"type": "thinking", "thinking": "a"}, {"type": "refusal", "refusal": "b"}]},
        {"refusal": "b", "thinking": "a"},
        {"content": "b", "reasoning_details": [{"type": "reasoning.text", "text": "a"}]},
    ):
        assert list(chat.plan(messages=[{"role": "assistant"} | fields]).choices[0][0].tokens) == chat.tokens("a|b")


def test_a_stop_string_may_spell_a_hidden_token_and_leaves_the_thought_alone(chat):
    def said(text, stop):
        choice = chat.says(text, "length", stop=stop)
        return getattr(choice.message, "reasoning", None), choice.message.content, choice.finish_reason

    assert said("a<|turn|>b", "<|turn|>") == (None, "a", "stop")
    assert said("a<|turn|>b<|turn|>user c", "<|turn|>user") == (None, "ab", "stop")
    assert said("<think>a b\n</think>\n\nc d", [" ", "\n"]) == ("a b\n", "c", "stop")


def test_a_prompt_that_ends_inside_a_character_leaks_nothing_into_a_constrained_answer(chat):
    plan = prepare(chat.inputs, prompt=chat.tokens("ꙮ")[:-1], guided_choice=["a"])
    choice = OutputProcessor(plan, 0, 0, chat.inputs.tokenizer.vocabulary)
    assert choice.push(EngineOutput(0, *chat.tokens("a"))).text == "a"


def test_the_operator_can_have_caps_fitted_limit_replies_and_set_defaults(tmp_path):
    def params(body, **config):
        return prepare(inputs_of(Tokenizer(tiny_tokenizers.byte_level()), **config), **body).choices[0][1]

    huge = {"prompt": [5, 6], "max_tokens": 10**6}
    with pytest.raises(InvalidRequest, match="maximum context length"):
        params(huge)
    assert params(huge, fit_max_tokens=True).max_tokens == INFO.max_model_len - 2
    assert params({"messages": HELLO}, override_generation_config={"max_new_tokens": 12}).max_tokens == 12
    assert (
        read_sampling_defaults(
            tmp_path, ChatConfig(override_generation_config={"top_k": 3, "max_new_tokens": 12})
        ).top_k
        == 3
    )
    with pytest.raises(UserError, match="--override-generation-config: Invalid num_beams"):
        read_sampling_defaults(tmp_path, ChatConfig(override_generation_config={"num_beams": 2}))

    chat = Chat(tiny_tokenizers.byte_level(), chat_template="{{ mood }}", variables={"mood": "a"})
    prompts = [chat.plan(chat_template_kwargs=own).choices[0][0].tokens for own in ({}, {"mood": "b"})]
    assert [*map(list, prompts)] == [chat.tokens("a"), chat.tokens("b")]
    with pytest.raises(UserError, match="cannot set chat_template"):
        Chat(tiny_tokenizers.byte_level(), variables={"chat_template": "a"})


def test_a_servers_seed_repeats_its_requests_seeds_in_their_order(folder):
    def seeds(seed):
        inputs = InputProcessor(
            SimpleNamespace(info=INFO), Tokenizer.load(folder), SamplingParams(), ChatConfig(seed=seed)
        )
        asked = [GenerationRequest(["a", "a"], SamplingParams(seed=own), n=2) for own in (None, 7, None)]
        return [params.seed for request in asked for _, params in inputs.prepare(request).choices]

    first = seeds(0)
    assert first == seeds(0) != seeds(1) and first[4:8] == seeds(1)[4:8] and len({*first[:4], *first[8:]}) == 8
