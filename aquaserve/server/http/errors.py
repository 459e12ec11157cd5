"""Errors as each API's clients expect them, in a reply of their own or as the last event of a stream."""

import logging
import uuid
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aquaserve.engine.client import ClientTooSlow, EngineUnavailable
from aquaserve.frontend.frontend import GenerationFailed
from aquaserve.server.http.request_log import client_id, log_request
from aquaserve.system.errors import InvalidRequest

logger = logging.getLogger("aquaserve")

DONE = b"data: [DONE]\n\n"
_STATUSES: dict[type, int] = {ClientTooSlow: 408, GenerationFailed: 500, EngineUnavailable: 503}
MESSAGES_PATH, RESPONSES_PATH = "/v1/messages", "/v1/responses"
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def event(data: bytes) -> bytes:
    """JSON as a server-sent event."""
    # JSON leaves these three as they are, but a client that splits lines as Python does would break the event there.
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: %b\n\n" % data


def named_event(fields: dict[str, Any]) -> bytes:
    """An event that is named for its `type`, as those of Responses and Messages are."""
    return b"event: %b\n%b" % (fields["type"].encode(), event(to_json(fields)))


class ErrorDetail(BaseModel, extra="forbid"):
    """What went wrong, and the field that is to blame."""

    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel, extra="forbid"):
    """The body of any reply whose status is not 200."""

    error: ErrorDetail


class ApiError(Exception):
    """A failure, with the HTTP status that it gets."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        """What a client is told of an exception. One that nobody expected is logged, and not disclosed."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InvalidRequest):
            return ApiError(404 if error.code == "model_not_found" else 400, str(error), error.param, error.code)
        if status := _STATUSES.get(type(error)):
            return ApiError(status, str(error))
        logger.error("A request failed unexpectedly.", exc_info=error)
        return ApiError(500, "The server failed unexpectedly. Its log has the cause.")

    def _fields(self, path: str) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if path.startswith(MESSAGES_PATH):
            kind = _ANTHROPIC_KINDS.get(self.status, kind.replace("server", "api"))
            overflow = "prompt is too long. " * (self.code == "context_length_exceeded")  # its agents match on that
            return {"type": "error", "error": {"type": kind, "message": overflow + str(self)}}
        kind = "rate_limit_error" if self.status == 429 else kind
        return Error(error=ErrorDetail(message=str(self), type=kind, param=self.param, code=self.code)).model_dump()

    def last_events(self, path: str) -> bytes:
        """Ends a stream from this path."""
        fields = self._fields(path)
        if path.startswith(MESSAGES_PATH):
            return named_event(fields)
        if not path.startswith(RESPONSES_PATH):
            return event(to_json(fields)) + DONE
        detail = fields["error"] | {"code": self.code or fields["error"]["type"]}
        failed = {"type": "response.failed", "response": {"object": "response", "status": "failed", "error": detail}}
        return named_event(detail | fields | {"type": "error"}) + named_event(failed)

    def response(self, headers: dict[str, str], path: str = "", *, logged: bool = False) -> Response:
        """The error in the dialect of the request's path. Sending it logs it, unless the caller has it `logged`."""
        if self.status == 429:
            headers = headers | {"retry-after": "1"}
        body = to_json(self._fields(path))
        return Response(body, self.status, headers, "application/json") if logged else _Refusal(body, self, headers)


class _Refusal(Response):
    """An error that is logged as it is sent, with an id that its client gets too."""

    def __init__(self, body: bytes, error: ApiError, headers: dict[str, str]) -> None:
        super().__init__(body, error.status, headers, "application/json")
        self._reason = str(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        id = f"req-{uuid.uuid4().hex}"
        self.headers["x-request-id"] = client_id(scope) or id
        log_request(id, scope, self.status_code, self._reason)
        await super().__call__(scope, receive, send)
