"""Who may call the server, from where, and by which of the model's names."""

import hmac
import logging

import openai
import pytest

from tests.server.live_server import NAME, LiveServer
from tests.server.scripted_engine import ScriptedEngine

KEYS = "first-secret", "the-second-secret"
ORIGIN = "https://app.example"
KEYED = {"Authorization": f"Bearer {KEYS[0]}"}
ASKING = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}


@pytest.fixture(scope="module")
def guarded(folder):
    settings = {"allowed_origins": (ORIGIN,), "allowed_methods": ("GET", "POST"), "allow_credentials": True}
    with LiveServer(ScriptedEngine, folder, api_key=KEYS, aliases=("gpt-4o",), **settings) as server:
        yield server


def test_every_route_in_the_table_needs_a_key_but_three(guarded):
    def admitted(headers):
        return {
            path
            for method, path in guarded.routes
            if guarded.http.request(method, path.format(id=NAME), headers=headers).status_code != 401
        }

    assert admitted({}) == {"/", "/health", "/metrics"}
    assert admitted(KEYED) == {path for _, path in guarded.routes} > {"/tokenize", "/v1/completions", "/openapi.json"}
    paths = guarded.http.get("/openapi.json", headers=KEYED).json()["paths"]
    assert {path for path, methods in paths.items() if "security" not in next(iter(methods.values()))} == admitted({})


@pytest.mark.parametrize("path", ["/nowhere", "/v1/models/", "/health/x", "/health%2F..%2Fv1/models", "/v1/models?/"])
def test_a_path_that_is_only_like_an_open_one_is_closed(guarded, path):
    assert guarded.http.get(path).status_code == guarded.http.options(path).status_code == 401


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (b"Bearer the-second-secret", 200),
        (b"bearer  first-secret", 200),
        (b"Bearer first-secre", 401),
        (b"Bearer first-secrets", 401),
        (b"Basic first-secret", 401),
        (b"first-secret", 401),
        (b"Bearer", 401),
        (b"Bearer caf\xe9", 401),
    ],
)
def test_only_a_whole_key_as_a_bearer_token_is_admitted(guarded, header, status):
    assert guarded.http.get("/v1/models", headers={"Authorization": header}).status_code == status


def test_each_key_is_compared_in_constant_time_even_after_a_match(guarded, monkeypatch):
    lengths, compare = [], hmac.compare_digest
    monkeypatch.setattr(hmac, "compare_digest", lambda a, b: lengths.append((len(a), len(b))) or compare(a, b))
    assert guarded.http.get("/v1/models", headers=KEYED).status_code == 200
    assert lengths == [(32, 32)] * 2 * len(KEYS)  # for each of the two headers


def test_the_openai_client_knows_a_wrong_key_and_no_key_is_shown(guarded, caplog):
    with caplog.at_level(logging.DEBUG, "aquaserve"):
        assert guarded.complete("ab").choices[0].text == "ab"
        with pytest.raises(openai.AuthenticationError) as refusal:
            guarded.client.with_options(api_key="wrong-secret").models.list()
    assert (refusal.value.code, refusal.value.response.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")
    shown = guarded.http.get("/metrics").text + guarded.http.get("/openapi.json", headers=KEYED).text
    assert "secret" not in caplog.text + refusal.value.response.text + shown


def test_a_preflight_needs_no_key_but_an_allowed_origin_and_method(guarded):
    def preflight(origin, **headers):
        return guarded.http.options("/v1/chat/completions", headers=ASKING | {"Origin": origin} | headers)

    allowed = preflight(ORIGIN)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert allowed.headers["access-control-allow-credentials"] == "true"
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    assert preflight(ORIGIN, **{"Access-Control-Request-Method": "PUT"}).status_code == 400


@pytest.mark.parametrize(("key", "status"), [(KEYED, 200), ({}, 401)])
def test_an_allowed_page_can_read_both_a_stream_and_a_refusal(guarded, key, status):
    reply = guarded.http.post("/v1/completions", json={"prompt": "a", "stream": True}, headers=key | {"Origin": ORIGIN})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, ORIGIN)


def test_by_default_no_other_sites_page_can_read_a_reply(server):
    assert "access-control-allow-origin" not in server.http.get("/v1/models", headers={"Origin": ORIGIN}).headers


def test_each_served_name_is_listed_and_answered_under_the_first(guarded):
    assert [model.id for model in guarded.client.models.list()] == [NAME, "gpt-4o"]
    assert guarded.client.models.retrieve("gpt-4o").root == "/models/tiny"
    chat = {"messages": [{"role": "user", "content": "é"}]}
    for path, body in [
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"prompt": "a"}),
        ("/tokenize", chat),
        ("/detokenize", {"tokens": [5]}),
    ]:
        known, unknown = (guarded.http.post(path, json=body | {"model": m}, headers=KEYED) for m in ("gpt-4o", "gpt-4"))
        assert (known.status_code, known.json().get("model", NAME), unknown.status_code) == (200, NAME, 404)
