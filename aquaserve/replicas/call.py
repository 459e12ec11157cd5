"""What passes between the gateway and a replica."""

import contextlib
import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from aquaserve.server.anthropic.request import BILLING_HEADER
from aquaserve.server.http.errors import MESSAGES_PATH, RESPONSES_PATH
from aquaserve.server.responses.store import response_of


@dataclass(frozen=True)
class Call:
    """An HTTP request, read to its end."""

    scope: dict[str, Any]
    body: bytes = b""
    refused_by: frozenset[str] = frozenset()

    def transcript(self) -> bytes | None:
        """Bytes that begin alike where prompts do, with no tokenizer. None if the call has no prompt."""
        if not self.scope["path"].startswith("/v1/"):
            return None
        # Whatever is wrong with a body is for a replica to name.
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError):
            fields = from_json(self.body)
            if self.scope["path"].endswith("/chat/completions"):
                turns = [(message["role"], message.get("content")) for message in fields["messages"]]
                text = b"".join(map(to_json, [fields.get("tools"), *turns]))
            elif self.scope["path"] in (RESPONSES_PATH, MESSAGES_PATH):
                parts = (fields.get(key) for key in ("instructions", "system", "input", "messages"))
                said = b"\0".join(text.encode() for text in _texts(list(parts)))
                text = to_json(fields.get("tools")) + said if said and not fields.get("previous_response_id") else b""
            else:
                prompt = fields["prompt"]
                if isinstance(prompt, list) and not isinstance(prompt[0], int):
                    prompt = prompt[0]
                text = prompt.encode() if isinstance(prompt, str) else array("I", prompt).tobytes()
            return hashlib.sha256(to_json(fields.get("cache_salt"))).digest()[:16] + text if text else None
        return None

    def stored_response(self) -> str | None:
        """The id of a response that the call needs, and that only the replica which made it has."""
        if self.scope["path"] == RESPONSES_PATH and (
            b"previous_response_id" in self.body or b"item_reference" in self.body
        ):
            with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
                fields = from_json(self.body)
                referred = (
                    response_of(item["id"]) for item in fields.get("input", ()) if item.get("type") == "item_reference"
                )
                return str(fields.get("previous_response_id") or next(referred, "")) or None
        return None


def _texts(value: Any) -> Iterator[str]:
    """The texts in nested blocks or items. Clients move marks for caching about, and turn strings into blocks."""
    if isinstance(value, str) and not value.startswith(BILLING_HEADER):
        yield value
    elif isinstance(value, list | dict):
        for inner in value if isinstance(value, list) else map(value.get, ("text", "content", "arguments", "output")):
            yield from _texts(inner)


@dataclass(frozen=True)
class Refusal:
    """The answer of a replica whose engine is gone, or that lacks a stored response. Another may be asked."""

    replica: str
    reason: str
