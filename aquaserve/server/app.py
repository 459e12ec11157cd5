"""The application: each dialect's routes, and those that belong to none."""

import logging
from functools import lru_cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from aquaserve.config.settings import Config
from aquaserve.engine.client import EngineClient, EngineUnavailable
from aquaserve.frontend.frontend import Frontend
from aquaserve.server import openapi
from aquaserve.server.anthropic.routes import add_messages_routes
from aquaserve.server.http import playground
from aquaserve.server.http.cache_reset import RESET_PATH, read_reset
from aquaserve.server.http.errors import ApiError
from aquaserve.server.http.guards import with_guards
from aquaserve.server.http.limits import Service
from aquaserve.server.http.metrics import CONTENT_TYPE, Metrics
from aquaserve.server.http.statuses import StatusCounts
from aquaserve.server.http.tracing import Tracer
from aquaserve.server.openai.routes import OpenAIRoutes
from aquaserve.server.responses.routes import add_responses_route
from aquaserve.system.errors import InvalidRequest
from aquaserve.system.version import __version__

logger = logging.getLogger("aquaserve")


async def start_app(engine: EngineClient, config: Config) -> tuple[FastAPI, Frontend]:
    """Waits for the engine, tells the operator what they got, and returns the application that serves it."""
    frontend = await Frontend.start(engine, config.model.path, config.chat)
    engine.share(frontend.inputs.grammar_vocabulary)
    for line in engine.info.summary:
        logger.info("%s", line)
    if not frontend.inputs.tokenizer.has_chat_template:
        logger.warning("The model has no chat template, so it answers only /v1/completions.")
    if not frontend.inputs.grammar_vocabulary:
        logger.warning("llguidance is not installed, so structured output and required tool calls are refused.")
    return _make_app(engine, frontend, config), frontend


def _make_app(engine: EngineClient, frontend: Frontend, config: Config) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics(config.model_names[0], engine)
    endpoint, statuses = config.server.otlp_traces_endpoint, StatusCounts(config.model_names[0])
    app.state.tracer = Tracer(endpoint, config.model_names[0]) if endpoint else None
    service = Service(engine, frontend, metrics, config.server.max_unfinished, app.state.tracer)
    OpenAIRoutes(service, config).add_to(app)
    add_responses_route(app, service, config.model_names)
    add_messages_routes(app, service, config.model_names)
    document = lru_cache(1)(partial(openapi.document, config))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return ApiError(503, engine.failure).response({}) if engine.failure else Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        own = b"" if config.server.behind_gateway else statuses.text()
        return Response(metrics.text() + own, media_type=CONTENT_TYPE)

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.post(RESET_PATH)
    async def reset(request: Request) -> Response:
        try:
            return JSONResponse({"success": await engine.reset_prefix_cache(read_reset(request))})
        except (EngineUnavailable, InvalidRequest) as error:
            return ApiError.of(error).response({})

    @app.get("/openapi.json")
    def describe() -> Response:
        return JSONResponse(document(engine.info))

    @app.get("/")
    async def page() -> Response:
        return playground.page()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:100]}"
        return ApiError(error.status_code, message).response(dict(error.headers or {}), request.scope["path"])

    app.add_middleware(with_guards, config.server, statuses)
    return app
