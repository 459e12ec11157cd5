"""Errors as OpenAI's clients expect them."""

import logging

from pydantic_core import to_json
from starlette.responses import Response

from aquaserve.engine.client import ClientTooSlow, EngineUnavailable
from aquaserve.worker.request import InvalidRequest

logger = logging.getLogger("aquaserve")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        """What a client is told of an exception. One that nobody expected is logged, and not disclosed."""
        match error:
            case ApiError():
                return error
            case InvalidRequest():
                code = "context_length_exceeded" if "maximum context length" in str(error) else None
                return ApiError(400, str(error), error.param, code)
            case ClientTooSlow():
                return ApiError(408, str(error))
            case EngineUnavailable():
                return ApiError(503, str(error))
        logger.error("A request failed unexpectedly.", exc_info=error)
        return ApiError(500, "The server failed unexpectedly. Its log has the cause.")

    def json(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return to_json({"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}})

    def response(self, headers: dict[str, str]) -> Response:
        if self.status == 429:
            headers = headers | {"retry-after": "1"}
        return Response(self.json(), self.status, headers, "application/json")


def unknown_model(served: str) -> ApiError:
    return ApiError(404, f"That model does not exist. This server serves {served}.", "model", "model_not_found")
