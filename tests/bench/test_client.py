import asyncio
import random
import socket

import pytest
from aiohttp import web

from aquaserve.bench.client import Call, api_root, connect
from aquaserve.bench.probe import probe
from aquaserve.bench.prose import sentence
from aquaserve.system.errors import UserError
from tests.bench.fake_server import answer, event, serving, stream

TOKEN = event(choices=[{"delta": {"content": "é"}}])
FINISH = event(choices=[{"delta": {}, "finish_reason": "length"}])
USAGE = event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 5, "prompt_tokens_details": None})


def reply_from(handler, **settings):
    async def main():
        async with serving(handler) as (url, _), connect(url, **settings) as client:
            return await client.send(Call(({"role": "user", "content": "Hello"},), 5))

    return asyncio.run(main())


def reply_to(*pieces, **settings):
    return reply_from(lambda request, _: stream(request, pieces), **settings)


def test_tokens_are_counted_from_usage_and_not_from_chunks():
    reply = reply_to(TOKEN, 0.02, TOKEN, FINISH, USAGE)
    assert (reply.error, reply.prompt_tokens, reply.output_tokens, len(reply.times)) == (None, 7, 5, 2)
    assert reply.per_token == (reply.times[1] - reply.times[0]) / 4


def test_a_chunk_with_only_the_role_is_not_the_first_token():
    reply = reply_to(event(choices=[{"delta": {"role": "assistant", "content": ""}}]), 0.05, TOKEN, FINISH, USAGE)
    assert len(reply.times) == 1 and reply.first_token >= 0.05


@pytest.mark.parametrize("choice", [{"text": ""}, {"delta": {"content": ""}}, {"delta": {"reasoning_content": "Hm"}}])
def test_a_token_that_is_held_back_or_is_reasoning_is_timed(choice):
    assert len(reply_to(event(choices=[choice]), TOKEN, FINISH, USAGE).times) == 2


def test_a_reply_with_no_text_has_its_first_token_at_its_finish():
    reply = reply_to(FINISH, USAGE)
    assert reply.first_token > 0 and reply.per_token is None


def test_events_may_be_split_anywhere_and_spelled_in_any_legal_way():
    token = 'data:{"choices":[{"delta":{"content":"é\u2028"}}]}\r\n\r\n'.encode()
    whole = b": ping\n\nevent: message\n" + token + FINISH + USAGE + b"data: [DONE]"
    reply = reply_to(*(piece for byte in whole for piece in (bytes([byte]), 0)))
    assert (reply.error, reply.pieces, reply.output_tokens) == (None, ["é\u2028"], 5)


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([TOKEN, USAGE], "no finish_reason"),
        ([TOKEN, FINISH], "no usage"),
        ([TOKEN, event(error={"message": "Out of \x1b[2Jmemory"})], "Out of [2Jmemory"),
        ([b"data: <html>\n\n"], "not a completion chunk"),
        ([b"data: [1]\n\n"], "not a completion chunk"),
        ([FINISH, event(usage={"prompt_tokens": "7"})], "not a completion chunk"),
    ],
)
def test_a_broken_stream_is_a_failure_that_names_its_cause(pieces, cause):
    assert cause in reply_to(*pieces).error


def test_a_stream_that_stalls_times_out():
    assert reply_to(TOKEN, 30, model="fake", timeout=0.1).error == "Not done within 0.1 s."


def test_a_dropped_connection_is_a_failure():
    async def drop(request, _):
        response = await stream(request, [TOKEN])
        request.transport.close()
        return response

    assert "ClientPayloadError" in reply_from(drop).error


def test_a_kept_connection_that_the_server_has_given_up_is_replaced_but_a_new_one_is_not():
    used = []

    async def once_each(request, body):
        if request.transport in used or body["prompt"] == "never":
            request.transport.close()
            return web.Response()
        used.append(request.transport)
        return await answer(request, body)

    async def main():
        async with serving(once_each) as (url, bodies), connect(url, "fake") as client:
            return [(await client.send(Call(text, 1))).error for text in ("first", "second", "never")], len(bodies)

    assert asyncio.run(main()) == ([None, None, "ServerDisconnectedError: Server disconnected"], 5)


def test_the_key_is_sent_and_a_refusal_gives_the_servers_reason():
    async def guarded(request, body):
        if request.headers.get("Authorization") == "Bearer secret":
            return await answer(request, body)
        return web.json_response({"error": {"message": "No key."}}, status=401)

    assert reply_from(guarded, key="secret").error is None
    assert reply_from(guarded).error == "HTTP 401: No key."
    with pytest.raises(UserError, match="line break"):
        reply_from(guarded, key="secret\r\nHost: other")


def test_a_server_that_takes_only_openais_fields_gets_only_those(caplog):
    async def strict(request, body):
        return web.Response(status=400) if {"ignore_eos", "max_tokens"} & set(body) else await answer(request, body)

    async def main():
        async with serving(strict) as (url, _), connect(url) as client:
            return await probe(client, True, random.Random(0))

    text = " ".join(sentence(random.Random(seed)) for seed in range(50))
    assert asyncio.run(main())(text) == pytest.approx(len(text.split()), rel=0.05)
    assert "replies may end early" in caplog.text


def test_a_server_that_is_down_or_has_several_models_is_a_clear_error():
    async def main():
        with socket.socket() as closed, pytest.raises(UserError, match="Can't reach"):
            closed.bind(("127.0.0.1", 0))
            await connect(f"127.0.0.1:{closed.getsockname()[1]}").__aenter__()
        async with serving(models=("a", "b")) as (url, _):
            with pytest.raises(UserError, match="--model: a, b"):
                await connect(url).__aenter__()

    asyncio.run(main())


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_any_usual_spelling_of_an_address_is_taken(ending):
    assert api_root(f"localhost:80{ending}") == api_root(f"http://localhost:80{ending}") == "http://localhost:80/v1"


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "http://[::1", "http://me:pw@localhost"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(UserError, match="address"):
        api_root(url)
