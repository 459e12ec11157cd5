"""The routes."""

import json
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from aquaserve.engine.client import EngineClient
from aquaserve.frontend.input_processor import InputProcessor
from aquaserve.server import openapi
from aquaserve.server.config import ServerConfig
from aquaserve.server.http import playground
from aquaserve.server.http.cors import with_cors
from aquaserve.server.http.errors import ApiError, unknown_model
from aquaserve.server.http.generation import GenerationResponse
from aquaserve.server.http.keys import RequireKey
from aquaserve.server.http.limits import Service
from aquaserve.server.http.metrics import CONTENT_TYPE, Metrics
from aquaserve.server.openai.tokenizer_routes import TokenizerRoutes


def make_app(engine: EngineClient, planner: InputProcessor, config: ServerConfig) -> FastAPI:
    app = FastAPI(openapi_url=None)
    planner.aliases = config.aliases
    metrics = Metrics(config.name, engine, planner.info)
    service = Service(engine, planner, metrics, config.max_unfinished)
    tokenizer = TokenizerRoutes(service)
    document = json.dumps(openapi.document(config, planner.info))
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "aquaserve",
        "root": config.root,
        "max_model_len": planner.info.max_model_len,
    }
    cards = {name: {"id": name, **card} for name in (config.name, *config.aliases)}

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return GenerationResponse(service, planner.chat, "chatcmpl")

    @app.post("/v1/completions")
    async def completions() -> Response:
        return GenerationResponse(service, planner.completion, "cmpl")

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{id:path}")
    async def model(id: str) -> Response:
        if not id:  # a trailing slash
            return await models()
        return JSONResponse(cards[id]) if id in cards else unknown_model(config.name).response({})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await tokenizer.answer(request, tokenizer.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await tokenizer.answer(request, tokenizer.detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(tokenizer.info())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return ApiError(503, engine.failure).response({}) if engine.failure else Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE)

    @app.get("/openapi.json")
    async def describe() -> Response:
        return Response(document, media_type="application/json")

    @app.get("/")
    async def page() -> Response:
        return playground.page()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:100]}"
        return ApiError(error.status_code, message).response(dict(error.headers or {}))

    if config.api_keys:
        app.add_middleware(RequireKey, keys=config.api_keys)
    app.add_middleware(with_cors, config)  # last, so outermost
    return app
