"""A model on the kernels that will run it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from aquaserve.config.settings import ModelConfig
from aquaserve.kernels.choose import choose_backend
from aquaserve.kv_cache.bundle import Bundle, load_bundle
from aquaserve.models.decoder import Decoder, head_is_tied
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_eos_ids, read_spec
from aquaserve.system.errors import UserError
from aquaserve.system.machine import available_memory


@dataclass(frozen=True)
class Model:
    """A loaded decoder, and the tokens that end its texts."""

    decoder: Decoder
    eos_token_ids: frozenset[int]


def weight_bytes(config: ModelConfig) -> int:
    spec, checkpoint = read_spec(config.path, config.dtype), Checkpoint(config.path)
    names = set(checkpoint) - ({"lm_head.weight"} if head_is_tied(spec, checkpoint) else set())
    return sum(checkpoint[name].numel() for name in names) * spec.dtype.itemsize


def runs_on_cpu(config: ModelConfig) -> bool:
    return config.kernels == "cpu" or not torch.cuda.is_available()


def check_weights_fit(config: ModelConfig) -> None:
    """Refuses weights that the host can't hold, since Linux would kill us without a word. A GPU says when it's full."""
    if (needed := weight_bytes(config)) > (free := available_memory()) and runs_on_cpu(config):
        advice = "--dtype bfloat16" if read_spec(config.path, config.dtype).dtype.itemsize > 2 else "a smaller model"
        raise UserError(
            f"The model's weights need {needed >> 20:,} MiB, but only {free >> 20:,} MiB of memory are free, "
            f"counting any limit on this container. Use more memory, or {advice}."
        )


def load_model(config: ModelConfig) -> Model:
    spec = read_spec(config.path, config.dtype)
    try:
        decoder = Decoder(spec, Checkpoint(config.path), choose_backend(config.kernels))
    except torch.OutOfMemoryError:
        raise UserError("The model's weights don't fit in the GPU's free memory.") from None
    return Model(decoder, read_eos_ids(config.path, spec.vocab))


def open_bundle(path: Path, config: ModelConfig) -> Bundle:
    """Reads a bundle, and refuses one that is not for this model."""
    spec = read_spec(config.path, config.dtype)
    return load_bundle(path, Checkpoint(config.path).fingerprint(), len(spec.layers), spec.heads)
