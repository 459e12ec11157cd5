"""The server's settings. No heavy imports, so that the command line parses them at once."""

from dataclasses import dataclass, field

TOOL_PARSERS = ("hermes", "llama3_json", "granite")
REASONING_PARSERS = ("qwen3", "deepseek_r1")


@dataclass(frozen=True)
class ServerConfig:
    name: str  # the model id that clients send
    root: str  # the hub name or folder that the operator gave
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free port
    max_unfinished: int = 4096  # choices running or waiting; more get a 429
    drain_seconds: float = 20  # for running requests after SIGTERM; Kubernetes kills at 30
    stall_seconds: float = 120  # a step that takes longer is a hang
    chat_template: str | None = None  # Jinja source that replaces the model's own
    tool_parser: str | None = None  # one of TOOL_PARSERS; if unset, the chat template suggests it
    reasoning_parser: str | None = None  # one of REASONING_PARSERS
    aliases: tuple[str, ...] = ()  # other model ids that the planner accepts; replies always carry `name`
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # with none, every client is served
    allowed_origins: tuple[str, ...] = ()  # of web pages that may call us; with none there is no CORS
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False
