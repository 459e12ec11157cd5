import json
import random

import openai
import pytest

from aquaserve.server.openai.requests import Body, ChatBody, CompletionBody
from tests.server.scripted_engine import INFO, REFUSED

ROUTES = {
    "/v1/completions": {"prompt": "x", "max_tokens": 4},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "x"}], "max_tokens": 4},
}
BAD_ON_BOTH = [
    *[("temperature", value) for value in (-1, float("nan"), float("inf"), 10**400, "warm", [])],
    *[("max_tokens", value) for value in (-2, 1.5, 2**64, INFO.max_model_len)],
    *[("n", value) for value in (0, 129)],
    *[("logit_bias", value) for value in ({"512": 1}, {"-1": 1}, {"x": 1}, {"5": 101}, {"5": float("nan")})],
    ("logit_bias", dict.fromkeys(map(str, range(1025)), 1)),
    *[("stop", value) for value in (5, [5], ["x"] * 65, "x" * 1025)],
    *[("stop_token_ids", value) for value in ([512], [-1], [2**70], [0.5], [5] * 1025)],
    *[("cache_salt", value) for value in ("", "x" * 1025, 5, ["x"])],
    ("top_p", 1.1),
    ("top_k", -2),
    ("min_p", -0.1),
    ("seed", 2**64),
    ("min_tokens", 5),
    ("repetition_penalty", 0),
    ("presence_penalty", 3),
    ("frequency_penalty", float("-inf")),
    ("stream_options", "yes"),
    ("best_of", 2),
    ("suffix", "end"),
    ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
    ("functions", [{"name": "f"}]),
    ("tool_choice", "required"),
    *[("tool_choice", value) for value in ("any", {"function": {"name": "absent"}}, {"type": "allowed_tools"})],
    *[("response_format", {"type": kind}) for kind in ("json_schema", "structural_tag")],
    *[("structured_outputs", value) for value in ({"grammar": "a"}, {"choice": []}, {"regex": "a", "choice": ["a"]})],
    ("guided_regex", "a("),
    ("guided_json", "{"),
    ("grammar", "root ::= a"),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [512]),
    ("bad_words", [""]),
    ("truncate_prompt_tokens", 0),
    ("prompt_logprobs", 1),  # in a stream
    ("chat_template", "{{ 1 }}"),
]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert 0 < len(error["message"]) < 300
    return error


def post(server, route, **fields):
    return server.http.post(route, content=json.dumps(ROUTES[route] | {"stream": True} | fields))


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_or_unsupported_field_gets_a_400_that_names_it_before_any_stream(server, route):
    for name, value in BAD_ON_BOTH:
        error = error_of(post(server, route, **{name: value}))
        assert error["param"].startswith(name), (name, value, error)
        assert name in error["message"] or error["code"] == "context_length_exceeded"


def test_a_bad_prompt_gets_a_400(server):
    for prompt in (None, "", [], [[]], ["x", ""], [512], [-1], [2**70], [1.5], [True], [1, "x"], {}, 5, ["x"] * 1025):
        assert error_of(post(server, "/v1/completions", prompt=prompt))["param"] == "prompt", prompt
    assert "1024 choices" in error_of(post(server, "/v1/completions", prompt=["x"] * 9, n=128))["message"]
    assert error_of(post(server, "/v1/completions", logprobs=21))["param"] == "logprobs"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "at least 1"),
        ({"messages": ["hi"]}, "messages[0]: must be a JSON object"),
        ({"messages": [{"role": "<|turn|>", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages[0].role"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "tool_calls[0].function"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "not image_url"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "not input_audio"),
        ({"messages": [{"role": "user", "content": [5]}]}, "each part"),
        ({"messages": [{"role": "user", "content": "refuse me"}]}, "Roles must alternate."),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"echo": True}, "echo is not supported"),
    ],
)
def test_a_bad_chat_gets_a_400_with_the_cause(server, fields, cause):
    assert cause in error_of(post(server, "/v1/chat/completions", **fields))["message"]


def test_a_small_request_cannot_ask_for_a_huge_echo(server):
    fields = {"prompt": [5] * 2000, "n": 128, "logprobs": 20, "max_tokens": 1, "seed": REFUSED}
    assert error_of(post(server, "/v1/completions", echo=True, **fields))["param"] == "echo"
    for fewer in ({"echo": False}, {"echo": True, "logprobs": 1}):
        assert "never fit" in error_of(post(server, "/v1/completions", **fields | fewer))["message"]


def test_an_overflow_says_maximum_context_length(server):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as caught:
        server.complete([5] * 10, max_tokens=INFO.max_model_len - 9, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_the_engines_own_refusal_is_a_400_before_any_stream(server):
    assert "never fit" in error_of(post(server, "/v1/completions", seed=REFUSED, n=3))["message"]


def test_a_body_that_is_no_json_object_gets_a_400_that_does_not_repeat_it(server):
    for body in (b"", b"secret", b'{"prompt": "secret', b'["secret"]', b'"\xff"', b"[" * 100_000, b"9" * 10_000):
        assert "secret" not in error_of(server.http.post("/v1/completions", content=body))["message"]


def test_a_body_over_the_limit_gets_a_413_whether_or_not_its_length_is_declared(server):
    for body in (b" " * (9 << 20), iter([b" " * (1 << 20)] * 9)):
        assert "8 MiB" in error_of(server.http.post("/v1/completions", content=body), 413)["message"]


def test_an_unknown_model_route_or_method_gets_openais_error_shape(server):
    assert error_of(post(server, "/v1/completions", model="gpt-4"), 404)["code"] == "model_not_found"
    assert "/v1/embeddings" in error_of(server.http.post("/v1/embeddings"), 404)["message"]
    assert "GET" in error_of(server.http.get("/v1/completions"), 405)["message"]


def test_no_value_in_any_field_is_a_server_error(server):
    rng = random.Random(0)
    names = sorted({*Body.model_fields, *ChatBody.model_fields, *CompletionBody.model_fields, "tools"} - {"model"})
    atoms = [None, True, False, 0, 1, -1, 2**63, 0.5, 1e308, 5e-324, float("nan"), "", "1", "\ud800", "</s>", "user"]

    def value(depth):
        kind = rng.randrange(4) if depth else 0
        if kind == 2:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if kind == 3:
            return {key: value(depth - 1) for key in rng.sample(["role", "content", "type", "text", "5", "mood"], 2)}
        return rng.choice(atoms)

    statuses = set()
    for _ in range(500):
        fields = {name: value(3) for name in rng.sample(names, 2)}
        response = post(server, rng.choice(list(ROUTES)), **fields)
        assert b'"server_error"' not in response.content, fields
        statuses.add(response.status_code)
    assert statuses == {200, 400}
    assert server.http.get("/health").status_code == 200
