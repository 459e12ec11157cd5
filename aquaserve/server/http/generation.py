"""One generation request, from its first byte to its line in the log."""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aquaserve.config.paging import PAGE, SINKS
from aquaserve.engine.client import RequestBatch
from aquaserve.frontend.input_processor import Plan
from aquaserve.frontend.output_processor import Choice, Delta
from aquaserve.server.http.errors import ApiError
from aquaserve.server.http.limits import Service
from aquaserve.server.openai.reply import DONE, Reply, event
from aquaserve.worker.request import EngineInfo

logger = logging.getLogger("aquaserve")

_DISCONNECTED = 499  # nginx's status for a client that left; it appears only in the log
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the stream back
}
_LONG_REPLY = 256  # tokens; a longer reply is written off the event loop


class GenerationResponse(Response):
    """A response that does its own work, since it must watch the connection for as long as the engine runs."""

    def __init__(self, service: Service, plan: Callable[[bytes], Plan], id_prefix: str) -> None:
        super().__init__()
        self._service = service
        self._make_plan = plan
        self._id = f"{id_prefix}-{uuid.uuid4().hex}"
        self._arrival = time.monotonic()
        self._choices: list[Choice] = []
        self._last_token: dict[int, float] = {}  # when each choice's latest token came
        self._first_token: float | None = None
        self._prompt_tokens = 0
        self._cached = 0  # of the prompt tokens
        self._generated = 0
        self._finished = 0
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        headers = {"x-request-id": quote(request.headers.get("x-request-id", "")[:128], safe=":/=@") or self._id}
        status = _DISCONNECTED
        try:
            await self._answer(request, await self._plan(request), headers, send)
            status = 200
        except ClientDisconnect:
            pass
        except Exception as cause:
            error = ApiError.of(cause)
            status = error.status
            if self._streaming:
                await send({"type": "http.response.body", "body": event(error.json()) + DONE})
            else:
                await error.response(headers)(scope, receive, send)
        finally:
            self._record(scope["path"], status)

    async def _plan(self, request: Request) -> Plan:
        service = self._service
        plan = await service.take(request, self._make_plan)
        if plan.trial:
            with service.queued():
                await asyncio.shield(asyncio.wrap_future(plan.trial))  # other requests may wait for the same one
            plan.check_grammar()
        service.check_room(len(plan.choices))
        return plan

    async def _answer(self, request: Request, plan: Plan, headers: dict[str, str], send: Send) -> None:
        engine, planner = self._service.engine, self._service.planner
        vocabulary = planner.tokenizer.vocabulary
        reply = Reply(self._id, planner.name, plan, vocabulary)
        job = engine.submit([(prompt.tokens, params) for prompt, params in plan.choices])
        watcher = asyncio.create_task(_fail_on_disconnect(request.receive, job))
        try:
            self._choices = [Choice(plan, index, vocabulary) for index in range(len(plan.choices))]
            self._prompt_tokens = plan.prompt_tokens
            if plan.stream:
                await self._stream(plan, job, reply, headers, send)
            else:
                body = await self._gather(plan, job, reply)
                await Response(body, 200, headers, "application/json")(request.scope, request.receive, send)
        finally:
            watcher.cancel()
            engine.abort(job.ids)

    async def _gather(self, plan: Plan, job: RequestBatch, reply: Reply) -> bytes:
        deltas: list[Delta] = []
        while self._finished < len(self._choices):
            deltas += await self._read(plan, job)
        if plan.echo or self._generated > _LONG_REPLY:
            return await asyncio.to_thread(reply.whole, deltas, self._generated, self._cached)
        return reply.whole(deltas, self._generated, self._cached)

    async def _stream(self, plan: Plan, job: RequestBatch, reply: Reply, headers: dict[str, str], send: Send) -> None:
        while self._finished < len(self._choices):
            generated = self._generated
            deltas = await self._read(plan, job)
            if plan.echo and any(delta.first for delta in deltas):
                body = await asyncio.to_thread(reply.chunks, deltas, generated, self._cached)
            else:
                body = reply.chunks(deltas, generated, self._cached)
            # The stream opens with its first token, so that any failure before then is a plain HTTP error.
            if not self._streaming:
                self._streaming = True
                raw = [(name.encode(), value.encode()) for name, value in (headers | _STREAM_HEADERS).items()]
                await send({"type": "http.response.start", "status": 200, "headers": raw})
            with job.waiting_on_client():
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": reply.end_of_stream(self._generated, self._cached)})

    async def _read(self, plan: Plan, job: RequestBatch) -> list[Delta]:
        """Waits for the engine's next outputs, and gives what they add to the answer."""
        deltas = []
        for arrival, output in await job.read():
            choice = self._choices[output.id - job.ids.start]
            if choice.finish:
                continue  # the engine ran on past a stop string
            if output.finish == "error":
                if plan.constraint and not output.error:
                    raise plan.constraint.refusal("it proved too complex partway through the output")
                raise ApiError(500, output.error or "The engine failed to finish the request.")
            if plan.echo and not choice.tokens:
                delta = await asyncio.to_thread(choice.push, output)  # decodes the whole prompt
            else:
                delta = choice.push(output)
            if delta.first and delta.index % plan.n == 0:  # usage counts a prompt once, as its first choice found it
                self._cached += output.cached_tokens
            if delta.finish:
                self._service.engine.abort([output.id])
            self._count(plan, delta, arrival)
            deltas.append(delta)
        return deltas

    def _count(self, plan: Plan, delta: Delta, arrival: float) -> None:
        metrics = self._service.metrics
        if delta.first:
            self._first_token = self._first_token or arrival
            metrics.prompt_tokens.inc(len(plan.choices[delta.index][0].tokens))
            metrics.first_token.observe(arrival - self._arrival)
        else:
            metrics.inter_token.observe(arrival - self._last_token[delta.index])
        self._last_token[delta.index] = arrival
        self._generated += delta.generated
        metrics.generation_tokens.inc(delta.generated)
        if delta.finish:
            self._finished += 1
            metrics.finished["length" if delta.finish == "length" else "stop"].inc()
            metrics.latency.observe(arrival - self._arrival)

    def _record(self, path: str, status: int) -> None:
        self._service.metrics.finished["error" if status >= 500 else "abort"].inc(len(self._choices) - self._finished)
        forms = _tokens_by_form(self._service.planner.info, (choice.held for choice in self._choices))
        logger.info(
            "%s %s status=%d prompt_tokens=%d cached_tokens=%d output_tokens=%d cache=%s first_token=%s total=%.3fs "
            "exact_tokens=%d hot_tokens=%d record_tokens=%d",
            self._id,
            path,
            status,
            self._prompt_tokens,
            self._cached,
            self._generated,
            self._service.planner.info.cache_form,
            f"{self._first_token - self._arrival:.3f}s" if self._first_token else "-",
            time.monotonic() - self._arrival,
            *(forms[form] for form in ("exact", "hot", "record")),
        )


def _tokens_by_form(info: EngineInfo, lengths: Iterable[int]) -> Counter[str]:
    """How sequences of these lengths read the cache, which their lengths alone decide."""
    forms: Counter[str] = Counter()
    for length in lengths:
        sealed = 0 if info.cache_form == "exact" else max(length - length % PAGE - SINKS, 0)
        hot = info.cache_form == "direct" or (info.cache_form == "adaptive" and length <= info.hot_length)
        forms["exact"] += length - sealed
        forms["hot" if hot else "record"] += sealed
    return forms


async def _fail_on_disconnect(receive: Receive, job: RequestBatch) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ClientDisconnect())
