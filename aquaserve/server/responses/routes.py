"""The route of the Responses API."""

from fastapi import FastAPI, Response

from aquaserve.frontend.input_processor import PreparedRequest
from aquaserve.server.http.errors import RESPONSES_PATH
from aquaserve.server.http.generation import GenerationResponse
from aquaserve.server.http.limits import Service
from aquaserve.server.responses.reply import ResponsesReply
from aquaserve.server.responses.request import ResponsesBody
from aquaserve.server.responses.store import ResponseStore
from aquaserve.system.errors import InvalidRequest


def add_responses_route(app: FastAPI, service: Service, names: list[str]) -> None:
    """The store is `app.state.responses`, where a replica looks before it takes a request."""
    inputs, app.state.responses = service.frontend.inputs, (store := ResponseStore())

    def translate(id: str, raw: bytes) -> tuple[PreparedRequest, ResponsesReply]:
        body = ResponsesBody.parse(raw, names).with_history(store)
        try:
            prepared = inputs.prepare(body.to_request(inputs.defaults))
        except InvalidRequest as error:
            error.param = "input" if error.param == "messages" else error.param
            raise
        return prepared, ResponsesReply(id, names[0], body, prepared.prompt_tokens, store)

    @app.post(RESPONSES_PATH)
    async def responses() -> Response:
        return GenerationResponse(service, translate, "resp_")
