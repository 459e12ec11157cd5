"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import field_validator
from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from aquaserve.server.http.errors import ApiError
from aquaserve.server.http.limits import Service
from aquaserve.server.openai.requests import Body, unsupported
from aquaserve.tokenizer.detokenizer import Detokenizer
from aquaserve.tokenizer.tokenizer import check_bytes
from aquaserve.worker.request import InvalidRequest

MAX_TEXT_BYTES = 1 << 20  # or 8 a token of the context. Tokenizing takes up to 350 times a text's size in memory.
MAX_DETOKENIZED = 1 << 20  # tokens, each of which may stand for a hundred bytes
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class _TokenizeBody(Body):
    refused: ClassVar = {}

    prompt: str | None = None
    messages: Any = None  # the planner checks a chat
    return_token_strs: bool = False


class _DetokenizeBody(Body):
    refused: ClassVar = {}

    tokens: list[Any]

    @field_validator("tokens")
    @classmethod
    def _are_ids(cls, tokens: list[Any]) -> list[int]:
        if len(tokens) > MAX_DETOKENIZED or not set(map(type, tokens)) <= {int}:
            raise ValueError(f"must be a list of at most {MAX_DETOKENIZED} token ids")
        return tokens


class TokenizerRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._planner = service.planner
        self._pretrained = service.planner.tokenizer.pretrained

    async def answer(self, request: Request, work: Callable[[bytes], bytes]) -> Response:
        try:
            reply = await self._service.take(request, work)
        except ClientDisconnect:
            return Response(status_code=400)  # which nobody reads
        except Exception as cause:
            return ApiError.of(cause).response({})
        return Response(reply, media_type="application/json")

    def tokenize(self, raw: bytes) -> bytes:
        planner, body = self._planner, _TokenizeBody.parse(raw)
        planner.check_model(body)
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("The body must have either prompt or messages.", "prompt")
        most = max(MAX_TEXT_BYTES, 8 * planner.info.max_model_len)
        if body.prompt is not None:
            check_bytes(body.prompt.encode(), most, "prompt")
            add_bos = body.add_special_tokens is not False
            tokens = list(planner.tokenizer.encode(body.prompt, sys.maxsize, add_bos).tokens)
        elif body.add_special_tokens:
            raise unsupported("add_special_tokens")
        else:
            tokens = planner.chat_tokens(raw, most)
        spelled = self._pretrained.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return to_json(
            {"count": len(tokens), "max_model_len": planner.info.max_model_len, "tokens": tokens, "token_strs": spelled}
        )

    def detokenize(self, raw: bytes) -> bytes:
        planner, body = self._planner, _DetokenizeBody.parse(raw)
        planner.check_model(body)
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < planner.info.vocab_size:
            last = planner.info.vocab_size - 1
            raise InvalidRequest(f"tokens has a token id outside the vocabulary, 0 to {last}.", "tokens")
        detokenizer = Detokenizer(planner.tokenizer.vocabulary)
        return to_json({"prompt": "".join([detokenizer.push(token) for token in body.tokens]) + detokenizer.flush()})

    def info(self) -> dict[str, Any]:
        """What clients read of tokenizer_config.json. The rest of it may name the server's files."""
        return {
            "tokenizer_class": type(self._pretrained).__name__,
            **{name: getattr(self._pretrained, name) for name in SPECIAL_TOKENS},
            "model_max_length": self._planner.info.max_model_len,
            "chat_template": self._planner.tokenizer.template.source,
        }
