"""A model on the kernels that will run it."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from aquaserve.config.settings import ModelConfig
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.choose import best_device, choose_backend, gpu_bytes
from aquaserve.kernels.cpu.shared_sum import SharedSum
from aquaserve.kv_cache.bundle import Bundle, load_bundle
from aquaserve.models.decoder import Decoder, head_is_tied
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_eos_ids, read_spec
from aquaserve.models.quantization.roles import bits_at_load
from aquaserve.models.spec import ModelSpec
from aquaserve.parallel.leader import Leader
from aquaserve.parallel.peers import Peers
from aquaserve.system.errors import UserError
from aquaserve.system.machine import available_memory


@dataclass(frozen=True)
class Model:
    """A loaded decoder, and the tokens that end its texts."""

    decoder: Decoder
    eos_token_ids: frozenset[int]

    def close(self) -> None:
        """Ends the other workers, if there are any."""
        self.decoder.ops.peers.close()


def model_spec(config: ModelConfig, *, on_gpu: bool | None = None) -> ModelSpec:
    """The model as it will run, by default here. Tensor cores take no fp32, so on a GPU `auto` casts that down."""
    spec, on_gpu = read_spec(config.path, config.dtype), not runs_on_cpu(config) if on_gpu is None else on_gpu
    casts = on_gpu and config.dtype == "auto" and spec.dtype == torch.float32 and not config.keeps_fp32
    return replace(read_spec(config.path, "bfloat16") if casts else spec, whole_experts=config.enable_expert_parallel)


def weight_bytes(config: ModelConfig) -> int:
    spec, checkpoint = model_spec(config), Checkpoint(config.path)
    names = set(checkpoint) - ({"lm_head.weight"} if head_is_tied(spec, checkpoint) else set())

    def bits(name: str) -> float:
        return bits_at_load(spec.quantization, name) or 8 * checkpoint.itemsizes.get(name, spec.dtype.itemsize)

    return int(sum(math.prod(checkpoint.shapes[n]) * bits(n) for n in names if not n.startswith(spec.unread)) / 8)


def runs_on_cpu(config: ModelConfig) -> bool:
    return config.kernels == "cpu" or not torch.cuda.is_available()


def check_weights_fit(config: ModelConfig) -> None:
    """Refuses weights that their devices can't hold, since Linux would kill us without a word, or loading take long."""
    needed, spec, workers = weight_bytes(config), model_spec(config), config.tensor_parallel_size
    advice = (
        "a smaller model" if spec.quantization else "--dtype bfloat16" if spec.dtype.itemsize > 2 else "--quantization"
    )
    if not runs_on_cpu(config):
        _check_gpus(workers)
        if needed > workers * (total := gpu_bytes(best_device())):
            have = "the GPU has" if workers == 1 else f"each of the {workers} GPUs has"
            raise UserError(
                f"The model's weights need {needed >> 20:,} MiB, but {have} {total >> 20:,}. "
                f"Use more GPUs with --tensor-parallel-size, or {advice}."
            )
    elif needed > (free := available_memory()):
        raise UserError(
            f"The model's weights need {needed >> 20:,} MiB, but only {free >> 20:,} MiB of memory are free, "
            f"counting any limit on this container. Use more memory, or {advice}."
        )


def _check_gpus(workers: int) -> None:
    if workers > (gpus := torch.cuda.device_count()):
        raise UserError(f"--tensor-parallel-size is {workers}, and each worker needs a GPU, but torch sees {gpus}.")


def start_workers(config: ModelConfig) -> Peers:
    """The workers that are to share the model, with this process as their leader."""
    if config.tensor_parallel_size == 1:
        return Peers()
    if on_gpu := not runs_on_cpu(config):
        _check_gpus(config.tensor_parallel_size)
    return Leader(config.tensor_parallel_size, SharedSum, on_gpu=on_gpu)


def backend_of(kernels: str, peers: Peers) -> Backend:
    ops = choose_backend(kernels)
    ops.peers = peers
    return ops


def _load_share(spec: ModelSpec, folder: Path, ops: Backend) -> Decoder:
    try:
        return Decoder(spec, Checkpoint(folder), ops)
    except torch.OutOfMemoryError:
        raise UserError("The model's weights don't fit in the GPU's free memory.") from None


def load_model(config: ModelConfig, peers: Peers | None = None) -> Model:
    """Loads each worker's share, on workers of its own unless it is given some."""
    spec = model_spec(config)
    spec.check_workers(peers.workers if peers else config.tensor_parallel_size)
    with ExitStack() as failed:
        peers = peers or failed.enter_context(closing(start_workers(config)))
        ops = peers.make(backend_of, config.kernels, peers)
        model = Model(peers.make(_load_share, spec, config.path, ops), read_eos_ids(config.path, spec.vocab))
        failed.pop_all()
    return model


def open_bundle(path: Path, config: ModelConfig) -> Bundle:
    """Reads a bundle, and refuses one that is not for this model."""
    spec = model_spec(config)
    chains = [len(group.layers) for group in spec.cache_groups]
    return load_bundle(path, Checkpoint(config.path).fingerprint(), chains, spec.heads)
