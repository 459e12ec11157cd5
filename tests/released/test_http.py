"""The release's routes, request fields, replies and metrics, from a server that is given its flags."""

import contextlib
import http.client
import json
import re
import time

import httpx
import pytest

from tests.released.chats import ANSWER, EOS, QUESTION, SCHEMA, TEMPLATE, TOOLS, one_call, repeating
from tests.released.command import serving
from tests.released.shapes import (
    ABSENT,
    CHAT_LOGPROBS,
    COMPLETION_LOGPROBS,
    TOOL_CALL,
    USAGE,
    assert_shape,
    error,
    events,
)

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
INPUT = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": QUESTION}}
both_routes = pytest.mark.parametrize("route", INPUT)
ORIGIN = "https://app.example"

HEAD = {"id": str, "created": int, "model": "fish"}
CHOICE = {"index": int, "logprobs": None, "finish_reason": "length"}
MESSAGE = {"role": "assistant", "content": str, "reasoning": ABSENT, "reasoning_content": ABSENT, "tool_calls": ABSENT}
LATER_DELTA = MESSAGE | {"role": ABSENT}

# The release refused these fields, except with these values, which ask for nothing.
HARMLESS = {
    "functions": [],
    "function_call": "none",
    "suffix": "",
    "modalities": ["text"],
    "reasoning_effort": "none",
    "verbosity": "medium",
    "store": False,
    "use_beam_search": False,
    "logits_processors": [],
    "logprob_token_ids": [],
    "bad_words": [],
    "include_stop_str_in_output": False,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "documents": [],
    "best_of": 1,
    "echo": False,
    "tools": [],
    "tool_choice": "none",
    "add_generation_prompt": True,
    "continue_final_message": False,
    "response_format": {"type": "text"},
    "structured_outputs": {"disable_any_whitespace": False, "disable_additional_properties": False},
}
NULLABLE = """
    model stream stream_options n max_tokens max_completion_tokens min_tokens temperature top_k top_p min_p
    repetition_penalty presence_penalty frequency_penalty seed logit_bias stop stop_token_ids ignore_eos
    skip_special_tokens add_special_tokens cache_salt guided_json guided_regex guided_choice logprobs top_logprobs
    chat_template_kwargs parallel_tool_calls include_reasoning audio web_search_options moderation guided_grammar
    guided_whitespace_pattern structural_tag thinking_token_budget allowed_token_ids repetition_detection
    prompt_logprobs prompt_embeds truncate_prompt_tokens chat_template
"""

# Each metric's type, and its labels beside `model_name`.
METRICS = {
    "vllm:num_requests_running": ("gauge",),
    "vllm:num_requests_waiting": ("gauge",),
    "vllm:kv_cache_usage_perc": ("gauge",),
    "vllm:cache_config_info": ("gauge", "block_size", "num_gpu_blocks", "cache_dtype"),
    "vllm:prompt_tokens_total": ("counter",),
    "vllm:generation_tokens_total": ("counter",),
    "vllm:prefix_cache_queries_total": ("counter",),
    "vllm:prefix_cache_hits_total": ("counter",),
    "vllm:num_preemptions_total": ("counter",),
    "vllm:request_success_total": ("counter", "finished_reason"),
    "vllm:time_to_first_token_seconds_bucket": ("histogram", "le"),
    "vllm:time_to_first_token_seconds_count": ("histogram",),
    "vllm:time_to_first_token_seconds_sum": ("histogram",),
    "vllm:inter_token_latency_seconds_bucket": ("histogram", "le"),
    "vllm:inter_token_latency_seconds_count": ("histogram",),
    "vllm:inter_token_latency_seconds_sum": ("histogram",),
    "vllm:e2e_request_latency_seconds_bucket": ("histogram", "le"),
    "vllm:e2e_request_latency_seconds_count": ("histogram",),
    "vllm:e2e_request_latency_seconds_sum": ("histogram",),
    "aquaserve:kv_cache_bytes": ("gauge",),
    "aquaserve:kv_cache_bits_per_value": ("gauge",),
    "aquaserve:kv_pages": ("gauge", "form", "tier"),
    "aquaserve:kv_bytes": ("gauge", "form", "tier"),
    "aquaserve:kv_rebuilds_total": ("counter",),
    "aquaserve:kv_loss_kl": ("gauge", "path", "context"),
    "aquaserve:kv_loss_perplexity_rise": ("gauge", "path", "context"),
    "aquaserve:expert_tokens_total": ("counter", "layer", "expert"),
}
BUCKETS = """
    0.001 0.0015 0.0025 0.004 0.006 0.01 0.015 0.025 0.04 0.06 0.1 0.15 0.25 0.4 0.6
    1.0 1.5 2.5 4.0 6.0 10.0 15.0 25.0 40.0 60.0 100.0 150.0 250.0 400.0 600.0 +Inf
"""


@pytest.fixture(scope="module")
def server(model, bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "chat.jinja").write_text(TEMPLATE)
    flags = f"""
        --host 127.0.0.1 --port 0 --served-model-name fish org/cod --api-key one two --revision main --dtype float32
        --kernels cpu --hf-overrides {{"max_position_embeddings":2048}} --max_model_len 2k --max-num-seqs 16
        --max-num-batched-tokens 1K --gpu-memory-utilization 0.5 --enforce-eager --drain-seconds 5 --stall-seconds 100
        --allowed-origins {ORIGIN},https://other.example --allowed-methods GET,POST --allowed-headers authorization
        --allow-credentials --tool-call-parser hermes --reasoning-parser qwen3 --enable-prefix-caching
        --kv-cache adaptive --kv-method fisher --kv-bits 4 --kv-max-loss 5% --kv-cache-memory-bytes 32M
        --kv-host-memory-bytes 8M --kv-cache-dir-bytes 8MiB
        --enable-auto-tool-choice --trust-remote-code --block-size 16 -tp 1 --no-enable-lora
    """
    files = "--chat-template", folder / "chat.jinja", "--kv-bundle", bundle, "--kv-cache-dir", folder / "pages"
    with serving(model, *flags.split(), *files, key="one") as server:
        yield server


def ask(server, route, **fields):
    return server.post(route, **INPUT[route] | fields)


def text_of(choice):
    return choice["text"] if "text" in choice else choice["message"]["content"]


def answer(server, route, **fields):
    """The one choice's text and reason to finish."""
    (choice,) = ask(server, route, **fields)["choices"]
    return text_of(choice), choice["finish_reason"]


def stream(server, route, **fields):
    response = server.http.post(route, json=INPUT[route] | fields | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    return events(response.text.split("\n"))


def rendered(server, **chat):
    return server.post("/detokenize", tokens=server.post("/tokenize", **chat)["tokens"])["prompt"]


def test_a_completion_has_its_keys_and_sixteen_tokens_by_default(server, token_id):
    reply = server.post(COMPLETIONS, model="org/cod", prompt="Hi", logit_bias={token_id("a"): 100})
    choice = CHOICE | {"index": 0, "text": "a" * 16}
    usage = USAGE | {"prompt_tokens": 3, "completion_tokens": 16, "total_tokens": 19}
    assert_shape(reply, HEAD | {"object": "text_completion", "choices": [choice], "usage": usage})
    assert reply["id"].startswith("cmpl-")


def test_a_chat_has_its_keys_and_runs_to_the_end_of_the_context_by_default(server, token_id):
    messages = [{"role": "user", "content": "x" * 1980}]
    reply = server.post(CHAT, model="fish", messages=messages, logit_bias={token_id("a"): 100})
    choice = CHOICE | {"index": 0, "message": MESSAGE | {"content": "a" * 10}}
    usage = USAGE | {"total_tokens": 2000}
    assert_shape(reply, HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage})
    assert reply["id"].startswith("chatcmpl-")


def test_a_streamed_completion_has_a_chunk_for_each_token(server, token_id):
    chunks = stream(server, COMPLETIONS, logprobs=1, **repeating(token_id("a")))
    for chunk, reason in zip(chunks, (None, None, "length"), strict=True):
        choice = CHOICE | {"text": "a", "logprobs": COMPLETION_LOGPROBS, "finish_reason": reason}
        assert_shape(chunk, HEAD | {"object": "text_completion", "choices": [choice], "usage": ABSENT})


def test_a_streamed_chat_has_the_role_in_its_first_chunk_only(server, token_id):
    chunks = stream(server, CHAT, **repeating(token_id("a")))
    for chunk, delta, reason in zip(chunks, (MESSAGE, LATER_DELTA, LATER_DELTA), (None, None, "length"), strict=True):
        choice = CHOICE | {"delta": delta | {"content": "a"}, "finish_reason": reason}
        assert_shape(chunk, HEAD | {"object": "chat.completion.chunk", "choices": [choice], "usage": ABSENT})


@both_routes
@pytest.mark.parametrize(("continuous", "usage"), [(False, None), (True, USAGE)])
def test_a_stream_that_includes_usage_ends_with_a_chunk_of_it(server, token_id, route, continuous, usage):
    options = {"include_usage": True, "continuous_usage_stats": continuous}
    *chunks, last = stream(server, route, stream_options=options, **repeating(token_id("a")))
    assert_shape(chunks, [HEAD | {"object": str, "choices": list, "usage": usage}])
    assert_shape(last, HEAD | {"object": str, "choices": list, "usage": USAGE | {"completion_tokens": 3}})
    assert last["choices"] == []


def test_a_prompt_is_text_or_ids_or_a_list_of_either(server, token_id):
    def echoed(prompt, **fields):
        reply = server.post(COMPLETIONS, prompt=prompt, echo=True, max_tokens=0, **fields)
        assert [choice["index"] for choice in reply["choices"]] == list(range(len(reply["choices"])))
        return [choice["text"] for choice in reply["choices"]], reply["usage"]["prompt_tokens"]

    a, b = token_id("a"), token_id("b")
    assert echoed("ab") == (["ab"], 3)
    assert echoed("ab", add_special_tokens=False) == echoed([a, b]) == (["ab"], 2)
    assert echoed(["a", "b"], n=2, best_of=2) == (["a", "a", "b", "b"], 4)
    assert echoed([[a], [b, a]]) == (["a", "ba"], 3)


def test_an_echoed_prompt_is_scored_from_its_second_token(server):
    (choice,) = server.post(COMPLETIONS, prompt="a日", echo=True, logprobs=20, max_tokens=0)["choices"]
    scores = choice["logprobs"]
    assert scores["tokens"] == ["<s>", "a", r"bytes:\xe6", r"bytes:\x97", r"bytes:\xa5"]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert_shape({key: scores[key][1:] for key in COMPLETION_LOGPROBS}, COMPLETION_LOGPROBS)
    assert scores["top_logprobs"][1]["a"] == scores["token_logprobs"][1] < 0
    assert len(scores["top_logprobs"][1]) in (20, 21)
    assert scores["text_offset"][:3] == [0, 0, 1]


def test_a_chat_scores_each_token_with_its_alternatives(server, token_id):
    fields = {"logprobs": True, "top_logprobs": 20, **repeating(token_id("a"))}
    whole = ask(server, CHAT, **fields)["choices"][0]["logprobs"]
    assert_shape(
        [whole, *(chunk["choices"][0]["logprobs"] for chunk in stream(server, CHAT, **fields))], [CHAT_LOGPROBS]
    )
    found = [(one["token"], one["bytes"], len(one["top_logprobs"])) for one in whole["content"]]
    assert found == [("a", [97], 20)] * 3


@both_routes
def test_the_fields_that_end_a_reply_end_it(server, token_id, route):
    a, ends = repeating(token_id("a"), 4), repeating(EOS, 4)
    assert answer(server, route, **a, max_completion_tokens=2) == ("aa", "length")
    assert answer(server, route, max_tokens=0) == ("", "length")
    assert answer(server, route, **a, stop="aa") == answer(server, route, **a, stop=["b", "aa"]) == ("", "stop")
    assert answer(server, route, **a, stop_token_ids=[token_id("a")]) == answer(server, route, **ends) == ("", "stop")
    assert answer(server, route, **ends, ignore_eos=True) == ("", "length")
    assert answer(server, route, **ends, ignore_eos=True, skip_special_tokens=False) == ("</s>" * 4, "length")
    assert ask(server, route, **ends, min_tokens=2)["usage"]["completion_tokens"] == 3


@both_routes
def test_the_fields_that_narrow_sampling_make_it_greedy(server, route):
    def sample(**fields):
        return answer(server, route, max_tokens=12, ignore_eos=True, **{"seed": 1} | fields)

    assert sample(temperature=0) == sample(top_k=1) == sample(top_p=1e-6) == sample(min_p=1) != sample()
    assert sample() == sample(temperature=1, top_k=-1, top_p=1, min_p=0) == sample(top_k=0) != sample(seed=2)


@both_routes
@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}], ids=str
)
def test_each_penalty_can_favour_repetition(server, route, penalty):
    def distinct(**fields):
        choices = ask(server, route, max_tokens=40, ignore_eos=True, seed=0, top_k=20, n=2, **fields)["choices"]
        return sum(len(set(text_of(choice))) for choice in choices)

    assert distinct(**penalty) < distinct()


@both_routes
def test_nulls_unknown_fields_and_values_that_ask_for_nothing_change_nothing(server, token_id, route):
    nulls = dict.fromkeys([*NULLABLE.split(), *HARMLESS])
    others = {"function_call": "auto", "tool_choice": "auto", "add_special_tokens": False, "logprobs": False}
    for fields in (nulls, HARMLESS, others, {"user": "me", "no_such_field": 1}):
        assert answer(server, route, **fields | repeating(token_id("a"))) == ("aaa", "length")


@both_routes
def test_a_request_may_reach_the_limits(server, route):
    stops = [f"{i:01024}" for i in range(64)]
    fields = {"n": 128, "stop": stops, "stop_token_ids": [0] * 1024, "cache_salt": "s" * 1024, "seed": 2**64 - 1}
    assert len(ask(server, route, max_tokens=1, unknown="x" * (7 << 20), **fields)["choices"]) == 128


@both_routes
@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
        {"structured_outputs": {"regex": re.escape(json.dumps(ANSWER))}},
        {"structured_outputs": {"choice": [json.dumps(ANSWER)]}},
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"guided_regex": re.escape(json.dumps(ANSWER))},
        {"guided_choice": [json.dumps(ANSWER)]},
    ],
)
def test_each_way_to_ask_for_structured_output_is_enforced(server, token_id, route, fields):
    text, reason = answer(
        server, route, max_tokens=200, temperature=0, logit_bias={token_id("<think>"): -100}, **fields
    )
    assert (json.loads(text), reason) == (ANSWER, "stop")


@both_routes
@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_a_reply_can_be_held_to_any_json_object(server, token_id, route, fields):
    assert answer(server, route, logit_bias={token_id("}"): 100, token_id("{"): 50}, **fields) == ("{}", "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tool_choice": {"type": "function", "function": {"name": "catch"}}, "logit_bias": {}},
        {"parallel_tool_calls": False, "logit_bias": {EOS: -100}},
    ],
)
def test_a_tool_call_has_its_keys_and_no_content(server, token_id, fields):
    fields = one_call(token_id) | fields
    fields["logit_bias"] = fields["logit_bias"] | {token_id("<think>"): -100}
    (choice,) = ask(server, CHAT, logprobs=True, **fields)["choices"]
    message = MESSAGE | {"content": None, "tool_calls": [TOOL_CALL | {"index": ABSENT}]}
    assert_shape(choice, CHOICE | {"message": message, "logprobs": dict, "finish_reason": "tool_calls"})
    assert [json.loads(call["function"]["arguments"]) for call in choice["message"]["tool_calls"]] == [ANSWER]
    assert "".join(one["token"] for one in choice["logprobs"]["content"]).startswith("<tool_call>")


def test_a_streamed_tool_call_is_named_once_and_then_has_only_arguments(server, token_id):
    choices = [chunk["choices"][0] for chunk in stream(server, CHAT, **one_call(token_id))]
    deltas = [choice["delta"] for choice in choices if "tool_calls" in choice["delta"]]
    later = {"index": 0, "id": ABSENT, "type": ABSENT, "function": {"name": ABSENT, "arguments": str}}
    assert_shape(deltas[0], LATER_DELTA | {"content": None, "tool_calls": [TOOL_CALL | {"index": 0}]})
    assert_shape(deltas[1:], [LATER_DELTA | {"content": None, "tool_calls": [later]}])
    assert json.loads("".join(delta["tool_calls"][0]["function"]["arguments"] for delta in deltas)) == ANSWER
    assert choices[-1]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_reply_may_be_text_unless_a_call_is_required(server, token_id, choice, strict):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": strict}}]
    assert answer(server, CHAT, tools=tools, tool_choice=choice, **repeating(token_id("a"))) == ("aaa", "length")
    assert "Fishes." in rendered(server, messages=QUESTION, tools=tools, tool_choice=choice)


def test_thought_comes_under_both_of_its_names_unless_it_is_declined(server, token_id):
    fields = {"chat_template_kwargs": {"think": True}, **repeating(token_id("a"), 1)}
    thought = MESSAGE | {"content": None, "reasoning": "a", "reasoning_content": "a"}
    assert_shape(stream(server, CHAT, **fields)[0]["choices"][0]["delta"], thought)
    for more, message in (
        ({}, thought),
        ({"include_reasoning": False}, MESSAGE | {"content": ""}),
        ({"reasoning_effort": "none"}, MESSAGE | {"content": "a"}),
    ):
        assert_shape(ask(server, CHAT, **fields, **more)["choices"][0]["message"], message)


def test_every_role_and_field_of_a_message_reaches_the_template(server):
    call = {"id": "7", "type": "function", "function": {"name": "catch", "arguments": json.dumps(ANSWER)}}
    messages = [
        {"role": "system", "content": "a"},
        {"role": "developer", "content": "b"},
        {"role": "user", "name": "Al", "content": [{"type": "text", "text": "c"}, {"type": "text", "text": "d"}]},
        {"role": "assistant", "content": "f", "reasoning": "e"},
        {"role": "assistant", "content": "h", "reasoning_content": "g"},
        {"role": "assistant", "content": None, "tool_calls": [call], "function_call": None, "audio": None},
        {"role": "tool", "content": "caught", "tool_call_id": "7"},
    ]
    prompt = rendered(server, messages=messages)
    assert re.fullmatch(
        r"system:a;system:b;userAl:c\nd;assistant:ef;assistant:gh;.*catch.*cod.*caught.*bot:", prompt, re.S
    )
    assert server.post(CHAT, messages=messages, max_tokens=1)["usage"]["prompt_tokens"] == len(prompt)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "user:Hi;bot:"),
        ({"add_generation_prompt": False}, "user:Hi;"),
        ({"continue_final_message": True}, "user:Hi"),
    ],
)
def test_a_chat_can_leave_the_next_turn_unopened_or_continue_the_last(server, fields, prompt):
    assert rendered(server, messages=QUESTION, **fields) == prompt
    assert ask(server, CHAT, max_tokens=1, **fields)["usage"]["prompt_tokens"] == len(prompt)


@both_routes
def test_only_requests_with_the_same_salt_share_a_cached_prefix(server, route):
    long = {COMPLETIONS: {"prompt": "y" * 300}, CHAT: {"messages": [{"role": "user", "content": "y" * 300}]}}[route]
    usages = [ask(server, route, max_tokens=1, cache_salt=salt, **long)["usage"] for salt in "aab"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 256, 0]


@both_routes
def test_a_reply_carries_its_id_or_the_clients_in_a_header(server, route):
    body = INPUT[route] | {"max_tokens": 1}
    response = server.http.post(route, json=body)
    assert response.headers["x-request-id"] == response.json()["id"]
    assert server.http.post(route, json=body, headers={"X-Request-Id": "a b"}).headers["x-request-id"] == "a%20b"


def test_a_body_needs_no_content_type_and_may_have_a_lone_surrogate(server):
    response = server.http.post(COMPLETIONS, content=rb'{"prompt": "a\ud83d", "echo": true, "max_tokens": 0}')
    assert response.json()["choices"][0]["text"] == "a\ufffd"


def test_the_models_are_listed_under_each_name(server, model):
    card = {"id": str, "object": "model", "created": int, "owned_by": "aquaserve", "root": str(model)}
    listing = server.http.get("/v1/models").json()
    assert_shape(listing, {"object": "list", "data": [card | {"max_model_len": 2000}]})
    assert [server.http.get(f"/v1/models/{name}").json() for name in ("fish", "org/cod")] == listing["data"]
    assert server.http.get("/v1/models/").json() == listing


def test_the_tokenizers_routes_have_their_keys(server, token_id):
    plain = server.post("/tokenize", model="fish", prompt="ab")
    assert_shape(plain, {"count": 3, "max_model_len": 2000, "tokens": [int], "token_strs": None})
    assert plain["tokens"] == [1, token_id("a"), token_id("b")]
    spelled = server.post("/tokenize", prompt="ab", add_special_tokens=False, return_token_strs=True)
    assert spelled["token_strs"] == ["a", "b"]
    assert_shape(server.post("/detokenize", model="fish", tokens=plain["tokens"]), {"prompt": "<s>ab"})
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None, "unk_token": None}
    info = {"tokenizer_class": str, **special, "model_max_length": 2000, "chat_template": TEMPLATE}
    assert_shape(server.http.get("/tokenizer_info").json(), info)


def test_the_openapi_document_describes_the_routes(server):
    document = server.http.get("/openapi.json").json()
    assert document["openapi"].startswith("3.")
    posts = {path for path, methods in document["paths"].items() if "post" in methods}
    gets = {path for path, methods in document["paths"].items() if "get" in methods}
    assert posts >= {COMPLETIONS, CHAT, "/tokenize", "/detokenize"}
    assert gets >= {"/v1/models", "/v1/models/{id}", "/tokenizer_info", "/health", "/metrics"}


def test_the_page_the_probe_and_the_metrics_need_no_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        page, health, metrics = map(stranger.get, ("/", "/health", "/metrics"))
        assert [one.status_code for one in (page, health, stranger.head("/health"), metrics)] == [200] * 4
    assert page.headers["content-type"].startswith("text/html")
    assert metrics.headers["content-type"].startswith("text/plain")


@pytest.mark.parametrize(
    "line",
    [
        *(f"POST {route}" for route in (COMPLETIONS, CHAT, "/tokenize", "/detokenize")),
        *(f"GET {route}" for route in ("/v1/models", "/v1/models/fish", "/tokenizer_info", "/openapi.json")),
    ],
)
def test_every_other_route_needs_one_of_the_keys(server, line):
    refused, admitted = (
        server.http.request(*line.split(), headers={"Authorization": f"Bearer {key}"}) for key in ("three", "two")
    )
    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
    assert_shape(refused.json(), error(code="invalid_api_key"))
    assert admitted.status_code in (200, 400)


def test_a_listed_web_page_may_send_the_listed_methods_and_headers(server):
    def preflight(origin=ORIGIN, method="POST", header="authorization"):
        asked = {"Origin": origin, "Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
        return server.http.options(CHAT, headers=asked)

    allowed = preflight()
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert allowed.headers["access-control-allow-credentials"] == "true"
    others = preflight(origin="https://third.example"), preflight(method="PUT"), preflight(header="x-other")
    assert [one.status_code for one in others] == [400] * 3
    exposed = server.http.get("/v1/models", headers={"Origin": ORIGIN}).headers["access-control-expose-headers"]
    assert {"x-request-id", "retry-after"} <= set(exposed.lower().split(", "))


@pytest.mark.parametrize(
    ("line", "body", "status", "shape"),
    [
        ("POST /v1/completions", {"prompt": "a", "model": "eel"}, 404, error(param="model", code="model_not_found")),
        ("GET /v1/models/eel", None, 404, error(param="model", code="model_not_found")),
        ("POST /v1/completions", {}, 400, error(param="prompt")),
        ("POST /v1/completions", [], 400, error()),
        ("POST /v1/completions", {"prompt": "a", "temperature": -1}, 400, error(param="temperature")),
        ("POST /v1/completions", {"prompt": "a", "guided_regex": "("}, 400, error(param="guided_regex")),
        ("POST /v1/completions", {"prompt": "a" * 3000}, 400, error(param="prompt", code="context_length_exceeded")),
        (
            "POST /v1/chat/completions",
            {"messages": QUESTION, "max_tokens": 3000},
            400,
            error(param="max_tokens", code="context_length_exceeded"),
        ),
        ("POST /v1/chat/completions", {"messages": [{"role": "eel"}]}, 400, error(param="messages[0].role")),
        ("POST /tokenize", {}, 400, error(param="prompt")),
        ("POST /detokenize", {"tokens": [-1]}, 400, error(param="tokens")),
        ("GET /no/such/route", None, 404, error()),
        ("GET /v1/completions", None, 405, error()),
    ],
)
def test_an_error_has_its_status_and_keys(server, line, body, status, shape):
    response = server.http.request(*line.split(), json=body)
    assert response.status_code == status
    assert_shape(response.json(), shape)


def test_a_body_that_is_too_large_gets_413(server):
    response = server.http.post(COMPLETIONS, content=b" " * (9 << 20))
    assert response.status_code == 413
    assert_shape(response.json(), error())


def test_every_metric_has_its_type_and_labels(server):
    ask(server, COMPLETIONS, prompt="z" * 300, max_tokens=2)
    found = {sample.name: (family.type, sample.labels) for family in server.metrics() for sample in family.samples}
    for name, (kind, *labels) in METRICS.items():
        assert found[name][0] == kind, name
        assert_shape(found[name][1], {"model_name": "fish", **dict.fromkeys(labels, str)}, name)


def test_the_labels_have_their_values(server):
    def values(name, *labels):
        return {" ".join(sample.labels[label] for label in labels) for sample in server.samples(name)}

    ask(server, COMPLETIONS, prompt="z" * 300, max_tokens=2)
    assert values("vllm:request_success_total", "finished_reason") >= {"stop", "length", "abort", "error"}
    assert values("vllm:cache_config_info", "cache_dtype") == {"adaptive"}
    for name in ("aquaserve:kv_pages", "aquaserve:kv_bytes"):
        held = {"exact device", "hot device", "record device", "record host", "record disk"}
        assert values(name, "form", "tier") >= held
    for name in ("aquaserve:kv_loss_kl", "aquaserve:kv_loss_perplexity_rise"):
        assert values(name, "path", "context") >= {"record 1024", "hot 1024", "rebuilt 1024"}
    assert values("aquaserve:expert_tokens_total", "layer", "expert") == {f"{i} {j}" for i in "01" for j in "0123"}
    for name in METRICS:
        if name.endswith("_bucket"):
            assert values(name, "le") >= set(BUCKETS.split())


def test_the_metrics_count_what_a_request_did(server, token_id):
    expected = {
        "vllm:prompt_tokens_total": 600,
        "vllm:generation_tokens_total": 6,
        "vllm:prefix_cache_queries_total": 600,
        "vllm:prefix_cache_hits_total": 256,
        "vllm:request_success_total": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_count": 2,
    }
    before = {name: server.total(name) for name in expected}
    for _ in range(2):
        ask(server, COMPLETIONS, prompt="w" * 299, **repeating(token_id("a")))
    assert {name: server.total(name) - before[name] for name in expected} == expected
    assert 30 << 20 < server.total("aquaserve:kv_cache_bytes") <= 32 << 20


def test_a_full_queue_gets_429_and_empties_when_its_clients_leave(server):
    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def unfinished():
        return server.total("vllm:num_requests_running") + server.total("vllm:num_requests_waiting")

    body = {"prompt": ["a"] * 8, "n": 128, "max_tokens": 1990, "ignore_eos": True}
    with contextlib.ExitStack() as clients:
        for _ in range(4):  # no reply is awaited, since most of them wait in the queue
            client = http.client.HTTPConnection(server.url.removeprefix("http://"))
            clients.callback(client.close)
            client.request("POST", COMPLETIONS, json.dumps(body), {"Authorization": "Bearer one"})
        wait_until(lambda: unfinished() > 3500)
        wait_until(lambda: server.total("vllm:num_requests_running"))  # all count as waiting until a step has ended
        refused = server.http.post(COMPLETIONS, json=body | {"max_tokens": 1})
        assert 0 < server.total("vllm:num_requests_running") <= 16
    assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 0
    assert_shape(refused.json(), error("rate_limit_error", code="rate_limit_exceeded"))
    wait_until(lambda: unfinished() == 0)
    assert server.total("vllm:request_success_total", finished_reason="abort") > 3500
