"""The way in for requests' bodies, and the limits on their size and number.

Parsing and tokenizing a body can take hundreds of times its size in memory. So large ones take turns on a thread of
their own, where they hold up no ordinary request, and only so many bytes of them may wait.
"""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from aquaserve.engine.client import EngineClient
from aquaserve.frontend.frontend import Frontend
from aquaserve.server.http.errors import ApiError
from aquaserve.server.http.listener import IDLE_SECONDS
from aquaserve.server.http.metrics import Metrics
from aquaserve.server.http.tracing import Tracer
from aquaserve.system.errors import InvalidRequest

T = TypeVar("T")

MAX_BODY_BYTES = 8 << 20
LARGE_BYTES = 128 << 10
MAX_HELD_BYTES = 256 << 20  # of all large bodies that are arriving, waiting or being parsed
_THREADS = 4  # for the other bodies. asyncio's own number would follow the host's cores, and not the container's.


class Service:
    """What all routes share: the generation path, the metrics, and the queue that leads to them."""

    def __init__(
        self,
        engine: EngineClient,
        frontend: Frontend,
        metrics: Metrics,
        max_unfinished: int,
        tracer: Tracer | None = None,
    ) -> None:
        self.engine = engine
        self.frontend = frontend
        self.metrics, self.tracer = metrics, tracer
        self._max_unfinished = max_unfinished
        self._queued = 0
        self._bodies = Bodies()
        self._small = ThreadPoolExecutor(_THREADS, "small bodies")
        self._large = ThreadPoolExecutor(1, "large bodies")

    def check_room(self, choices: int) -> None:
        if self.engine.unfinished + self._queued + choices > self._max_unfinished:
            raise _busy(f"The queue is full: it holds {self._max_unfinished} choices.")

    @contextlib.contextmanager
    def queued(self) -> Iterator[None]:
        """Holds a place in the queue for a request that the engine doesn't have yet."""
        self._queued += 1
        try:
            yield
        finally:
            self._queued -= 1

    async def answer(self, request: Request, work: Callable[[bytes], Response]) -> Response:
        """The reply that `work` makes of the body, or its error."""
        try:
            return await self.take(request, work)
        except ClientDisconnect:
            return Response(status_code=400)  # which nobody reads
        except Exception as cause:
            return ApiError.of(cause).response({}, request.scope["path"])

    async def take(self, request: Request, work: Callable[[bytes], T]) -> T:
        """Reads the body, and gives what `work` makes of it, off the event loop."""
        try:
            async with self._bodies.read(request) as body:
                self.check_room(1)
                with self.queued():
                    threads = self._large if len(body) > LARGE_BYTES else self._small
                    return await asyncio.wrap_future(threads.submit(work, body))
        except (ApiError, InvalidRequest) as refusal:
            # Its frames are in a cycle, and would hold the body and all that was made of it until a full collection.
            body, refusal.__context__ = b"", None
            traceback.clear_frames(refusal.__traceback__)
            raise


class Bodies:
    """Holds the large bodies in memory to one budget."""

    def __init__(self) -> None:
        self._held: dict[object, int] = {}  # the bytes of each

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        key = object()
        try:
            yield await _read_body(request, lambda size: self._hold(key, size))
        finally:
            self._held.pop(key, None)

    def _hold(self, key: object, size: int) -> None:
        if size > LARGE_BYTES:
            self._held[key] = size
            if sum(self._held.values()) > MAX_HELD_BYTES:
                raise _busy(f"The queue is full: it holds {MAX_HELD_BYTES >> 20} MiB of large bodies.")


async def _read_body(request: Request, on_growth: Callable[[int], None]) -> bytes:
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))  # before a read, which would say "100 Continue"
    try:
        async with asyncio.timeout(IDLE_SECONDS):
            async for part in request.stream():
                body += part
                _check_size(len(body))
                on_growth(len(body))
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {IDLE_SECONDS} seconds.") from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")


def _busy(cause: str) -> ApiError:
    return ApiError(429, f"{cause} Try again shortly.", code="rate_limit_exceeded")
