"""Reads a request to forget the cached prefixes, in vLLM's words."""

from starlette.requests import Request

from aquaserve.engine.loop import CacheReset
from aquaserve.server.http.json_body import JsonObject, validated

RESET_PATH = "/reset_prefix_cache"


class ResetQuery(JsonObject):
    """The route's query."""

    reset_running_requests: bool = False
    reset_external: bool = False


def read_reset(request: Request) -> CacheReset:
    query = validated(ResetQuery, dict(request.query_params))
    return CacheReset(query.reset_running_requests, query.reset_external)
