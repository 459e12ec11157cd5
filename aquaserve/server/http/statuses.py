"""Counts replies by route and status, under the name that vLLM gives that counter."""

from prometheus_client import CollectorRegistry, Counter, disable_created_metrics, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

DISCONNECTED = 499  # nginx's status for a client that left before any reply
# Labels come from these alone, so that no client can make the metric grow.
ROUTES = frozenset(
    {
        *("/", "/health", "/metrics", "/openapi.json", "/version", "/reset_prefix_cache"),
        *("/tokenize", "/detokenize", "/tokenizer_info", "/v1/models", "/v1/models/{id}"),
        *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    }
)
_METHODS = ("GET", "HEAD", "POST", "OPTIONS")


class StatusCounts:
    """The counter, and the middleware that feeds it."""

    def __init__(self, model_name: str) -> None:
        disable_created_metrics()
        self._name, self._registry = model_name, CollectorRegistry()
        labels = "model_name", "handler", "method", "status", "code"
        self._counter = Counter("http_requests", "HTTP requests answered.", labels, registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or scope["path"] in ("/health", "/metrics"):
                return await app(scope, receive, send)
            answered = False

            async def watch(message: Message) -> None:
                nonlocal answered
                if message["type"] == "http.response.start":
                    answered = True
                    self._count(scope, message["status"])
                await send(message)

            try:
                await app(scope, receive, watch)
            except Exception:
                if not answered:
                    self._count(scope, 500)
                raise
            if not answered:
                self._count(scope, DISCONNECTED)

        return counted

    def _count(self, scope: Scope, code: int) -> None:
        route = "/v1/models/{id}" if scope["path"].startswith("/v1/models/") else scope["path"]
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._counter.labels(self._name, route if route in ROUTES else "none", method, f"{code // 100}xx", code).inc()
