"""The app that clients reach. It reads each body, which Ray's proxy wouldn't show a router, and relays the reply."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from aquaserve.config.settings import ServerConfig
from aquaserve.replicas.call import Call, Refusal
from aquaserve.replicas.metrics import merge
from aquaserve.server.http.cache_reset import RESET_PATH, read_reset
from aquaserve.server.http.errors import ApiError
from aquaserve.server.http.guards import OPEN_PATHS, with_guards
from aquaserve.server.http.limits import Bodies
from aquaserve.server.http.metrics import CONTENT_TYPE
from aquaserve.server.http.statuses import StatusCounts

logger = logging.getLogger("aquaserve")

_PROBE_SECONDS = 5  # for /health and /metrics. Other requests wait for a replica as long as their clients do.
_RESET_SECONDS = 120
_SCOPE = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", "headers", "client", "server")
_NO_REPLICA = "No replica is answering."


class Gateway:
    """Relays each request to a replica, and merges the replicas' metrics."""

    def __init__(self, replicas: DeploymentHandle, config: ServerConfig, model_name: str) -> None:
        self._replicas = replicas
        self._answer = replicas.options(method_name="answer", stream=True)
        self._cuts: set[asyncio.Future[ApiError]] = set()  # one for each request, to end it with an error
        self._statuses = StatusCounts(model_name)
        # The key is checked here too, so that a stranger's body is neither read nor remembered.
        self.app = with_guards(self._serve, config, self._statuses)
        self._bodies = Bodies()

    def cut_off(self) -> None:
        """Fails every request in flight."""
        for cut in self._cuts:
            if not cut.done():
                cut.set_result(ApiError(503, "The server is shutting down."))

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        client = _Client(scope, receive, send)
        try:
            if (scope["method"], scope["path"]) == ("GET", "/metrics"):
                await Response(await self._scrape(), media_type=CONTENT_TYPE)(scope, receive, send)
            elif (scope["method"], scope["path"]) == ("POST", RESET_PATH):
                replies = await self._ask_all("reset_prefix_cache", _RESET_SECONDS, read_reset(Request(scope)))
                done = bool(replies) and all(reply is True for reply in replies)
                await JSONResponse({"success": done})(scope, receive, send)
            else:
                call = Call({name: scope[name] for name in _SCOPE if name in scope})
                if scope["path"] in OPEN_PATHS:
                    return await self._attend(call, client)
                async with self._bodies.read(Request(scope, receive)) as body:
                    await self._attend(replace(call, body=body), client)
        except ClientDisconnect:
            pass
        except Exception as error:
            await client.fail(ApiError.of(error))

    async def _attend(self, call: Call, client: "_Client") -> None:
        """Relays a reply until it ends, its client leaves or it is cut off."""
        cut: asyncio.Future[ApiError] = asyncio.Future()
        relay, left = asyncio.create_task(self._relay(call, client)), asyncio.create_task(client.leaves())
        limit = _PROBE_SECONDS if call.scope["path"] == "/health" else None
        self._cuts.add(cut)
        try:
            ends: list[asyncio.Future] = [relay, left, cut]
            await asyncio.wait(ends, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
            elif not left.done():
                raise cut.result() if cut.done() else ApiError(503, _NO_REPLICA)
        finally:
            self._cuts.discard(cut)
            relay.cancel()
            left.cancel()

    async def _relay(self, call: Call, client: "_Client") -> None:
        batches = self._answer.remote(call)
        try:
            async for batch in batches:  # type: ignore[union-attr]
                if isinstance(batch, Refusal):
                    if batch.replica in call.refused_by:  # the router had no other
                        raise ApiError(503, batch.reason)
                    return await self._relay(replace(call, refused_by=call.refused_by | {batch.replica}), client)
                for message in batch:
                    await client.send(message)
                if client.answered:
                    return
        except (RayError, RayServeException) as error:
            # It is not sent to another: were it the cause, it would bring them all down.
            logger.warning("A request failed with its replica: %s", type(error).__name__)
        finally:
            if not client.answered:
                batches.cancel()
        raise ApiError(503, "The replica that had this request stopped. Try again.")

    async def _ask_all(self, method: str, seconds: float, *arguments: Any) -> list[Any]:
        """Each replica's answer, or its exception."""
        with contextlib.suppress(TimeoutError, RayServeException):
            broadcast = self._replicas.broadcast(method, *arguments)
            return await broadcast.results_async(timeout_s=seconds, return_exceptions=True)
        return []

    async def _scrape(self) -> bytes:
        replies = await self._ask_all("scrape", _PROBE_SECONDS)
        if page := merge(dict(reply for reply in replies if not isinstance(reply, BaseException))):
            return page + self._statuses.text()
        raise ApiError(503, _NO_REPLICA)


class _Client:
    """Knows how much of a reply has gone out, and so which form an error can still take."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.answered = False
        self._scope, self._receive, self._send = scope, receive, send
        self._head: Message | None = None
        self._streaming = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = message  # held back until it has a body
            return
        self.answered = not message.get("more_body")
        if self._head and not self._streaming:
            self._streaming = True
            await self._send(self._head)
        await self._send(message)

    async def fail(self, error: ApiError) -> None:
        if not self._streaming:
            await error.response({}, self._scope["path"])(self._scope, self._receive, self._send)
        elif not self.answered:
            await self._send({"type": "http.response.body", "body": error.last_events(self._scope["path"])})

    async def leaves(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
