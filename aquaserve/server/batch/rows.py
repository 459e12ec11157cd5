"""The rows of a batch file, and the lines that answer them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aquaserve.system.errors import UserError
from aquaserve.system.user_files import read_text

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


@dataclass(frozen=True, slots=True)
class Row:
    """One request. Its id follows from what it asks and of whom, so an answer to anything else is never reused."""

    id: str
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    fault: str = ""  # why it can't be sent


def read_rows(path: Path, settings: str) -> list[Row]:
    """A row for each line that is not blank. `settings` spells out all else that answers depend on."""
    rows, seen = [], dict[str, int]()
    for number, line in enumerate(read_text(path).split("\n"), 1):  # not splitlines: U+2028 is legal in a string
        if line.strip():
            rows.append(_row(line, number, seen, settings))
    if all(row.fault for row in rows):
        raise UserError(f"{path} has no request in OpenAI's batch format. {rows[0].fault}")
    return rows


def _row(line: str, number: int, seen: dict[str, int], settings: str) -> Row:
    def identified(*parts: object) -> str:
        return "batch_req_" + hashlib.sha256(json.dumps([settings, *parts]).encode()).hexdigest()[:32]

    def faulty(fault: str, custom_id: str | None = None) -> Row:
        return Row(identified(number, line), custom_id, fault=f"Line {number} {fault}.")

    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        return faulty(f"is not JSON: {getattr(error, 'msg', 'it has too long a number or too deep a nesting')}")
    if not (isinstance(fields, dict) and isinstance(custom_id := fields.get("custom_id"), str)):
        return faulty("must be an object with a custom_id, which is a string")
    if (first := seen.setdefault(custom_id, number)) != number:
        return faulty(f"has the custom_id of line {first}", custom_id)
    if fields.get("url") not in ROUTES or str(fields.get("method") or "POST").upper() != "POST":
        return faulty(f"must have the method POST, and as its url one of {', '.join(ROUTES)}", custom_id)
    if not isinstance(body := fields.get("body"), dict):
        return faulty("must have a body, which is an object", custom_id)
    text = json.dumps(body | {"stream": False})
    return Row(identified(custom_id, fields["url"], text), custom_id, fields["url"], text.encode())


def result_line(row: Row, status: int = 0, request_id: str = "", body: Any = None) -> bytes:
    """A row's line of output. A failed one has its `error`, and also its `response` if it got as far as the server."""
    response = None if row.fault else {"status_code": status, "request_id": request_id, "body": body}
    error = {"code": "invalid_request", "message": row.fault} if row.fault else None
    if response and status != 200:
        error = {"code": body["error"]["code"] or body["error"]["type"], "message": body["error"]["message"]}
    return json.dumps({"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}).encode() + b"\n"
