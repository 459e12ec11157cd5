"""A stand-in for other people's servers, in the test's own event loop. A word is a token."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def words(body):
    prompt = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
    return len(prompt.split() if isinstance(prompt, str) else prompt)


async def stream(request, pieces):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await (response.write(piece) if isinstance(piece, bytes) else asyncio.sleep(piece))
    return response


async def answer(request, body, *, pause=0, outputs=None, cached=0):
    count = outputs or body.get("max_tokens") or body["max_completion_tokens"]
    token = event(choices=[{"text": " word"} if "prompt" in body else {"delta": {"content": " word"}}])
    usage = {"prompt_tokens": words(body), "completion_tokens": count}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    ending = event(choices=[{"finish_reason": "length"}]) + event(choices=[], usage=usage) + b"data: [DONE]\n\n"
    return await stream(request, [token, pause, token * (count - 1), ending])


@asynccontextmanager
async def serving(reply=answer, models=("fake",)):
    """Yields its address, and the bodies that it has been sent."""
    bodies = []

    async def complete(request):
        bodies.append(body := await request.json())
        return await reply(request, body)

    async def list_models(_):
        return web.json_response({"data": [{"id": name} for name in models]})

    app = web.Application()
    app.add_routes([web.post("/v1/{route:.*}", complete), web.get("/v1/models", list_models)])
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", bodies
    finally:
        await runner.cleanup()
