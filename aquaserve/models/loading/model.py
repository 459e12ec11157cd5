"""A model on the kernels that will run it."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from aquaserve.config.settings import ModelConfig
from aquaserve.kernels.choose import best_device, choose_backend, gpu_bytes
from aquaserve.kv_cache.bundle import Bundle, load_bundle
from aquaserve.models.decoder import Decoder, head_is_tied
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_eos_ids, read_spec
from aquaserve.models.quantization.roles import bits_at_load
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError
from aquaserve.system.machine import available_memory


@dataclass(frozen=True)
class Model:
    """A loaded decoder, and the tokens that end its texts."""

    decoder: Decoder
    eos_token_ids: frozenset[int]


def model_spec(config: ModelConfig, *, on_gpu: bool | None = None) -> ModelSpec:
    """The model as it will run, by default here. Tensor cores take no fp32, so on a GPU `auto` casts that down."""
    spec, on_gpu = read_spec(config.path, config.dtype), not runs_on_cpu(config) if on_gpu is None else on_gpu
    casts = on_gpu and config.dtype == "auto" and spec.dtype == torch.float32 and not config.keeps_fp32
    return read_spec(config.path, "bfloat16") if casts else spec


def weight_bytes(config: ModelConfig) -> int:
    spec, checkpoint = model_spec(config), Checkpoint(config.path)
    names = set(checkpoint) - ({"lm_head.weight"} if head_is_tied(spec, checkpoint) else set())

    def bits(name: str) -> float:
        return bits_at_load(spec.quantization, name) or 8 * checkpoint.itemsizes.get(name, spec.dtype.itemsize)

    return int(sum(math.prod(checkpoint.shapes[n]) * bits(n) for n in names if not n.startswith(spec.unread)) / 8)


def runs_on_cpu(config: ModelConfig) -> bool:
    return config.kernels == "cpu" or not torch.cuda.is_available()


def check_weights_fit(config: ModelConfig) -> None:
    """Refuses weights that their device can't hold, since Linux would kill us without a word, or loading take long."""
    needed = weight_bytes(config)
    spec = model_spec(config)
    advice = (
        "a smaller model" if spec.quantization else "--dtype bfloat16" if spec.dtype.itemsize > 2 else "--quantization"
    )
    if not runs_on_cpu(config):
        if needed > (total := gpu_bytes(best_device())):
            raise UserError(
                f"The model's weights need {needed >> 20:,} MiB, but the GPU has {total >> 20:,}. "
                f"Use a larger one, or {advice}."
            )
    elif needed > (free := available_memory()):
        raise UserError(
            f"The model's weights need {needed >> 20:,} MiB, but only {free >> 20:,} MiB of memory are free, "
            f"counting any limit on this container. Use more memory, or {advice}."
        )


def load_model(config: ModelConfig) -> Model:
    spec = model_spec(config)
    try:
        decoder = Decoder(spec, Checkpoint(config.path), choose_backend(config.kernels))
    except torch.OutOfMemoryError:
        raise UserError("The model's weights don't fit in the GPU's free memory.") from None
    return Model(decoder, read_eos_ids(config.path, spec.vocab))


def open_bundle(path: Path, config: ModelConfig) -> Bundle:
    """Reads a bundle, and refuses one that is not for this model."""
    spec = model_spec(config)
    chains = [len(group.layers) for group in spec.cache_groups]
    return load_bundle(path, Checkpoint(config.path).fingerprint(), chains, spec.heads)
