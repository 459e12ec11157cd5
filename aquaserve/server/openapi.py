"""The OpenAPI document. FastAPI can't write it, since the routes parse their own bodies and write their own replies.

The schemas come from the models that parse requests and from those that write replies.
"""

from typing import Any

from pydantic.json_schema import models_json_schema

from aquaserve.config.settings import Config
from aquaserve.engine.info import EngineInfo
from aquaserve.frontend.request import MAX_CHOICES
from aquaserve.server.anthropic.request import MessagesBody
from aquaserve.server.http.cache_reset import RESET_PATH, ResetQuery
from aquaserve.server.http.errors import Error
from aquaserve.server.http.guards import OPEN_PATHS
from aquaserve.server.openai import responses as api
from aquaserve.server.openai.requests import MAX_DETOKENIZED, MAX_LISTED_TOKENS, ChatBody, CompletionBody
from aquaserve.server.responses.request import ResponsesBody
from aquaserve.system.version import __version__

Schema = dict[str, Any]

_STRING, _INTEGER, _NUMBER, _BOOLEAN, _NULL = (
    {"type": kind} for kind in ("string", "integer", "number", "boolean", "null")
)
_CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_FAILURES = {
    400: "The request is not valid.",
    401: "The API key is missing or wrong.",
    404: "The model is not served.",
    408: "The client was too slow to send or to read.",
    413: "The body is too large.",
    429: "The queue is full.",
    500: "The request failed inside the server.",
    503: "The engine has stopped.",
}
_OF_ANY_BODY = (400, 404, 408, 413, 429)


def document(config: Config, info: EngineInfo) -> Schema:
    def operation(summary: str, content: Schema, failures: tuple[int, ...] = (), body: str = "") -> Schema:
        responses = {"200": {"description": summary, "content": content}}
        responses |= {str(status): _failure(status) for status in failures}
        request = {"requestBody": {"required": True, "content": _json(body)}} if body else {}
        return {"summary": summary, **request, "responses": responses}

    def generation(summary: str, body: str, kind: str) -> Schema:
        summary += f" In a stream, each event is a {kind}Chunk or an Error, and the last is [DONE]."
        content: Schema = _json(kind) | {"text/event-stream": {}}
        return operation(summary, content, (*_OF_ANY_BODY, 500, 503), body)

    def as_another(summary: str, body: str, error: str = "") -> Schema:
        """A route whose replies its API's maker describes."""
        any_object = {"application/json": {"schema": {"type": "object"}}}
        described = operation(summary, any_object | {"text/event-stream": {}}, (*_OF_ANY_BODY, 500, 503), body)
        for status, failure in described["responses"].items():
            failure["content"] = failure["content"] if error or status == "200" else any_object
        return described

    names = {"enum": config.model_names}
    model_id = {"name": "id", "in": "path", "required": True, "schema": _STRING, "example": config.model_names[0]}
    switches = [{"name": name, "in": "query", "schema": _BOOLEAN} for name in ResetQuery.model_fields]
    paths: dict[str, dict[str, Schema]] = {
        "/v1/chat/completions": {"post": generation("The next message of a chat.", "ChatBody", "ChatCompletion")},
        "/v1/completions": {"post": generation("The continuation of a prompt.", "CompletionBody", "Completion")},
        "/v1/responses": {"post": as_another("A response, as in OpenAI's Responses API.", "ResponsesBody", "Error")},
        "/v1/messages": {"post": as_another("A message, as in Anthropic's Messages API.", "MessagesBody")},
        "/v1/messages/count_tokens": {"post": as_another("The input_tokens of such a request.", "MessagesBody")},
        "/v1/models": {"get": operation("The model, under each of its names.", _json("Models"))},
        "/v1/models/{id}": {"get": operation("The model.", _json("Model"), (404,)) | {"parameters": [model_id]}},
        "/tokenize": {"post": operation("A text's or a chat's tokens.", _json("Tokens"), _OF_ANY_BODY, "TokenizeBody")},
        "/detokenize": {"post": operation("The tokens' text.", _json("Text"), _OF_ANY_BODY, "DetokenizeBody")},
        "/tokenizer_info": {"get": operation("The special tokens and the chat template.", _json("TokenizerInfo"))},
        "/version": {"get": operation("The server's version.", {"application/json": {}})},
        RESET_PATH: {
            "post": operation("Whether the cached prefixes were forgotten.", {"application/json": {}}, (400, 503))
            | {"parameters": switches}
        },
        "/health": {"get": operation("The engine is idle or making progress.", {}, (503,))},
        "/metrics": {"get": operation("Prometheus metrics.", {"text/plain": {}})},
        "/openapi.json": {"get": operation("This document.", {"application/json": {}})},
        "/": {"get": operation("A page that chats with the model.", {"text/html": {}})},
    }
    components: Schema = {"schemas": _requests(names, info, config.chat.max_logprobs) | _replies()}
    if config.server.api_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for closed in (one for path in paths.keys() - OPEN_PATHS for one in paths[path].values()):
            closed["security"] = [{"key": []}]
            closed["responses"]["401"] = _failure(401)
    about = {"title": "aquaserve", "version": __version__}
    servers = {"servers": [{"url": config.server.root_path}]} if config.server.root_path else {}
    return {"openapi": "3.1.0", "info": about, **servers, "paths": paths, "components": components}


def _requests(names: Schema, info: EngineInfo, max_logprobs: int) -> dict[str, Schema]:
    bodies = [(kind, "validation") for kind in (ChatBody, CompletionBody, ResponsesBody, MessagesBody)]
    schemas = models_json_schema(bodies, ref_template=_ref("{model}")["$ref"])[1]["$defs"]  # type: ignore[arg-type]
    chat, completion, message = (schemas[name]["properties"] for name in ("ChatBody", "CompletionBody", "Message"))

    # What the models don't show: the shapes that their validators convert, and the ranges that the engine checks.
    token = _between(0, info.vocab_size - 1, _INTEGER)
    prompt = _either(_STRING | {"minLength": 1}, _list(token, minItems=1))
    completion["prompt"] = _either(prompt, _list(prompt, minItems=1, maxItems=MAX_CHOICES))
    alternatives = chat["top_logprobs"] = _between(0, max_logprobs, _INTEGER)
    completion["logprobs"] = _either(alternatives, {"const": False})
    part = {"type": "object", "properties": {"type": {"const": "text"}, "text": _STRING}, "required": ["text"]}
    message["content"] = _either(_STRING, _list(part))
    listed = {"ResponsesBody": ["input"], "InputItem": ["content", "summary", "output"], "MessagesBody": ["system"]}
    for name, own in (listed | {"Turn": ["content"], "ContentBlock": ["content"]}).items():
        schemas[name]["properties"] |= {key: _either(_STRING, schemas[name]["properties"][key]) for key in own}
    for fields in (chat, completion):
        fields |= dict.fromkeys(("top_p", "min_p"), _between(0, 1))
        fields |= dict.fromkeys(("presence_penalty", "frequency_penalty"), _between(-2, 2))
        fields |= dict.fromkeys(("max_tokens", "max_completion_tokens"), _between(-1, info.max_model_len, _INTEGER))
        fields["min_tokens"] = _between(0, info.max_model_len, _INTEGER)
        fields |= {
            "model": names,
            "priority": _INTEGER,
            "prompt_logprobs": alternatives,
            "return_progress": _BOOLEAN,
            "temperature": _NUMBER | {"minimum": 0},
            "repetition_penalty": _NUMBER | {"exclusiveMinimum": 0},
            "stop": _either(fields["stop"]["items"], fields["stop"]),
            "stop_token_ids": _list(token, maxItems=MAX_LISTED_TOKENS),
            "logit_bias": _map(_between(-100, 100))
            | {"propertyNames": {"pattern": "^[0-9]+$"}, "maxProperties": MAX_LISTED_TOKENS},
        }

    shared = {"model": names, "add_special_tokens": _BOOLEAN, "return_token_strs": _BOOLEAN}
    schemas |= {
        "TokenizeTextBody": _body("prompt", shared | {"prompt": _STRING}),
        "TokenizeChatBody": _body("messages", shared | {name: chat[name] for name in _CHAT_FIELDS}),
        "DetokenizeBody": _body("tokens", {"model": names, "tokens": _list(token, maxItems=MAX_DETOKENIZED)}),
    }
    for schema in schemas.values():
        schema.pop("description", None)  # a docstring, which is not for clients
        for name, field in schema["properties"].items():
            if name not in schema.get("required", ()) and _NULL not in (field, *field.get("anyOf", ())):
                schema["properties"][name] = _or_null(field)  # a null counts as absent
    return schemas | {"TokenizeBody": {"oneOf": [_ref("TokenizeTextBody"), _ref("TokenizeChatBody")]}}


def _replies() -> dict[str, Schema]:
    models: list[Any] = [(model, "serialization") for model in (*api.Response.__subclasses__(), api.Completion, Error)]
    return models_json_schema(models, ref_template=_ref("{model}")["$ref"])[1]["$defs"]


def _body(required: str, fields: dict[str, Any]) -> Schema:
    return {"type": "object", "properties": fields, "required": [required]}


def _list(items: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _between(low: int, high: int, kind: Schema = _NUMBER) -> Schema:
    return kind | {"minimum": low, "maximum": high}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _or_null(schema: Schema) -> Schema:
    return _either(schema, _NULL)


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(name: str) -> Schema:
    return {"application/json": {"schema": _ref(name)}}


def _failure(status: int) -> Schema:
    return {"description": _FAILURES[status], "content": _json("Error")}
