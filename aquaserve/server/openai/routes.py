"""OpenAI's routes, and the tokenizer's in vLLM's shapes."""

import sys
import time
from functools import partial

from fastapi import FastAPI, Request, Response

from aquaserve.config.settings import Config
from aquaserve.frontend.input_processor import PreparedRequest, encode_chat, most_text_bytes
from aquaserve.server.http.errors import ApiError
from aquaserve.server.http.generation import GenerationResponse
from aquaserve.server.http.limits import Service
from aquaserve.server.openai import responses as api
from aquaserve.server.openai.reply import OpenAIReply
from aquaserve.server.openai.requests import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    unknown_model,
    unsupported,
)
from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.detokenizer import Detokenizer
from aquaserve.tokenizer.tokenizer import check_bytes


def _json(reply: api.Response) -> Response:
    return Response(reply.dump(), media_type="application/json")


class OpenAIRoutes:
    """The handlers of the OpenAI and tokenizer routes. Those that take a body run off the event loop."""

    def __init__(self, service: Service, config: Config) -> None:
        self._service, self._engine, self._inputs = service, service.engine, service.frontend.inputs
        self._names, self._root, self._created = config.model_names, str(config.model.model), int(time.time())

    def add_to(self, app: FastAPI) -> None:
        @app.post("/v1/chat/completions")
        async def chat() -> Response:
            return GenerationResponse(self._service, partial(self._translate, ChatBody), "chatcmpl-")

        @app.post("/v1/completions")
        async def completions() -> Response:
            return GenerationResponse(self._service, partial(self._translate, CompletionBody), "cmpl-")

        @app.get("/v1/models")
        async def models() -> Response:
            return _json(api.Models(object="list", data=[self._card(name) for name in self._names]))

        @app.get("/v1/models/{id:path}")
        async def model(id: str) -> Response:
            if not id:  # a trailing slash
                return await models()
            return (
                _json(self._card(id)) if id in self._names else ApiError.of(unknown_model(self._names[0])).response({})
            )

        @app.post("/tokenize")
        async def tokenize(request: Request) -> Response:
            return await self._service.answer(request, self._tokenize)

        @app.post("/detokenize")
        async def detokenize(request: Request) -> Response:
            return await self._service.answer(request, self._detokenize)

        @app.get("/tokenizer_info")
        async def tokenizer_info() -> Response:
            pretrained, template = self._inputs.tokenizer.pretrained, self._inputs.tokenizer.template.source
            fields = {name: getattr(pretrained, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
            fields |= {"tokenizer_class": type(pretrained).__name__, "chat_template": template}
            return _json(api.TokenizerInfo(model_max_length=self._engine.info.max_model_len, **fields))

    def _translate(self, kind: type[Body], id: str, raw: bytes) -> tuple[PreparedRequest, OpenAIReply]:
        body = kind.parse(raw, self._names)
        prepared = self._inputs.prepare(body.to_request(self._inputs.defaults))
        return prepared, OpenAIReply(id, self._names[0], body, prepared, self._service.frontend.vocabulary)

    def _card(self, name: str) -> api.Model:
        longest, created = self._engine.info.max_model_len, self._created
        return api.Model(
            id=name, object="model", created=created, owned_by="aquaserve", root=self._root, max_model_len=longest
        )

    def _tokenize(self, raw: bytes) -> Response:
        body, tokenizer = TokenizeBody.parse(raw, self._names), self._inputs.tokenizer
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("The body must have either prompt or messages.", "prompt")
        longest = self._engine.info.max_model_len
        most = most_text_bytes(longest)
        if body.prompt is not None:
            check_bytes(body.prompt.encode(), most, "prompt")
            tokens = list(tokenizer.encode(body.prompt, sys.maxsize, body.add_special_tokens is not False).tokens)
        elif body.add_special_tokens:
            raise unsupported("add_special_tokens")
        else:
            tokens = list(encode_chat(self._inputs.tokenizer, ChatBody.parse(raw).to_chat(), max_bytes=most).tokens)
        spelled = tokenizer.pretrained.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return _json(api.Tokens(count=len(tokens), max_model_len=longest, tokens=tokens, token_strs=spelled))

    def _detokenize(self, raw: bytes) -> Response:
        tokens, last = DetokenizeBody.parse(raw, self._names).tokens, self._engine.info.vocab_size - 1
        if tokens and not 0 <= min(tokens) <= max(tokens) <= last:
            raise InvalidRequest(f"tokens has a token id outside the vocabulary, 0 to {last}.", "tokens")
        detokenizer = Detokenizer(self._service.frontend.vocabulary)
        return _json(api.Text(prompt="".join([detokenizer.push(token) for token in tokens]) + detokenizer.flush()))
