"""Errors as OpenAI's clients expect them, in a reply of their own or as the last event of a stream."""

import logging

from pydantic import BaseModel
from starlette.responses import Response

from aquaserve.engine.client import ClientTooSlow, EngineUnavailable
from aquaserve.frontend.frontend import GenerationFailed
from aquaserve.system.errors import InvalidRequest

logger = logging.getLogger("aquaserve")

DONE = b"data: [DONE]\n\n"
_STATUSES: dict[type, int] = {ClientTooSlow: 408, GenerationFailed: 500, EngineUnavailable: 503}


def event(data: bytes) -> bytes:
    """JSON as a server-sent event."""
    # JSON leaves these three as they are, but a client that splits lines as Python does would break the event there.
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: %b\n\n" % data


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

    def json(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        detail = ErrorDetail(message=str(self), type=kind, param=self.param, code=self.code)
        return Error(error=detail).model_dump_json().encode()

    def response(self, headers: dict[str, str]) -> Response:
        if self.status == 429:
            headers = headers | {"retry-after": "1"}
        return Response(self.json(), self.status, headers, "application/json")
