"""A request's line in the log, by which an operator finds it from the id that its client has."""

import logging
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import Scope

from aquaserve.system.logs import log_fields

logger = logging.getLogger("aquaserve.requests")

_LONGEST_REASON = 400


def client_id(scope: Scope) -> str:
    """The X-Request-Id that the client sent, made safe for a header. Empty if there is none."""
    return quote(Headers(scope=scope).get("x-request-id", "")[:128], safe=":/=@")


def log_request(id: str, scope: Scope, status: int, reason: str = "", **figures: Any) -> None:
    path, optional = (
        quote(scope["path"][:100], errors="replace"),
        {"request_id": client_id(scope), "reason": reason[:_LONGEST_REASON]},
    )
    given = {key: value for key, value in optional.items() if value}
    log_fields(logger, f"{id} {path}", id=id, path=path, status=status, **figures, **given)
