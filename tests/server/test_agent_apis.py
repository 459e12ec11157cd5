"""Responses and Messages, through their makers' clients. The engine says back what the last message has in «»."""

import json

import anthropic
import httpx
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from aquaserve.replicas.call import Call
from aquaserve.server.responses.store import ResponseStore
from tests.server.live_server import NAME, LiveServer
from tests.server.scripted_engine import FAILS_LATE, ScriptedEngine
from tests.tokenizer import tiny_tokenizers

# With no «», it says the whole chat back.
TEMPLATE = """{# <tool_call> </think> #}{% set last = messages[-1].content %}
{%- if '«' in last %}{{ last.split('«')[1].split('»')[0] }}{% else %}
{%- for t in tools or [] %}tool {{ t.function.name }};{% endfor %}
{%- for m in messages %}{{ m.role }}:{{ m.reasoning }}|{{ m.content }}
{%- for c in m.tool_calls or [] %}|{{ c.function.name }} {{ c.function.arguments.a }}{% endfor %};{% endfor %}
{%- if enable_thinking %}{{ reasoning_effort }}{% endif %}{% endif %}"""
CALL = '<tool_call>{"name": "NAME", "arguments": {"a": "語"}}</tool_call>'
BUSY = f"«<think>So.</think>Well.{CALL.replace('NAME', 'add')}\n{CALL.replace('NAME', 'sea__fish')}»"
FUNCTION = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}
TOOLS = [
    FUNCTION,
    {"type": "web_search"},
    {"type": "namespace", "name": "sea", "description": "", "tools": [FUNCTION | {"name": "fish"}]},
]
KEY = "secret"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tiny_tokenizers.tagged().save_pretrained(folder := tmp_path_factory.mktemp("tagged"))
    with LiveServer(ScriptedEngine, folder, chat_template=TEMPLATE, api_key=(KEY,)) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(
        base_url=server.url,
        api_key=KEY,
        max_retries=0,
        timeout=60,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


def events(reply):
    found = [
        (head.removeprefix("event: "), json.loads(data.removeprefix("data: ")))
        for head, data in (one.split("\n") for one in reply.text.split("\n\n")[:-1])
    ]
    assert all(name == event["type"] for name, event in found)
    return [event for _, event in found]


def items(response):
    def brief(item):
        return (item.namespace, item.name, item.arguments) if item.type == "function_call" else item.content[0].text

    return [(item.type, brief(item)) for item in response.output]


def test_a_response_has_reasoning_text_and_calls_and_its_stream_builds_the_same(server):
    body = {"model": NAME, "input": BUSY, "tools": TOOLS, "max_output_tokens": 10**9}
    whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
    calls = [("function_call", (space, name, '{"a": "語"}')) for space, name in ((None, "add"), ("sea", "fish"))]
    assert items(whole) == [("reasoning", "So."), ("message", "Well."), *calls]
    assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens) == ("completed", 5)
    with server.client.responses.stream(**body) as stream:
        assert items(stream.get_final_response()) == items(whole)
    streamed = events(server.http.post("/v1/responses", json=body | {"stream": True}))
    typed = list(map(TypeAdapter(ResponseStreamEvent).validate_python, streamed))
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    done = [event["item"] for event in streamed if event["type"] == "response.output_item.done"]
    assert done == streamed[-1]["response"]["output"]
    assert "".join(event.get("delta", "") for event in streamed) == "So.Well." + '{"a": "語"}' * 2


def test_items_sent_back_referred_to_or_stored_make_the_same_chat(server):
    def create(**body):
        return server.client.responses.create(model=NAME, tools=TOOLS, **body)

    asked = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Also."}]},
        {"role": "user", "content": BUSY},
    ]
    first = create(input=asked, instructions="Forgotten.")
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "Done."} for item in first.output[2:]
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    sent = [item.model_dump() for item in first.output] + [{"type": "web_search_call", "action": {}, "output": 5}]
    bodies = [{"input": asked + own + results} for own in (references, sent)]
    for body in (*bodies, {"input": results, "previous_response_id": first.id}):
        said = create(instructions="Rules.", **body).output_text
        assert said.startswith("tool add;tool sea__fish;system:|Rules.\n\nAlso.;user:")
        assert said.endswith("»;assistant:So.|Well.|add 語|sea__fish 語;tool:|Done.;tool:|Done.;")
    with pytest.raises(openai.BadRequestError, match="not stored"):
        create(input="a", previous_response_id=create(input="a", store=False).id)


def test_the_store_is_bounded_and_keeps_what_was_used_last():
    store, entry = ResponseStore(3 * 2100), [{"text": "x" * 1000}]
    for id in "abc":
        store.put(id, entry)
    assert store.get("a") == entry
    store.put("d", entry)
    assert [id in store for id in "abcd"] == [True, False, True, True]


def test_a_response_at_its_cap_is_incomplete(server):
    response = server.client.responses.create(model=NAME, input="«abcdef»", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason, response.output_text) == (
        "incomplete",
        "max_output_tokens",
        "ab",
    )


def blocks(message):
    return [
        (one.type, getattr(one, "text", None) or getattr(one, "thinking", None) or one.input) for one in message.content
    ]


def test_a_message_has_thinking_text_and_calls_and_its_stream_builds_the_same(server, claude):
    tools = [{"name": "add", "input_schema": {"type": "object"}}, {"type": "web_search_20250305", "name": "web_search"}]
    asked = [{"role": "user", "content": BUSY}]
    body = {"model": NAME, "max_tokens": 10**6, "messages": asked, "tools": tools, "thinking": {"type": "adaptive"}}
    whole = anthropic.types.Message.model_validate(server.http.post("/v1/messages?beta=true", json=body).json())
    assert blocks(whole) == [("thinking", "So."), ("text", "Well."), *[("tool_use", {"a": "語"})] * 2]
    with claude.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    assert (blocks(streamed), streamed.stop_reason, streamed.usage) == (blocks(whole), "tool_use", whole.usage)
    counted = claude.messages.count_tokens(model=NAME, messages=asked, tools=tools)
    assert counted.input_tokens == whole.usage.input_tokens
    assert blocks(claude.messages.create(**body | {"thinking": {"type": "disabled"}}))[0] == ("text", "Well.")

    results = [
        {"type": "tool_result", "tool_use_id": "x", "content": [{"type": "text", "text": "No."}], "is_error": True}
    ]
    later = [
        {"role": "assistant", "content": whole.content[:3]},
        {"role": "user", "content": [*results, {"type": "text", "text": "On."}]},
    ]
    system = [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
        for text in ("x-anthropic-billing-header: 1", "Rules.")
    ]
    messages = [{"role": "user", "content": "Hi."}, *later, {"role": "system", "content": "Late."}]
    said = claude.messages.create(**body | {"messages": messages}, system=system, output_config={"effort": "max"})
    assert (
        said.content[0].text
        == "tool add;system:|Rules.;user:|Hi.;assistant:So.|Well.|add 語;tool:|Error: No.;user:|On.;system:|Late.;high"
    )


def test_a_message_says_why_it_stopped_and_what_was_cached(claude):
    def create(**body):
        return claude.messages.create(
            model=NAME, messages=[{"role": "user", "content": "«abcdef»"}], **{"max_tokens": 99} | body
        )

    assert [create().stop_reason, create(max_tokens=2).stop_reason] == ["end_turn", "max_tokens"]
    stopped = create(stop_sequences=["x", "cd"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("ab", "stop_sequence", "cd")
    cold, warm = (create(extra_body={"cache_salt": "s"}).usage for _ in range(2))
    assert (warm.input_tokens, warm.cache_read_input_tokens) == (1, cold.input_tokens - 1)


def test_errors_are_in_each_apis_own_shape_also_within_a_stream(server, claude):
    user, late = (
        [{"role": "user", "content": "«" + "ab" * 40 + "»"}],
        {"extra_body": {"seed": FAILS_LATE}, "stream": True},
    )
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude.with_options(api_key="wrong").messages.create(model=NAME, max_tokens=1, messages=user)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*maximum context length"):
        claude.messages.create(model=NAME, max_tokens=1, messages=[{"role": "user", "content": "x" * 400_001}])
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(claude.messages.create(model=NAME, max_tokens=99, messages=user, **late))
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.client.responses.create(model=NAME, input=user, **late))
    assert (
        httpx.post(
            f"{server.url}/v1//responses", json={"input": "a"}, headers={"x-api-key": KEY}, trust_env=False
        ).status_code
        == 200
    )


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("responses", {}, "input"),
        ("responses", {"input": [{"content": "a"}]}, "role"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_0_0"}]}, "not stored"),
        ("responses", {"input": "a", "background": True}, "background"),
        ("responses", {"input": "a", "n": 2}, "n is"),
        ("responses", {"input": "x" * 400_001}, "maximum context length"),
        ("responses", {"input": "a", "tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        (
            "responses",
            {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"type": "word"}}}},
            "text.format",
        ),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ("messages", {"messages": [{"role": "assistant", "content": []}]}, "messages"),
        ("messages", {"messages": [{"role": "user", "content": "a"}], "tool_choice": {"type": "any"}}, "tool_choice"),
        (
            "messages",
            {"messages": [{"role": "user", "content": "a"}], "output_config": {"format": {"schema": {"type": "word"}}}},
            "word",
        ),
        ("messages/count_tokens", {"messages": 5}, "messages"),
    ],
)
def test_a_bad_body_gets_a_400_that_names_the_cause(server, path, body, named):
    reply = server.http.post(f"/v1/{path}", json=body)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True), reply.text


def test_replicas_know_an_agents_conversation_and_who_must_have_its_stored_response():
    def call(path, **fields):
        return Call({"path": f"/v1/{path}"}, json.dumps(fields).encode())

    def turn(billing, *messages):
        system = [{"text": f"x-anthropic-billing-header {billing}"}, {"text": "Rules."}]
        return call("messages", system=system, messages=[{"content": one} for one in messages]).transcript()

    assert turn(2, "a", "b").startswith(turn(1, [{"text": "a", "cache_control": {}}]))
    assert not turn(1, "b", "b").startswith(turn(1, "a"))
    assert (
        call("responses", input=[{"content": "a"}, {"output": "b"}])
        .transcript()
        .startswith(call("responses", input="a").transcript())
    )
    assert call("responses", input="a", previous_response_id="resp_1").stored_response() == "resp_1"
    assert call("responses", input=[{"type": "item_reference", "id": "fc_2_0"}]).stored_response() == "resp_2"
    assert call("responses", input="item_reference", previous_response_id=None).stored_response() is None
