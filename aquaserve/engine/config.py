"""The engine's settings. No torch, so that the command line parses them at once."""

from dataclasses import dataclass
from pathlib import Path

CACHE_FORMS = ("adaptive", "aqua", "direct", "exact")
DTYPES = ("bfloat16", "float16", "float32")
KERNELS = ("auto", "cpu", "triton", "reference")
STEP_TOKENS = {"cpu": 512, "cuda": 8192}  # by default. On a CPU more is no faster, and holds up running streams.

# The ways in which each form may read a sealed page. "rebuilt" is a hot copy that was made from a record.
PATHS = {"adaptive": ("record", "hot", "rebuilt"), "aqua": ("record",), "direct": ("hot",), "exact": ()}


@dataclass(frozen=True)
class ModelConfig:
    path: Path  # a folder with config.json and safetensors
    dtype: str = "auto"  # or one of DTYPES
    kernels: str = "auto"


@dataclass(frozen=True)
class EngineConfig:
    bundle: Path | None = None
    form: str = "adaptive"  # with no bundle it is exact, whatever this says
    cache_bytes: int | None = None  # these four follow the machine and the model if unset
    host_bytes: int | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int = 256
    prefix_caching: bool = True
    cache_dir: Path | None = None
    cache_dir_bytes: int = 16 << 30
    gpu_memory_utilization: float = 0.9  # the share of a GPU's memory to take in all, unless `cache_bytes` is set
    enforce_eager: bool = False  # launch every step on a GPU kernel by kernel, with no CUDA graphs
    via_records: bool = False  # makes every hot copy a rebuilt one, to measure that path

    def step_tokens(self, device_type: str) -> int:
        return self.max_num_batched_tokens or STEP_TOKENS[device_type]
