"""The page at `/`: a chat, beside live figures from /metrics. It is one document, so that it needs one route."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from fastapi import Response


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@cache
def _assemble() -> tuple[str, str]:
    """The document, and a policy under which only its own style and script run."""

    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    style, script = read("style.css"), "".join(map(read, ("api.js", "markdown.js", "chat.js", "dashboard.js")))
    html = read("index.html").replace("<style>", f"<style>{style}").replace("</script>", f"{script}</script>")
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return html, policy


def page() -> Response:
    html, policy = _assemble()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return Response(html, headers=headers, media_type="text/html")
