"""The GPUs that `doctor` knows by name."""

import re
from argparse import ArgumentTypeError

from aquaserve.config.values import size

# MiB, as nvidia-smi reports them.
GPU_MEMORY = {
    "L4": 23_034,
    "A40": 46_068,
    "L40S": 46_068,
    "A100-40GB": 40_960,
    "A100-80GB": 81_920,
    "H100": 81_559,
    "H200": 143_771,
    "B200": 183_359,
}


def gpu_memory(text: str) -> int:
    """Parses a GPU's name or a size, and returns its bytes."""
    if mebibytes := GPU_MEMORY.get(re.sub(r"[ _]", "-", text.upper()).removeprefix("NVIDIA-")):
        return mebibytes << 20
    try:
        return size(text, least=1 << 30)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is neither a size such as 80G nor one of {', '.join(GPU_MEMORY)}") from None
