"""The engine's settings. No torch, so that the command line parses them at once."""

from dataclasses import dataclass
from pathlib import Path

CACHE_FORMS = ("aqua", "exact")
DTYPES = ("bfloat16", "float16", "float32")
KERNELS = ("auto", "cpu", "triton", "reference")


@dataclass(frozen=True)
class ModelConfig:
    path: Path  # a folder with config.json and safetensors
    dtype: str = "auto"  # or one of DTYPES
    kernels: str = "auto"


@dataclass(frozen=True)
class EngineConfig:
    bundle: Path | None = None  # the cache's form is aqua with one, and exact without
    cache_bytes: int | None = None  # these three follow the machine and the model if unset
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int = 256
