"""What passes between the gateway and a replica."""

import contextlib
import hashlib
from array import array
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json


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
            else:
                prompt = fields["prompt"]
                if isinstance(prompt, list) and not isinstance(prompt[0], int):
                    prompt = prompt[0]
                text = prompt.encode() if isinstance(prompt, str) else array("I", prompt).tobytes()
            return hashlib.sha256(to_json(fields.get("cache_salt"))).digest()[:16] + text if text else None
        return None


@dataclass(frozen=True)
class Refusal:
    """The answer of a replica whose engine is gone. Nothing was begun, so another may be asked."""

    replica: str
    reason: str
