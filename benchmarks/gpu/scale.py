"""Every size that differs between a run on a GPU and a rehearsal."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from random_model import LLAMA_8B, Shape

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.cache import LONG_SPANS, CacheCase
from aquaserve.kernels.check.experts import ExpertCase
from aquaserve.kernels.layout import Heads, Recurrence, Selector
from aquaserve.kernels.triton.backend import TritonBackend

BF16 = torch.bfloat16


class ExpertLayer(NamedTuple):
    name: str
    selector: Selector
    hidden: int
    wide: int
    low: int = 1  # d_low, if the experts select themselves


class Load(NamedTuple):
    """Streams that began at different times. If `arriving`, each ends in its turn, and a new one comes."""

    streams: int
    context: int  # on average
    arriving: bool = False


@dataclass(frozen=True)
class Scale:
    device: str
    shape: Shape  # of the dense model
    cache_cases: dict[str, CacheCase]
    recurrences: dict[str, Recurrence]
    expert_cases: dict[str, ExpertCase]
    tokens: tuple[int, ...]  # in a step. The most are also the length of a prefill.
    decodes: tuple[tuple[int, int], ...]  # (sequences, context)
    expert_layers: tuple[ExpertLayer, ...]
    depths: tuple[int, int]  # the layers of the two models that are built
    positions: int  # that those models have
    calibration_tokens: int | None  # None for as many as calibration asks for
    kernels: str  # for writing those tokens and for serving, which would take the interpreter too long
    prompts: tuple[int, ...]  # the lengths with which the engine is checked
    new_tokens: int
    cache_bytes: int
    hot_target: tuple[int, int]  # the decode at which hot attention has a target
    contexts: tuple[int, int]  # at which the whole model serves
    reply: int  # how many of those tokens are left for output
    timed_steps: int
    pool_bytes: int | None  # None for the engine's default
    loads: tuple[Load, ...]
    profile: bool = False
    quantization: str | None = None  # of the whole model's weights

    @property
    def heads(self) -> Heads:
        return self.shape.heads

    @property
    def hidden(self) -> int:
        return self.shape.hidden

    def target(self, ratio: float) -> float | None:
        """A rehearsal's times are held to none."""
        return ratio if self.device == "cuda" else None

    def backend(self) -> TritonBackend:
        return TritonBackend(torch.device(self.device))

    def random(self, *shape: int, std: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=BF16, device=self.device).normal_(std=std)


def _heads(queries: int, kv: int, size: int, dtype: torch.dtype = BF16) -> Heads:
    return Heads(queries, kv, size, size**-0.5, dtype)


_LLAMA = LLAMA_8B.heads
_SPANS = (0, 5), (PAGE - 3, 3 * PAGE), (PAGE, 1), (9 * PAGE + 100, 50), (40 * PAGE + 17, 1)
_QWEN3 = ExpertLayer("Qwen3-30B-A3B", Selector(128, 8, False, True), 2048, 768)
_GRANITE = ExpertLayer("Granite-1B as AoE", Selector(32, 8, True, True), 1024, 512, 341)

FULL = Scale(
    device="cuda",
    shape=LLAMA_8B,
    cache_cases={
        "Llama-3.1-8B": CacheCase(_LLAMA, _SPANS),
        "a long chunk": CacheCase(_LLAMA, (*LONG_SPANS[:2], (97 * PAGE, 5 * PAGE))),
        "Qwen2.5-7B, HIGGS": CacheCase(_heads(28, 4, 128), _SPANS, group=2),
        "SmolLM2, 30 layers": CacheCase(_heads(9, 3, 64), layers=30),
        "4,096 channels": CacheCase(_heads(32, 32, 128)),
        "Gemma 2": CacheCase(Heads(16, 8, 256, 1 / 16, BF16, 4096, 50.0), LONG_SPANS),
        "gpt-oss": CacheCase(Heads(64, 8, 64, 1 / 8, BF16, PAGE), LONG_SPANS, learned_sinks=True),
        "Qwen3.5": CacheCase(_heads(16, 4, 256), LONG_SPANS),
        "fp16": CacheCase(_heads(8, 2, 64, torch.float16), _SPANS),
        "fp32": CacheCase(_heads(8, 2, 128, torch.float32), _SPANS),
    },
    recurrences={"delta rule": Recurrence(True, 16, 32, 128, 128), "Mamba-2": Recurrence(False, 1, 48, 128, 64)},
    expert_cases={
        "128 experts, 1 token": ExpertCase(_QWEN3.selector, BF16, 1, 512, 256),
        "128 experts, 8,192 tokens": ExpertCase(_QWEN3.selector, BF16, 8192, 192, 256),
        "512 experts": ExpertCase(Selector(512, 10, False, True), BF16),
        "by sigmoid, with biases": ExpertCase(Selector(160, 8, False, True, sigmoid=True), BF16, biased=True),
        "AoE": ExpertCase(_GRANITE.selector, BF16, 100, 341, 512),
        "tied norms": ExpertCase(Selector(13, 3, True, False), BF16, 8191, scores="tied"),
        "all on one expert": ExpertCase(Selector(8, 1, False, False), BF16, 1000, scores="crowded"),
        "fp32": ExpertCase(Selector(8, 2, False, True), torch.float32, 300),
    },
    tokens=(1, 256, 8192),
    decodes=((1, 8192), (32, 2048)),
    expert_layers=(ExpertLayer("Mixtral-8x7B", Selector(8, 2, False, True), 4096, 14336), _QWEN3, _GRANITE),
    depths=(2, 6),
    positions=1024 * PAGE,
    calibration_tokens=None,
    kernels="triton",
    prompts=(5, PAGE - 2, 7 * PAGE - 4, 9 * PAGE + 50),
    new_tokens=16,
    cache_bytes=8 << 30,
    hot_target=(8, 256 * PAGE),
    contexts=(256 * PAGE, 1024 * PAGE),
    reply=4 * PAGE,
    timed_steps=PAGE,  # so that each stream seals one page, as it does on average
    pool_bytes=None,
    loads=(
        Load(1, 1024),
        Load(8, 1024),
        Load(32, 1024),
        Load(64, 4096),
        Load(256, 1024),
        Load(256, 300, arriving=True),
    ),
)

_TINY = _heads(2, 1, 64)

REHEARSAL = replace(
    FULL,
    device="cpu",
    shape=Shape(_TINY, 96, 256, 2, 4 * PAGE),
    cache_cases={"tiny": CacheCase(_TINY, ((PAGE, 1),), layers=1)},
    recurrences={"tiny": Recurrence(True, 1, 1, 16, 32)},
    expert_cases={"tiny": ExpertCase(Selector(4, 2, True, True), BF16, 3)},
    tokens=(PAGE,),
    decodes=((1, PAGE),),
    expert_layers=(
        ExpertLayer("routed", Selector(4, 2, False, True), 64, 32),
        ExpertLayer("AoE", Selector(4, 2, True, True), 64, 32, 21),
    ),
    depths=(1, 2),
    positions=PAGE + 16,
    calibration_tokens=16 * (PAGE + 16),
    kernels="reference",
    prompts=(PAGE - 1, PAGE + 8),
    new_tokens=3,
    cache_bytes=32 << 20,
    hot_target=(1, PAGE),
    contexts=(PAGE + 32, 2 * PAGE),
    reply=16,
    timed_steps=2,
    pool_bytes=1 << 20,
    loads=(Load(1, PAGE), Load(2, 9, arriving=True)),
)
