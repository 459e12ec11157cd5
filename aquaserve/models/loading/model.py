"""A model on the kernels that will run it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from aquaserve.engine.config import ModelConfig
from aquaserve.kernels.choose import choose_backend
from aquaserve.kv_cache.bundle import Bundle, load_bundle
from aquaserve.models.decoder import Decoder
from aquaserve.models.families.registry import read_eos_ids, read_spec
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.system.errors import UserError


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    eos_token_ids: frozenset[int]


def load_model(config: ModelConfig) -> Model:
    spec = read_spec(config.path, config.dtype)
    try:
        decoder = Decoder(spec, Checkpoint(config.path), choose_backend(config.kernels))
    except torch.OutOfMemoryError:
        raise UserError("The model's weights don't fit in the GPU's free memory.") from None
    return Model(decoder, read_eos_ids(config.path, spec.vocab))


def open_bundle(path: Path, config: ModelConfig) -> Bundle:
    """Refuses a bundle that is not for this model."""
    spec = read_spec(config.path, config.dtype)
    return load_bundle(path, Checkpoint(config.path).fingerprint(), spec.layers, spec.heads)
