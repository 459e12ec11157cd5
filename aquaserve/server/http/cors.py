"""Which web pages may call the server."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from aquaserve.server.config import ServerConfig


def with_cors(app: ASGIApp, config: ServerConfig) -> ASGIApp:
    """It goes outermost: a preflight has no key, and a page must be able to read a 401."""
    if not config.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=config.allowed_origins,
        allow_methods=config.allowed_methods,
        allow_headers=config.allowed_headers,
        allow_credentials=config.allow_credentials,
        expose_headers=("x-request-id", "retry-after"),
    )
