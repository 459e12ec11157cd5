"""The routes of the Messages API."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from aquaserve.frontend.input_processor import PreparedRequest, encode_chat, most_text_bytes
from aquaserve.server.anthropic.reply import MessagesReply
from aquaserve.server.anthropic.request import MessagesBody
from aquaserve.server.http.errors import MESSAGES_PATH
from aquaserve.server.http.generation import GenerationResponse
from aquaserve.server.http.limits import Service


def add_messages_routes(app: FastAPI, service: Service, names: list[str]) -> None:
    inputs = service.frontend.inputs

    def translate(id: str, raw: bytes) -> tuple[PreparedRequest, MessagesReply]:
        body = MessagesBody.parse(raw, names)
        prepared = inputs.prepare(body.to_request(inputs.defaults))
        return prepared, MessagesReply(id, names[0], body.stream, prepared.prompt_tokens)

    def count(raw: bytes) -> Response:
        chat, most = MessagesBody.parse(raw, names).to_chat(), most_text_bytes(service.engine.info.max_model_len)
        return JSONResponse({"input_tokens": len(encode_chat(inputs.tokenizer, chat, max_bytes=most).tokens)})

    @app.post(MESSAGES_PATH)
    async def messages() -> Response:
        return GenerationResponse(service, translate, "msg_")

    @app.post(f"{MESSAGES_PATH}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await service.answer(request, count)
