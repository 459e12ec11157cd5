"""The C++ sampler."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.cpu.backend import INSTRUCTION_SETS

# As `Draw` in csrc/kernels.h. A temperature of 0 is greedy, and top_k is 0 or less than the vocabulary's size.
Draw = tuple[int, float, float, float, int]
_DRAW = np.dtype([("seed", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")])


def draw(logits: Tensor, settings: Sequence[Draw], instruction_set: str | None = None) -> list[int]:
    """A token for each row of fp32 logits, or −1 if they are not numbers."""
    kernels = INSTRUCTION_SETS[instruction_set or next(iter(INSTRUCTION_SETS))]
    packed = torch.from_numpy(np.array(settings, _DRAW).view(np.uint8))
    tokens = torch.empty(len(settings), dtype=torch.int32)
    kernels.draw(logits, packed, tokens)(len(settings))
    return tokens.tolist()
