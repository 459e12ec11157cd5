"""Every setting, in sections. They are parsed once, and each part of the program receives only its own section."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from aquaserve.config.option import flag_of, option, options_of
from aquaserve.config.speculation import SpeculativeConfig, speculative_config
from aquaserve.config.values import (
    MAX_LOGPROBS,
    api_key,
    dtype_name,
    duration,
    generation_defaults,
    hub_token,
    json_object,
    logprob_count,
    number,
    quantization_name,
    share,
    size,
    size_or_auto,
    string_list,
    url_prefix,
    user_path,
)
from aquaserve.system import logs
from aquaserve.system.errors import UserError
from aquaserve.system.user_files import read_chat_template

CACHE_MODES = ("adaptive", "aqua", "direct", "exact")
TOOL_PARSERS = (
    *("hermes", "llama3_json", "granite", "mistral", "qwen3_coder", "qwen3_xml"),
    *("glm45", "pythonic", "olmo3", "openai"),
)
REASONING_PARSERS = ("qwen3", "deepseek_r1", "glm45", "mistral", "olmo3", "openai_gptoss")
USUAL_LOGPROBS = 20  # alternatives, as OpenAI allows
LARGE_GPU = 70 * 10**9  # bytes
DISK_CACHE_BYTES = 16 << 30
NO_MODEL = "Name a model: one on the Hugging Face hub, or a folder."

# The ways in which each mode may read a sealed page. "rebuilt" is a hot copy that was made from a record.
PATHS = {"adaptive": ("record", "hot", "rebuilt"), "aqua": ("record",), "direct": ("hot",), "exact": ()}
# The path by which `eval` answers tasks for each mode. A "resumed" conversation is one that waited as records.
EVAL_MODES = {
    "exact": "exact",
    "fp8": "fp8",
    "adaptive": "hot",
    "resumed": "rebuilt",
    "direct": "hot",
    "aqua": "record",
}

Section = TypeVar("Section")
_count = number(int, 1, 2**20)


@dataclass(frozen=True)
class ModelConfig:
    """The model, and the kernels that run it."""

    model: str | Path = option("", "the same as MODEL")
    dtype: str = option(
        "auto",
        "of the exact cache, and of weights that are not quantized",
        dtype_name,
        choices=("auto", "bfloat16", "float16", "float32"),
        unset="the checkpoint's, but on a GPU bfloat16 for float32",
    )
    kernels: str = option(
        "auto",
        "reference is plain PyTorch, and slow",
        choices=("auto", "cpu", "triton", "reference"),
        unset="triton on a GPU, else cpu",
    )
    revision: str | None = option(None, "a branch, tag or commit on the hub", unset="main")
    hf_overrides: dict[str, Any] | None = option(
        None, "a JSON object of fields to replace in config.json; each such set is calibrated apart", json_object
    )
    quantization: str | None = option(
        None,
        "fp8, int8 or int4 quantizes 16-bit weights; a quantized checkpoint needs no flag",
        quantization_name,
        other_names=("-q",),
    )
    tokenizer: str | None = option(None, "a name or a folder to take the tokenizer from", unset="MODEL")
    tokenizer_revision: str | None = option(None, "its branch, tag or commit", unset="main, or for MODEL --revision")
    download_dir: Path | None = option(None, "where models from the hub are kept", user_path, unset="HF_HUB_CACHE")
    hf_token: str | None = option(None, "for a gated or private model", hub_token, unset="HF_TOKEN", secret=True)
    tensor_parallel_size: int = option(
        1,
        "workers that share the model, each on a GPU or on some of the cores",
        number(int, 1, 1024),
        other_names=("-tp", "--tp", "--tensor-parallel"),
    )
    enable_expert_parallel: bool = option(
        False, "give each worker whole experts, and not a part of every one", other_names=("-ep",)
    )
    folder: Path | None = None  # where its files are, with the tokenizer, the overrides and the quantization applied
    keeps_fp32: bool = False  # on a GPU too, since pages on disk are found by the dtype that they were made in

    @property
    def path(self) -> Path:
        return self.folder or Path(self.model)


@dataclass(frozen=True)
class CalibrationConfig:
    """How the compressed cache is fitted to the model."""

    kv_method: str | None = option(
        None, "fisher spends bits where the model notices errors", choices=("fisher", "paper"), unset="fisher"
    )
    kv_bits: float | None = option(
        None, "a record's bits per value, scales included", number(float, 1, 8), unset="the least from 1.5 that will do"
    )
    kv_max_loss: float | None = option(None, "the rise in perplexity to accept, as 1% or 0.01", share, unset="1%")

    @property
    def method(self) -> str:
        return self.kv_method or "fisher"

    @property
    def max_loss(self) -> float:
        return self.kv_max_loss or 0.01

    @property
    def bits(self) -> float | None:
        """The record's width, or None if widths are to start narrow and grow until `max_loss` is met."""
        if self.method != "paper" or not self.kv_bits:
            return self.kv_bits
        if not 2 <= self.kv_bits < 4.5:
            raise UserError(f"--kv-method paper has grids for 2, 3 and 4 bits, not for {self.kv_bits:g}.")
        return float(round(self.kv_bits))


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The engine and its cache."""

    max_model_len: int | None = option(
        None, "tokens in a prompt and its output", size_or_auto, unset="the model's, or what fits"
    )
    max_num_seqs: int = option(256, "requests running at once", _count)
    max_num_batched_tokens: int | None = option(
        None, "tokens in a step", lambda text: _count(str(size(text))), unset="512; 2,048 on a GPU; 8,192 from 70 GB"
    )
    gpu_memory_utilization: float = option(0.9, "the share of a GPU's memory to take in all", number(float, 0.01, 1))
    enforce_eager: bool = option(False, "use no CUDA graphs")
    stall_seconds: float = option(120, "a step that takes longer is a hang, and is fatal", number(float, 1, 86400))
    kv_cache: str | None = option(
        None, "the cache's mode; one that is named waits for calibration", choices=CACHE_MODES, unset="adaptive"
    )
    kv_cache_memory_bytes: int | None = option(
        None, "the whole cache, scratch included", size, unset="up to 4 GiB, or what is left of a GPU's share"
    )
    kv_host_memory_bytes: int | None = option(
        None, "host memory for records", partial(size, least=0), unset="half of what is free on a GPU node, else 0"
    )
    kv_cache_dir: Path | None = option(None, "a folder that also keeps records, across restarts", Path)
    kv_cache_dir_bytes: int | None = option(None, "the most that it may hold", size, unset="16 GiB")
    kv_cache_dir_max_age: float | None = option(
        None, "its pages are deleted once unused for so long, such as 24h", duration, unset="never"
    )
    kv_bundle: Path | None = option(None, "a file that calibrate wrote", Path, unset="made once, and cached")
    enable_prefix_caching: bool = option(True, "reuse the pages of prompts that begin alike")
    speculative_config: SpeculativeConfig | None = option(
        None,
        "a JSON object that has tokens drafted, by ngram or by a draft model, and checked several at a time",
        speculative_config,
    )
    reserved_bytes: int = 0  # of the device, which the cache's default size leaves to a calibration beside it
    via_records: bool = False  # makes every hot copy a rebuilt one, to measure that path

    @property
    def cache_mode(self) -> str:
        """The mode to run in, once there is a bundle."""
        return self.kv_cache or "adaptive"

    def step_tokens(self, gpu_bytes: int) -> int:
        """The most tokens in a step, on a GPU of this size or with none. More would only hold up running streams."""
        return self.max_num_batched_tokens or (8192 if gpu_bytes >= LARGE_GPU else 2048 if gpu_bytes else 512)


@dataclass(frozen=True)
class ChatConfig:
    """How requests are rendered, sampled and ranked, and their replies limited and parsed."""

    chat_template: str | None = option(
        None, "Jinja, a file of it, or a JSON file with a chat_template", unset="the model's"
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "a JSON object of the template's variables, which a request's override", json_object
    )
    tool_call_parser: str | None = option(
        None, "the format of tool calls", choices=TOOL_PARSERS, unset="the template suggests it"
    )
    reasoning_parser: str | None = option(
        None, "gives thinking a field of its own", choices=REASONING_PARSERS, unset="by the API and the family"
    )
    generation_config: dict[str, Any] | None = option(
        None,
        "whose defaults for sampling: auto is the model's, vllm is nobody's, or a folder with a generation_config.json",
        generation_defaults,
        unset="auto",
    )
    override_generation_config: dict[str, Any] | None = option(
        None, "a JSON object of defaults for sampling; its max_new_tokens limits every reply", json_object
    )
    fit_max_tokens: bool = option(False, "lower a max_tokens that the context has no room for, rather than refuse it")
    seed: int | None = option(
        None,
        "requests with no seed draw theirs from this, in their order",
        number(int, -(2**63), 2**64),
        unset="random",
    )
    max_logprobs: int = option(
        USUAL_LOGPROBS, f"alternatives that a request may ask for, up to {MAX_LOGPROBS:,}", logprob_count
    )
    scheduling_policy: str = option("fcfs", "whether a request's priority counts", choices=("fcfs", "priority"))


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The HTTP server."""

    host: str = option("127.0.0.1", "the address to listen on")
    port: int = option(8000, "0 takes any that is free", number(int, 0, 65535))
    uds: Path | None = option(None, "a Unix socket to listen on, in place of the host and port", user_path)
    root_path: str = option(
        "", "a prefix under which a proxy serves the API; paths work with and without it", url_prefix
    )
    ssl_certfile: Path | None = option(None, "a certificate chain in PEM, which turns TLS on", user_path)
    ssl_keyfile: Path | None = option(None, "its private key", user_path, unset="in the same file")
    ssl_ca_certs: Path | None = option(None, "the authorities that clients' certificates must come from", user_path)
    ssl_cert_reqs: int = option(0, "a client's certificate is 1 optional, or 2 required", number(int, 0, 2), unset="0")
    ssl_ciphers: str | None = option(None, "for TLS 1.2, in OpenSSL's syntax", unset="Python's")
    enable_ssl_refresh: bool = option(False, "load those files again when they change")
    served_model_name: tuple[str, ...] = option(
        (), "names that clients may send; replies and metrics carry the first", unset="MODEL", repeated=True
    )
    api_key: tuple[str, ...] = option(
        (), "keys, of which every route but /, /health and /metrics then needs one", api_key, repeated=True, secret=True
    )
    allowed_origins: tuple[str, ...] = option(
        (), "web pages that may call the server, as a JSON list, a,b or *", string_list, unset="none, unlike vLLM's"
    )
    allowed_methods: tuple[str, ...] = option(("*",), "that those pages may use", string_list, unset="all")
    allowed_headers: tuple[str, ...] = option(("*",), "that they may send", string_list, unset="all")
    allow_credentials: bool = option(False, "let them send cookies")
    drain_seconds: float = option(20, "for running requests to finish after SIGTERM", number(float, 0, 86400))
    replicas: int | None = option(None, "copies of the model to run, on Ray Serve", number(int, 1, 1024))
    ray_address: str | None = option(None, "the cluster that they run on", unset="one on this machine")
    log_format: str = option("text", "of the lines on standard error", choices=logs.FORMATS)
    log_level: str = option(
        "INFO", "above INFO, requests have no line", str.upper, choices=("DEBUG", "INFO", "WARNING", "ERROR")
    )
    otlp_traces_endpoint: str | None = option(None, "an OpenTelemetry collector, which gets a span for each request")
    behind_gateway: bool = False  # which strips the root path, and counts statuses
    max_unfinished: int = 4096  # choices running or waiting; more get a 429


def read_section(section: type[Section], settings: Mapping[str, Any]) -> Section:
    """Builds one section from parsed settings, of which it takes its own."""
    own = {name: settings[name] for name in options_of(section) if name in settings}
    return section(**{name: tuple(value) if isinstance(value, list) else value for name, value in own.items()})


@dataclass(frozen=True)
class Config:
    """All the settings of a server, or of an `LLM`."""

    model: ModelConfig
    calibration: CalibrationConfig = CalibrationConfig()
    engine: EngineConfig = EngineConfig()
    chat: ChatConfig = ChatConfig()
    server: ServerConfig = ServerConfig()

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Builds it from parsed settings, by name, and reads the chat template's file. Raises UserError."""
        config = cls(*(read_section(section, settings) for section in SECTIONS))
        config._refuse_idle(settings)
        if config.engine.kv_cache_dir:
            config = replace(config, model=replace(config.model, keeps_fp32=True))
        if template := config.chat.chat_template:
            return replace(config, chat=replace(config.chat, chat_template=read_chat_template(template)))
        return config

    @property
    def model_names(self) -> list[str]:
        """The names that clients may call the model. Replies carry the first."""
        return list(dict.fromkeys(filter(None, self.server.served_model_name))) or [str(self.model.model)]

    def _refuse_idle(self, settings: Mapping[str, Any]) -> None:
        """Refuses a setting that would do nothing, which is more likely a mistake than not."""
        mode, tiers = self.engine.cache_mode, ("kv_host_memory_bytes", "kv_cache_dir")
        tls = [name for name in options_of(ServerConfig) if "ssl" in name]
        for idle, names, reason in (
            (mode == "exact", (*options_of(CalibrationConfig), "kv_bundle"), "with --kv-cache exact"),
            ("record" not in PATHS[mode], tiers, f"with --kv-cache {mode}, which has no records"),
            (not self.engine.enable_prefix_caching, tiers, "without prefix caching"),
            (not self.engine.kv_cache_dir, ("kv_cache_dir_bytes", "kv_cache_dir_max_age"), "without --kv-cache-dir"),
            (not self.server.ssl_certfile, tls, "without --ssl-certfile"),
            (not self.server.ssl_ca_certs, ("ssl_cert_reqs",), "without --ssl-ca-certs"),
            (not self.server.replicas, ("ray_address",), "without --replicas"),
        ):
            if idle and (name := next(filter(settings.get, names), None)):
                raise UserError(f"{flag_of(name)} has no effect {reason}.")


SECTIONS: tuple[Any, ...] = tuple(Config.__annotations__.values())
