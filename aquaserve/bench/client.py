"""Sends streamed requests to an OpenAI-compatible server, and notes when each token arrives."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from aquaserve.system.errors import UserError

Message = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """One request to send: a prompt and its limit on output tokens."""

    prompt: str | list[int] | tuple[Message, ...]  # messages go to the chat route, the others to /v1/completions
    max_tokens: int


@dataclass
class Reply:
    """One request's result, filled in as it streams. Times are by `perf_counter`, and counts from `usage`."""

    due: float = field(default_factory=perf_counter)
    sent: float = 0.0
    end: float = 0.0
    times: list[float] = field(default_factory=list)  # of each chunk of output; at least one, unless it failed
    pieces: list[str] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    finished: bool = False
    status: int = 0
    error: str | None = None

    @property
    def first_token(self) -> float:
        return self.times[0] - self.due

    @property
    def per_token(self) -> float | None:
        """The mean time per output token after the first, or None if the output came in one chunk."""
        if len(self.times) < 2 or self.output_tokens < 2:
            return None
        return (self.times[-1] - self.times[0]) / (self.output_tokens - 1)


class _ReplyError(Exception):
    """A reply that failed or broke the protocol. The message goes into the report."""


def _one_line(text: str) -> str:
    """Makes a server's message safe for the terminal: one short line, with no control characters."""
    return "".join(letter for letter in " ".join(text.split())[:300] if letter.isprintable())


def _error_message(body: str) -> str:
    with suppress(ValueError, AttributeError):
        error = (found := json.loads(body)).get("error", found)
        return str(error.get("message", body) if isinstance(error, dict) else error)
    return body


def _count(usage: Mapping[str, Any], name: str) -> int:
    if not isinstance(value := usage.get(name) or 0, int):
        raise TypeError(name)
    return value


def _record_chunk(reply: Reply, chunk: Mapping[str, Any], now: float) -> None:
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        text, finish = choice.get("text", delta.get("content")), choice.get("finish_reason")
        if text:
            reply.pieces.append(str(text))
        if text or delta.get("reasoning") or delta.get("reasoning_content") or delta.get("tool_calls"):
            reply.times.append(now)
        elif text == "" and not finish and "role" not in delta:
            reply.times.append(now)  # a token with no text. The role alone, which may precede the prefill, is none.
        if finish:
            reply.finished, reply.times[:1] = True, reply.times[:1] or [now]
    if usage := chunk.get("usage"):
        reply.prompt_tokens, reply.output_tokens = _count(usage, "prompt_tokens"), _count(usage, "completion_tokens")
        reply.cached_tokens = _count(usage.get("prompt_tokens_details") or {}, "cached_tokens")


async def _read_stream(response: aiohttp.ClientResponse, reply: Reply) -> None:
    rest = b""
    async for data in response.content.iter_any():
        now = perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (event := line[5:].strip()) in (b"", b"[DONE]"):
                continue
            text = event.decode(errors="replace")
            try:
                if (chunk := json.loads(text)).get("error"):
                    raise _ReplyError(f"in the stream: {_error_message(text)}")
                _record_chunk(reply, chunk, now)
            except (ValueError, TypeError, AttributeError):
                raise _ReplyError("The stream has an event that is not a completion chunk.") from None
    if not reply.finished:
        raise _ReplyError("The stream ended with no finish_reason.")
    if not reply.prompt_tokens:
        raise _ReplyError("The stream had no usage, though stream_options asked for it.")


async def _on_reuse(_: aiohttp.ClientSession, context: SimpleNamespace, __: object) -> None:
    if context.trace_request_ctx is not None:
        context.trace_request_ctx["reused"] = True


async def _post(session: aiohttp.ClientSession, url: str, body: Mapping[str, Any]) -> aiohttp.ClientResponse:
    """Posts, and retries if the server had closed a reused connection, as llama-server does after each stream."""
    while True:
        connection = {"reused": False}
        try:
            return await session.post(url, json=body, allow_redirects=False, trace_request_ctx=connection)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            if not connection["reused"]:
                raise


def api_root(url: str) -> str:
    """The API's base URL, from a bare address (which gets /v1), a client's base URL or one of its routes."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError(f"{url!r} is not a server's address, such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query:
        raise UserError("The address has a user name or a query, which would end up in the report. Use --api-key.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


@dataclass
class Client:
    """Sends streamed requests for one model to one server, and times their replies."""

    session: aiohttp.ClientSession
    root: str
    model: str
    fields: dict[str, Any] = field(default_factory=lambda: {"ignore_eos": True})  # sent with every request
    chat_limit: str = "max_tokens"

    async def send(self, call: Call, reply: Reply | None = None) -> Reply:
        """Sends a call, and puts any failure in the reply's `error`. Pass `reply` to set `due` or watch it fill."""
        reply = reply or Reply()
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}, **self.fields}
        if isinstance(call.prompt, tuple):
            route, body = "chat/completions", body | {"messages": call.prompt, self.chat_limit: call.max_tokens}
        else:
            route, body = "completions", body | {"prompt": call.prompt, "max_tokens": call.max_tokens}
        reply.sent = perf_counter()
        try:
            async with await _post(self.session, f"{self.root}/{route}", body) as response:
                reply.status = response.status
                if response.status != 200:
                    message = _error_message(await response.text(errors="replace"))
                    raise _ReplyError(f"HTTP {response.status}: {message}")
                await _read_stream(response, reply)
        except (_ReplyError, aiohttp.ClientError, OSError) as error:
            reply.error = _describe_error(error, self.session)
        reply.end = perf_counter()
        return reply


def _describe_error(error: Exception, session: aiohttp.ClientSession) -> str:
    if isinstance(error, TimeoutError):
        return f"Not done within {session.timeout.total:g} s."
    return _one_line(str(error) if isinstance(error, _ReplyError) else f"{type(error).__name__}: {error}")


async def _only_model(session: aiohttp.ClientSession, root: str) -> str:
    try:
        async with session.get(f"{root}/models", allow_redirects=False) as response:
            status, body = response.status, await response.text(errors="replace")
    except (aiohttp.ClientError, OSError) as error:
        raise UserError(f"Can't reach {root}. {_describe_error(error, session)}") from None
    if status != 200:
        advice = "Check --api-key." if status in (401, 403) else "Check the address, or name the model with --model."
        raise UserError(f"{root}/models answered HTTP {status} ({_one_line(_error_message(body))}). {advice}")
    try:
        names = [str(model["id"]) for model in json.loads(body)["data"]]
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{root}/models is not a list of models. Is that an OpenAI-compatible server?") from None
    if len(names) != 1:
        raise UserError(f"{root} has {len(names)} models. Pick one with --model: {_one_line(', '.join(names))}")
    return names[0]


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, key: str | None = None, timeout: float = 600
) -> AsyncIterator[Client]:
    root = api_root(url)
    if key and not (key.isascii() and key.isprintable()):
        raise UserError("The API key has a character that can't go in a header, such as a line break.")
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {})
    (trace := aiohttp.TraceConfig()).on_connection_reuseconn.append(_on_reuse)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # or requests would queue here
        trace_configs=[trace],
        headers=headers,
        timeout=aiohttp.ClientTimeout(timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield Client(session, root, model or await _only_model(session, root))
