"""Picks the fastest back end that this machine can run, and says so when that is a slow one."""

import logging
import os

import torch

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.system.errors import UserError
from aquaserve.system.machine import usable_cores

log = logging.getLogger("aquaserve")


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def gpu_bytes(device: torch.device) -> int:
    """All of a GPU's memory, or 0 for a CPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which torch's own operations run fastest: bf16 only where the device has instructions for it."""
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        fast = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if fast else torch.float32


def limit_threads() -> None:
    """Holds torch to the container's cores, since it counts the host's."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))


def choose_backend(kernels: str = "auto") -> Backend:
    """The back end that `--kernels` names: "cpu", "triton", "reference", or "auto" for the fastest that loads."""
    limit_threads()
    device = best_device()
    if kernels == "reference":
        return ReferenceBackend(device)
    if kernels == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("The Triton kernels need a GPU, and torch sees none.")
    on_cpu = kernels == "cpu" or (kernels == "auto" and device.type == "cpu")
    try:
        if on_cpu:
            from aquaserve.kernels.cpu.backend import CpuBackend

            return CpuBackend(torch.get_num_threads())
        from aquaserve.kernels.triton.backend import TritonBackend

        return TritonBackend(device)
    except ImportError as error:
        problem = (
            f"The C++ kernels are missing ({error}). Install a C++ compiler, and then aquaserve again."
            if on_cpu
            else f"The Triton kernels can't be loaded ({error}). Install triton."
        )
        if kernels != "auto":
            raise UserError(problem) from None
        log.warning("%s Until then PyTorch's reference operations run, which are many times slower.", problem)
        return ReferenceBackend(device)
