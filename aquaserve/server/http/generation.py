"""One generation request, from its first byte to its line in the log."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aquaserve.config.paging import SINKS, first_exact
from aquaserve.engine.client import RequestBatch
from aquaserve.engine.info import EngineInfo
from aquaserve.frontend.frontend import Generation, whole_choices
from aquaserve.frontend.input_processor import PreparedRequest
from aquaserve.frontend.request import ChoiceOutput
from aquaserve.server.http.errors import ApiError
from aquaserve.server.http.limits import Service
from aquaserve.server.http.request_log import client_id, log_request
from aquaserve.server.http.statuses import DISCONNECTED
from aquaserve.server.http.timings import Timings

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the stream back
}
_LONG_REPLY = 256  # tokens; a longer reply is written off the event loop


class ReplyWriter(Protocol):
    """How an API's dialect writes one reply. `generated` and `cached` count tokens."""

    streams: bool

    def chunks(self, outputs: list[ChoiceOutput], generated: int, cached: int) -> bytes: ...
    def end_of_stream(self, generated: int, cached: int) -> bytes: ...
    def whole(self, choices: list[ChoiceOutput], generated: int, cached: int) -> bytes: ...


Translator = Callable[[str, bytes], tuple[PreparedRequest, ReplyWriter]]  # takes the reply's id, and the request's body


class GenerationResponse(Response):
    """Answers in any dialect. It does its own work, since it must watch the connection while the engine runs."""

    def __init__(self, service: Service, translate: Translator, id_prefix: str) -> None:
        super().__init__()
        self._service, self._id = service, id_prefix + uuid.uuid4().hex
        self._translate = partial(translate, self._id)
        self._timings = Timings(service.metrics)
        self._generation: Generation | None = None
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        headers = {"x-request-id": client_id(scope) or self._id}
        status, reason = DISCONNECTED, ""
        try:
            await self._answer(request, headers, send)
            status = 200
        except ClientDisconnect:
            pass
        except Exception as cause:
            error = ApiError.of(cause)
            status, reason = error.status, str(error)
            if self._streaming:
                await send({"type": "http.response.body", "body": error.last_events(scope["path"])})
            else:
                await error.response(headers, scope["path"], logged=True)(scope, receive, send)
        finally:
            self._record(request, status, reason)

    async def _answer(self, request: Request, headers: dict[str, str], send: Send) -> None:
        service = self._service
        prepared, reply = await service.take(request, self._translate)
        if prepared.trial:
            with service.queued():
                await asyncio.shield(asyncio.wrap_future(prepared.trial))  # other requests may wait for the same one
            prepared.check_grammar()
        service.check_room(len(prepared.choices))
        self._timings.submitted = time.monotonic()
        with service.frontend.generate(prepared) as self._generation:
            watcher = asyncio.create_task(_fail_on_disconnect(request.receive, self._generation.batch))
            try:
                if reply.streams:
                    await self._stream(self._generation, reply, prepared.request.echo, headers, send)
                else:
                    scored = prepared.request.params.prompt_logprobs is not None
                    body = await self._gather(self._generation, reply, prepared.request.echo or scored)
                    await Response(body, 200, headers, "application/json")(request.scope, request.receive, send)
            finally:
                watcher.cancel()

    async def _gather(self, generation: Generation, reply: ReplyWriter, echo: bool) -> bytes:
        outputs = [output async for news in generation for output in self._timings.count(generation, news)]

        def write() -> bytes:
            return reply.whole(whole_choices(outputs), generation.num_generated, generation.num_cached)

        return await asyncio.to_thread(write) if echo or generation.num_generated > _LONG_REPLY else write()

    async def _stream(
        self, generation: Generation, reply: ReplyWriter, echo: bool, headers: dict[str, str], send: Send
    ) -> None:
        generated = 0
        async for news in generation:
            write = partial(reply.chunks, self._timings.count(generation, news), generated, generation.num_cached)
            body = await asyncio.to_thread(write) if echo and any(output.first for output in news) else write()
            generated = generation.num_generated
            # The stream opens with its first output, so that any failure before then is a plain HTTP error.
            if not self._streaming:
                self._streaming = True
                raw = [(name.encode(), value.encode()) for name, value in (headers | _STREAM_HEADERS).items()]
                await send({"type": "http.response.start", "status": 200, "headers": raw})
            with generation.batch.waiting_on_client():
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": reply.end_of_stream(generated, generation.num_cached)})

    def _record(self, request: Request, status: int, reason: str) -> None:
        generation, service, timings = self._generation, self._service, self._timings
        choices, counts = [], (0, 0, 0)
        if generation:
            choices = generation.choices
            counts = choices[0].prepared.prompt_tokens, generation.num_cached, generation.num_generated
            service.metrics.finished["error" if status >= 500 else "abort"].inc(generation.num_unfinished)
        forms = _tokens_by_form(service.engine.info, (choice.num_cached_tokens for choice in choices))
        figures: dict[str, Any] = dict(zip(("prompt_tokens", "cached_tokens", "output_tokens"), counts, strict=True))
        figures["cache"] = service.engine.info.cache_mode
        figures["first_token"] = timings.first and timings.first.first_token - timings.arrival
        figures["total"] = time.monotonic() - timings.arrival
        figures |= {f"{form}_tokens": forms[form] for form in ("exact", "hot", "record")}
        if service.tracer:
            outcome = {"http.route": request.scope["path"], "http.response.status_code": status}
            outcome |= {"http.request.header.x-request-id": own} if (own := client_id(request.scope)) else {}
            figures["trace_id"] = service.tracer.record(self._id, request.headers, timings, generation, outcome)
        log_request(self._id, request.scope, status, reason, **figures)


def _tokens_by_form(info: EngineInfo, lengths: Iterable[int]) -> Counter[str]:
    """How sequences of these lengths read the cache, which their lengths alone decide."""
    forms: Counter[str] = Counter()
    for length in lengths:
        sealed = 0 if info.cache_mode == "exact" else max(first_exact(length, info.recent) - SINKS, 0)
        hot = info.cache_mode == "direct" or (info.cache_mode == "adaptive" and length <= info.hot_length)
        forms["exact"] += length - sealed
        forms["hot" if hot else "record"] += sealed
    return forms


async def _fail_on_disconnect(receive: Receive, batch: RequestBatch) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    batch.fail(ClientDisconnect())
