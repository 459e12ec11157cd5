"""Refuses a model whose weights can't fit, since the kernel would otherwise kill us without a word."""

from aquaserve.engine.config import ModelConfig
from aquaserve.system.errors import UserError
from aquaserve.system.machine import available_memory


def check_weights_fit(model: ModelConfig) -> None:
    import torch

    from aquaserve.models.decoder import head_is_tied
    from aquaserve.models.families.registry import read_spec
    from aquaserve.models.loading.checkpoint import Checkpoint

    spec, checkpoint = read_spec(model.path, model.dtype), Checkpoint(model.path)
    names = set(checkpoint) - ({"lm_head.weight"} if head_is_tied(spec, checkpoint) else set())
    needed, free = sum(checkpoint[name].numel() for name in names) * spec.heads.dtype.itemsize, available_memory()
    if needed > free and (model.kernels == "cpu" or not torch.cuda.is_available()):  # a GPU says when it is full
        advice = "--dtype bfloat16" if spec.heads.dtype.itemsize > 2 else "a smaller model"
        raise UserError(
            f"The model's weights need {needed >> 20:,} MiB, but only {free >> 20:,} MiB of memory are free, "
            f"counting any limit on this container. Use more memory, or {advice}."
        )
