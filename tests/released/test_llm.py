"""`aquaserve.LLM` takes the release's keywords and options, and gives its results and errors."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import aquaserve
from aquaserve import LLM
from tests.released.chats import ANSWER, QUESTION, SCHEMA, TEMPLATE, one_call, repeating
from tests.released.shapes import CHAT_LOGPROBS, COMPLETION_LOGPROBS, TOOL_CALL, assert_shape

RESULT = {
    "text": str,
    "finish_reason": "length",
    "reasoning": "",
    "tool_calls": list,
    "logprobs": None,
    "prompt_tokens": int,
    "completion_tokens": int,
}
KEYWORDS = {
    "revision": ["main"],
    "dtype": ["auto", "bfloat16", "float16", "float32", "half", "fp16", "bf16", "float", "fp32"],
    "max_model_len": [512, -1, "auto", "1k"],
    "gpu_memory_utilization": [0.5, 1],
    "kv_cache": ["adaptive", "aqua", "direct", "exact"],
    "kv_cache_memory_bytes": [1 << 24, "16M", "16m", "0.5GiB"],
    "kv_bundle": ["model.bundle"],
    "chat_template": [TEMPLATE],
    "tool_call_parser": ["hermes", "llama3_json", "granite"],
    "reasoning_parser": ["qwen3", "deepseek_r1"],
}
OPTIONS = {
    "n": 1,
    "best_of": 1,
    "max_tokens": 9,
    "max_completion_tokens": 3,
    "min_tokens": 1,
    "temperature": 0.5,
    "top_k": -1,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "seed": 1,
    "stop": ("b", "c"),
    "stop_token_ids": [0],
    "ignore_eos": True,
    "skip_special_tokens": False,
    "echo": False,
    "add_special_tokens": False,
    "cache_salt": "salt",
    "logprobs": False,
    "response_format": {"type": "text"},
    "structured_outputs": None,
    "guided_json": None,
    "guided_regex": None,
    "guided_choice": None,
}
CHAT_OPTIONS = {
    "top_logprobs": 0,
    "chat_template_kwargs": {"think": True},
    "add_generation_prompt": True,
    "continue_final_message": False,
    "tools": [],
    "tool_choice": "none",
    "parallel_tool_calls": False,
    "include_reasoning": False,
    "reasoning_effort": "none",
}


@pytest.fixture(scope="module")
def llm(model, bundle):
    with LLM(
        model=model,
        revision="main",
        dtype="fp32",
        max_model_len=600,
        gpu_memory_utilization=0.5,
        kv_cache="direct",
        kv_cache_memory_bytes="16M",
        kv_bundle=bundle,
        chat_template=TEMPLATE,
        tool_call_parser="granite",
        reasoning_parser="qwen3",
    ) as llm:
        yield llm


def attributes(results):
    assert type(results) is list
    return [{name: getattr(result, name) for name in RESULT} for result in results]


def test_the_package_exports_the_class_and_a_version():
    assert "LLM" in aquaserve.__all__ and aquaserve.LLM is LLM
    assert re.match(r"\d+\.\d+", aquaserve.__version__)


def test_every_keyword_takes_each_kind_of_value(tmp_path):
    """The folder is empty, so a call that gets as far as saying so has accepted its keywords."""

    def accepts(**keywords):
        with pytest.raises((ValueError, TypeError)) as raised:
            LLM(str(tmp_path), **keywords)
        return raised.type is not TypeError and str(tmp_path) in str(raised.value)

    tried = [{name: value} for name, values in KEYWORDS.items() for value in (*values, None)]
    assert [keywords for keywords in tried if not accepts(**keywords)] == []
    assert not accepts(dtype="nonsense") and not accepts(no_such_keyword=1)


@pytest.mark.parametrize(
    "keywords",
    [
        {"dtype": "nonsense"},
        {"max_model_len": 0},
        {"max_model_len": 1 << 20},
        {"gpu_memory_utilization": 2},
        {"kv_cache": "nonsense"},
        {"kv_cache_memory_bytes": "much"},
        {"kv_bundle": "unused.bundle"},
        {"chat_template": "missing.jinja"},
        {"tool_call_parser": "nonsense"},
        {"reasoning_parser": "nonsense"},
    ],
    ids=str,
)
def test_a_bad_keyword_is_a_value_error(model, keywords):
    with pytest.raises(ValueError):
        LLM(model, **{"kv_cache": "exact"} | keywords)


def test_an_engine_that_cannot_start_is_a_runtime_error(model):
    with pytest.raises(RuntimeError):
        LLM(model, kv_cache="exact", max_model_len=-1, kv_cache_memory_bytes=1)


def test_generate_gives_sixteen_tokens_by_default_and_chat_the_rest_of_the_context(llm, token_id):
    bias = {token_id("a"): 100}
    expected = RESULT | {"text": "a" * 16, "prompt_tokens": 3, "completion_tokens": 16}
    assert_shape(attributes(llm.generate("Hi", logit_bias=bias)), [expected])
    expected = RESULT | {"text": "a" * 10, "prompt_tokens": 590, "completion_tokens": 10}
    assert_shape(attributes(llm.chat([{"role": "user", "content": "x" * 580}], logit_bias=bias)), [expected])


def test_generate_takes_text_or_ids_or_a_batch_of_either_and_keeps_their_order(llm, token_id):
    def echoed(prompts, **options):
        return [result.text for result in llm.generate(prompts, echo=True, max_tokens=0, **options)]

    a, b = token_id("a"), token_id("b")
    assert echoed("ab") == echoed([a, b]) == echoed((a, b)) == ["ab"]
    assert echoed(["a", "b"], n=2) == echoed(("a", [b]), n=2) == echoed([[a], (b,)], n=2) == ["a", "a", "b", "b"]
    assert echoed([]) == []


def test_chat_takes_a_batch_of_conversations_and_keeps_their_order(llm):
    longer = ({"role": "user", "content": "Hello"},)
    assert [result.prompt_tokens for result in llm.chat([QUESTION, longer], n=2, max_tokens=1)] == [12, 12, 15, 15]
    assert [result.prompt_tokens for result in llm.chat(longer, max_tokens=1)] == [15]
    assert llm.chat([]) == []


def test_every_field_of_a_route_is_an_option(llm, token_id):
    options = OPTIONS | {"logit_bias": {token_id("a"): 100}}
    results = llm.generate("Hi", **options) + llm.chat(QUESTION, **options, **CHAT_OPTIONS)
    assert [result.text for result in results] == ["aaa", "aaa"]


def test_logprobs_have_the_shapes_of_the_routes(llm, token_id):
    options = repeating(token_id("a"))
    assert_shape(llm.generate("Hi", logprobs=2, **options)[0].logprobs, COMPLETION_LOGPROBS)
    assert_shape(llm.chat(QUESTION, logprobs=True, top_logprobs=2, **options)[0].logprobs, CHAT_LOGPROBS)


def test_a_result_has_a_structured_answer_or_thought_or_calls(llm, token_id):
    (answer,) = llm.generate("Hi", structured_outputs={"json": SCHEMA}, max_tokens=200, temperature=0)
    assert (json.loads(answer.text), answer.finish_reason, answer.tool_calls) == (ANSWER, "stop", [])

    thinking = llm.chat(QUESTION, chat_template_kwargs={"think": True}, **repeating(token_id("a")))
    assert_shape(attributes(thinking), [RESULT | {"text": "", "reasoning": "aaa"}])

    calling = llm.chat(QUESTION, logprobs=True, **one_call(token_id))
    call = {"text": "", "finish_reason": "tool_calls", "tool_calls": [TOOL_CALL], "logprobs": dict}
    assert_shape(attributes(calling), [RESULT | call])
    assert "".join(one["token"] for one in calling[0].logprobs["content"]).startswith("<|tool_call|>")


def test_threads_may_share_it(llm, token_id):
    with ThreadPoolExecutor(4) as threads:
        texts = threads.map(lambda letter: llm.generate("Hi", **repeating(token_id(letter)))[0].text, "abcd")
    assert list(texts) == ["aaa", "bbb", "ccc", "ddd"]


@pytest.mark.parametrize(
    ("kind", "method", "given", "options"),
    [
        (TypeError, "generate", "Hi", {"no_such_option": 1}),
        (TypeError, "chat", QUESTION, {"no_such_option": 1}),
        (TypeError, "generate", "Hi", {"stop": object()}),
        (ValueError, "generate", "Hi", {"temperature": -1}),
        (ValueError, "generate", ["Hi", "x" * 700], {}),
        (ValueError, "generate", [10**6], {}),
        (ValueError, "generate", "Hi", {"guided_regex": "("}),
        (ValueError, "chat", [{"role": "eel"}], {}),
    ],
)
def test_bad_input_raises_its_kind_of_error_and_leaves_it_usable(llm, token_id, kind, method, given, options):
    with pytest.raises(kind):
        getattr(llm, method)(given, **options)
    assert llm.generate("Hi", **repeating(token_id("a")))[0].text == "aaa"


def test_once_closed_it_raises_a_runtime_error_and_may_be_closed_again(llm):
    """It closes the shared LLM, so it comes last."""
    llm.close()
    with pytest.raises(RuntimeError):
        llm.generate("Hi")
    with pytest.raises(RuntimeError):
        llm.chat(QUESTION)
    llm.close()
