"""What clients get. The scripted engine says its prompt back, so a chat's answer shows how the chat was rendered."""

import asyncio
import json
import logging
from functools import partial

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.live_server import NAME, eventually
from tests.server.scripted_engine import INFO, SLOW

TEXT = "the naïve fox 語🙂 jumps\u2028\x85\0\r\n over"


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, done = (line for line in response.text.splitlines() if line)
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def test_the_model_is_listed_and_found_by_an_id_with_a_slash(server):
    (model,) = server.client.models.list()
    assert (model.id, model.root, model.max_model_len) == (NAME, "/models/tiny", INFO.max_model_len)
    assert server.client.models.retrieve(NAME) == model
    assert server.http.get(f"/v1/models/{NAME}").json()["id"] == NAME
    with pytest.raises(openai.NotFoundError, match=NAME):
        server.client.models.retrieve("acme/other")


def test_a_completion_has_its_text_its_reason_and_its_usage(server):
    answer = server.complete(TEXT, max_tokens=100)
    Completion.model_validate(answer.to_dict())
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.model) == (TEXT, "stop", NAME)
    usage = answer.usage
    assert (usage.completion_tokens, usage.total_tokens) == (usage.prompt_tokens + 1, 2 * usage.prompt_tokens + 1)
    assert usage.prompt_tokens_details.cached_tokens == 0


def test_a_chat_renders_text_parts_names_variables_and_the_developer_role(server):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two</s>"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "user", "name": "Ann", "content": "hi"},
    ]
    answer = server.chat(messages, extra_body={"chat_template_kwargs": {"mood": "glad"}})
    ChatCompletion.model_validate(answer.to_dict())
    message = answer.choices[0].message
    assert (message.role, message.content) == (
        "assistant",
        "system: one\ntwo</s>\nassistant: \nuser Ann: hi\n(glad)assistant:",
    )


@pytest.mark.parametrize("fields", [{}, {"stop": ["🙂 j", "zz"]}, {"stop": "over!"}, {"max_tokens": 9}, {"echo": True}])
def test_a_streamed_completion_joins_to_the_unstreamed_one(server, fields):
    fields = {"max_tokens": 100, "logprobs": 2, "n": 2} | fields
    whole = server.complete([TEXT, "the dog"], **fields)
    chunks = [chunk.choices[0] for chunk in server.complete([TEXT, "the dog"], stream=True, **fields)]
    assert len(whole.choices) == 4
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs.to_dict().items():
            assert [value for chunk in own for value in getattr(chunk.logprobs, name)] == values


def test_a_streamed_chat_sends_the_role_with_the_first_token_and_no_usage_unasked(server):
    body = {"messages": [{"role": "user", "content": TEXT}], "stream": True, "skip_special_tokens": False}
    chunks = events(server.http.post("/v1/chat/completions", json=body))
    deltas = [ChatCompletionChunk.model_validate(chunk).choices[0].delta for chunk in chunks]
    assert (deltas[0].role, deltas[0].content) == ("assistant", "<s>")
    assert not any(delta.role for delta in deltas[1:])
    assert "".join(delta.content for delta in deltas) == f"<s><|turn|>user: {TEXT}\n<|turn|>assistant:"
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
    assert not any("usage" in chunk for chunk in chunks)


@pytest.mark.parametrize("continuous", [False, True])
def test_usage_comes_last_with_no_choices_and_in_every_chunk_if_asked(server, continuous):
    options = {"include_usage": True, "continuous_usage_stats": continuous}
    *chunks, last = server.chat("hello", max_tokens=5, stream=True, stream_options=options)
    assert (last.choices, last.usage) == ([], server.chat("hello", max_tokens=5).usage)
    counts = [chunk.usage and chunk.usage.completion_tokens for chunk in chunks]
    assert counts == ([1, 2, 3, 4, 5] if continuous else [None] * 5)


def test_choices_are_numbered_in_prompt_order_and_a_prompt_is_counted_once(server):
    answer = server.complete([[68, 69, 70], [71]], n=2)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(["abc", "abc", "d", "d"]))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 12)
    assert server.complete([68, 69]).choices[0].text == "ab"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_cached_tokens_sum_over_prompts_as_each_ones_first_choice_found_them(server, stream, max_tokens):
    def cached(prompts, salt):
        body = {"prompt": prompts, "n": 3, "max_tokens": max_tokens, "cache_salt": f"{salt} {stream} {max_tokens}"}
        options = {"stream": stream, "stream_options": {"include_usage": True}}
        response = server.http.post("/v1/completions", json=body | options)
        answer = events(response)[-1] if stream else response.json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached([[68] * 5, [69] * 11], "ann") == 0  # though each prompt's later choices hit
    assert cached([[68] * 5, [70] * 7, [69] * 11], "ann") == 4 + 10
    assert cached([[68] * 5], "bob") == 0


def test_a_chat_reports_its_cached_tokens_from_the_first_chunk_on(server):
    fields = {"max_tokens": 3, "extra_body": {"cache_salt": "chat"}}
    prompt_tokens = server.chat("hello", **fields).usage.prompt_tokens
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.chat("hello", stream=True, stream_options=options, **fields)
    assert [chunk.usage.prompt_tokens_details.cached_tokens for chunk in chunks] == [prompt_tokens - 1] * 4


def test_a_stop_string_ends_the_choice_and_frees_the_engine(server):
    answer = server.complete([68, 69, 70], stop="ca", max_tokens=300_000, seed=SLOW, extra_body={"ignore_eos": True})
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens) == (
        "ab",
        "stop",
        5,
    )
    eventually(server.is_idle)


@pytest.mark.parametrize("max_tokens", [0, 1, 30])
def test_echo_scores_every_token_but_the_first(server, max_tokens):
    answer = server.complete("the lazy fox", echo=True, logprobs=1, max_tokens=max_tokens)
    (choice,) = answer.choices
    scores = choice.logprobs
    assert choice.text == "the lazy fox" * (2 if max_tokens == 30 else 1)
    assert len(scores.tokens) == len(scores.token_logprobs) == answer.usage.total_tokens
    assert (scores.tokens[0], scores.token_logprobs[0], scores.top_logprobs[0]) == ("<s>", None, None)
    for token, value, top, offset in list(
        zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, scores.text_offset, strict=True)
    )[1:]:
        assert top == {"": -0.5, token: value}  # the likeliest is beyond the tokenizer's vocabulary
        assert token in ("<s>", "</s>") or choice.text.startswith(token, offset)


def test_echo_scores_an_eos_that_comes_first(server):
    (choice,) = server.complete([2, 2], echo=True, logprobs=0).choices
    assert (choice.text, choice.finish_reason) == ("</s></s>", "stop")
    assert choice.logprobs.token_logprobs == [None, -1.002, -1.002]


def test_chat_logprobs_carry_bytes_that_join_to_the_text(server):
    answer = server.chat("語🙂", logprobs=True, top_logprobs=3)
    entries = answer.choices[0].logprobs.content
    assert len(entries) == answer.usage.completion_tokens
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "<s><|turn|>user: 語🙂\n<|turn|>assistant:</s>"
    for entry in entries:
        assert [top.logprob for top in entry.top_logprobs] == [-0.5, -0.75, entry.logprob]
    assert server.chat("x").choices[0].logprobs is None


def test_nulls_unknown_fields_and_requests_for_nothing_are_accepted(server):
    nulls = dict.fromkeys(["model", "n", "stop", "stream", "seed", "logit_bias", "logprobs", "tools", "suffix", "echo"])
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "best_of": 1, "stop": [""]}
    for extra in (
        nulls,
        idle,
        {"user": "ann", "cache_salt": "s", "novel": {}, "stream_options": {"include_usage": None}},
    ):
        assert server.http.post("/v1/completions", json={"prompt": "ab"} | extra).json()["choices"][0]["text"] == "ab"


def test_a_lone_surrogate_becomes_a_replacement_character(server):
    body = rb'{"prompt": "a\ud83d \ud83d\ude42", "stop": "\udc00!", "max_tokens": 30, "\ud800": 1}'
    assert server.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == "a\ufffd 🙂"


def test_a_client_that_offers_http2_is_answered_in_http1(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    response = server.http.post("/v1/completions", json={"prompt": "ab"}, headers=offer)
    assert response.json()["choices"][0]["text"] == "ab"


def test_a_clients_request_id_is_only_echoed(server):
    def post(**headers):
        return server.http.post("/v1/completions", json={"prompt": "x"}, headers=headers)

    own, theirs = post(), post(**{"X-Request-Id": 'a-1 "<b>'})
    assert own.headers["x-request-id"] == own.json()["id"]
    assert theirs.headers["x-request-id"] == "a-1%20%22%3Cb%3E"
    assert theirs.json()["id"].removeprefix("cmpl-").isalnum()


def test_a_request_logs_one_line_without_its_prompt_or_its_salt(server, caplog):
    with caplog.at_level(logging.INFO, "aquaserve"):
        for _ in range(2):
            answer = server.complete("a secret", max_tokens=3, extra_body={"cache_salt": "secret salt"})
        (line,) = eventually(lambda: [line for line in caplog.messages if answer.id in line])
    tokens = answer.usage.prompt_tokens
    assert f"status=200 prompt_tokens={tokens} cached_tokens={tokens - 1} output_tokens=3 cache=exact" in line
    assert "secret" not in caplog.text


def test_metrics_count_what_was_served_under_vllms_names(server):
    expected = {
        "vllm:prompt_tokens_total": 6,
        "vllm:prefix_cache_queries_total": 6,
        "vllm:prefix_cache_hits_total": 2,
        "vllm:generation_tokens_total": 8,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 6,
        "vllm:e2e_request_latency_seconds_count": 2,
    }
    before = {name: server.metric(name) for name in expected}
    stops = server.metric("vllm:request_success_total", finished_reason="stop")
    routed = server.metric("aquaserve:expert_tokens_total", layer="0", expert="0")
    server.complete([68, 69, 70], n=2, extra_body={"cache_salt": "metrics"})
    assert {name: server.metric(name) - before[name] for name in expected} == expected
    assert server.metric("vllm:request_success_total", finished_reason="stop") == stops + 2
    assert server.metric("aquaserve:expert_tokens_total", layer="0", expert="0") == routed + 8
    assert server.metric("aquaserve:expert_tokens_total", layer="1", expert="1") == 7
    assert server.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="25000") == 1
    assert (server.metric("vllm:kv_cache_usage_perc"), server.metric("vllm:num_preemptions_total")) == (0, 3)
    assert {sample.labels["model_name"] for sample in server.samples()} == {NAME}


def test_metrics_give_the_cache_by_form_and_tier_and_its_loss_by_path_and_context(server):
    def by(name, *labels):
        return {tuple(map(one.labels.get, labels)): one.value for one in server.samples() if one.name == name}

    server.complete("x")
    places = [("hot", "device"), ("record", "device"), ("record", "disk")]
    assert by("aquaserve:kv_pages", "form", "tier") == dict(zip(places, [2, 5, 8], strict=True))
    assert by("aquaserve:kv_bytes", "form", "tier") == dict(zip(places, [900, 1000, 1600], strict=True))
    record, hot = ("record", "2048"), ("hot", "512")
    assert by("aquaserve:kv_loss_kl", "path", "context") == {record: 0.004, hot: 0.001}
    assert by("aquaserve:kv_loss_perplexity_rise", "path", "context") == {record: 0.006, hot: -0.002}
    assert server.metric("aquaserve:kv_rebuilds_total") == 11


def test_the_async_client_lists_completes_and_streams_at_once(server):
    async def ask():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=http) as client:
            chat = partial(client.chat.completions.create, model=NAME, messages=[{"role": "user", "content": TEXT}])
            models, completion, whole, stream = await asyncio.gather(
                client.models.list(), client.completions.create(model=NAME, prompt="abc"), chat(), chat(stream=True)
            )
            assert (models.data[0].id, completion.choices[0].text) == (NAME, "abc")
            assert TEXT in whole.choices[0].message.content
            pieces = [chunk.choices[0].delta.content async for chunk in stream]
            assert "".join(pieces) == whole.choices[0].message.content

    asyncio.run(ask())


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_content_may_be_text_parts_for_every_role(server, role):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert "one\ntwo" in server.chat([{"role": role, "content": parts}]).choices[0].message.content
