"""Who may call the server. Keys are checked before routing, so a new route is closed unless it is listed here."""

import hashlib
import hmac
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from aquaserve.config.settings import ServerConfig
from aquaserve.server.http.errors import ApiError
from aquaserve.server.http.statuses import StatusCounts

# Probes and scrapers have no key, and the page is where a person types one.
OPEN_PATHS = frozenset({"/", "/health", "/metrics"})


def with_guards(app: ASGIApp, config: ServerConfig, statuses: StatusCounts) -> ASGIApp:
    """Adds the key check and, around it, CORS: a preflight has no key, and a page must be able to read a 401."""
    app = RequireKey(app, config.api_key) if config.api_key else app
    if config.behind_gateway:
        return app
    app = _with_plain_paths(statuses.around(app), config.root_path)
    if not config.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.rstrip("/") for origin in config.allowed_origins],  # as browsers send them
        allow_methods=[method.upper() for method in config.allowed_methods],
        allow_headers=config.allowed_headers,
        allow_credentials=config.allow_credentials,
        expose_headers=("x-request-id", "retry-after"),
    )


def _with_plain_paths(app: ASGIApp, root: str) -> ASGIApp:
    """Strips the root path, which a proxy may leave on. And a client whose base URL ends in a slash sends two."""

    async def tidied(scope: Scope, receive: Receive, send: Send) -> None:
        if path := re.sub("//+", "/", scope.get("path", "")):
            scope = {**scope, "path": path.removeprefix(root) or "/" if f"{path}/".startswith(f"{root}/") else path}
        await app(scope, receive, send)

    return tidied


class RequireKey:
    """Middleware that answers 401 unless a request has one of the keys."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key) for key in keys if key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._admits(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        error = ApiError(
            401, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.", code="invalid_api_key"
        )
        await error.response({"www-authenticate": "Bearer"}, scope["path"])(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        offered = _digest(key.strip() if scheme.lower() == "bearer" else ""), _digest(headers.get("x-api-key", ""))
        # Every digest is compared, so the time tells neither a key's length nor which one matched.
        return sum(hmac.compare_digest(one, digest) for one in offered for digest in self._digests) > 0


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
