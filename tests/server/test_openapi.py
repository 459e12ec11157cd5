"""The document against the server, with jsonschema as the judge."""

import json

import pytest
from fastapi.openapi.models import OpenAPI
from jsonschema import Draft202012Validator

from tests.server.live_server import NAME, LiveServer
from tests.server.scripted_engine import FAILS, ScriptedEngine

CHAT = {"messages": [{"role": "user", "content": [{"type": "text", "text": "é"}], "name": None}]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
SCORED = {"prompt": [[5, 6], "é"], "echo": True, "logprobs": 2}
CALLING = {"messages": [{"role": "user", "content": CALL}], "tools": TOOLS}


@pytest.fixture(scope="module")
def server(folder):
    """Its template is the bare message, so that the engine, which says its prompt back, can be made to call a tool."""
    template = "{% if tools %}{% endif %}{{ messages[-1].content }}"
    with LiveServer(ScriptedEngine, folder, chat_template=template, tool_call_parser="hermes") as server:
        yield server


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def validator(document, schema):
    return Draft202012Validator(schema | {"components": document["components"]})


def test_the_document_is_openapi_and_has_every_route(server, document):
    OpenAPI.model_validate(document)
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    described = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert described == server.routes - {("HEAD", "/health")}


def test_every_get_answers_as_described(server, document):
    for path, methods in document["paths"].items():
        if "get" in methods:
            reply, content = server.http.get(path.format(id=NAME)), methods["get"]["responses"]["200"]["content"]
            assert (reply.status_code, reply.headers.get("content-type", "").partition(";")[0]) == (
                200,
                "".join(content),
            )
            if schema := content.get("application/json", {}).get("schema"):
                validator(document, schema).validate(reply.json())


@pytest.mark.parametrize(
    ("path", "body", "status", "sign"),
    [
        ("/v1/completions", {"prompt": "a", "stop": "b", "n": None, "logprobs": False, "new": 1}, 200, "stop"),
        ("/v1/completions", SCORED | {"logit_bias": {"5": -100}}, 200, "text_offset"),
        ("/v1/completions", SCORED | USAGE, 200, "text_offset"),
        ("/v1/completions", {"prompt": "a", "seed": FAILS}, 500, "server_error"),
        ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}, 200, "bytes"),
        ("/v1/chat/completions", CHAT | {"logprobs": True} | USAGE, 200, "cached_tokens"),
        ("/v1/chat/completions", CALLING, 200, "tool_calls"),
        ("/v1/chat/completions", CALLING | USAGE, 200, "tool_calls"),
        ("/tokenize", {"prompt": "a", "return_token_strs": True}, 200, "<s>"),
        ("/tokenize", CHAT, 200, "count"),
        ("/detokenize", {"tokens": [1], "model": NAME}, 200, "<s>"),
        ("/detokenize", {"tokens": [512]}, 400, "vocabulary"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model_not_found"),
        ("/v1/completions", {"prompt": [1.5]}, 400, "prompt"),
        ("/v1/completions", {"prompt": "a", "top_p": 2}, 400, "top_p"),
        ("/v1/completions", {"prompt": "a", "n": 129}, 400, "128"),
        ("/v1/chat/completions", {"messages": [{"role": "cat"}]}, 400, "role"),
    ],
)
def test_the_schema_takes_what_the_server_takes_and_describes_its_reply(server, document, path, body, status, sign):
    operation, reply = document["paths"][path]["post"], server.http.post(path, json=body)
    assert (reply.status_code, sign in reply.text) == (status, True), reply.text
    request = operation["requestBody"]["content"]["application/json"]["schema"]
    assert validator(document, request).is_valid(body) == (status not in (400, 404))
    schema = operation["responses"][str(status)]["content"]["application/json"]["schema"]
    if body.get("stream"):
        for line in reply.text.split("\n\n")[:-2]:
            validator(document, {"$ref": schema["$ref"] + "Chunk"}).validate(json.loads(line.removeprefix("data: ")))
    else:
        validator(document, schema).validate(reply.json())
