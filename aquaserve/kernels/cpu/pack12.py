"""bf16 weights in 12 bits, with nothing lost. Decoding reads every weight once a token, so it gains a quarter.

Nearly all the weights of one output lie within 16 powers of two of its largest. Divided by a power of two, the
output's *scale*, their exponents are 0111xxxx, and those first four bits need not be stored. Of every eight weights,
the first six keep their 16-bit places, as three words, and their unused bits 11 to 14 hold the last two's bits: 0 to 3
in the first word, 4 to 7 in the second, and 8 to 10 and the sign in the third.

The few smaller weights, about 2 in 10,000, *escape* to a list, and leave a code of 0.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MOST_ESCAPES = 0.005  # of a matrix's weights. Past that, as in a pruned model, plain bf16 is faster.
_CHUNK = 1 << 18  # weights at a time, which stay in the CPU's cache


class Packed12(NamedTuple):
    """A matrix in 12 bits a weight."""

    words: Tensor  # int32 [E, panels, inputs / 8 · 3, PANEL]
    scales: Tensor  # fp32 [E · panels, PANEL]; 0 for an output that has only zeros
    escape_starts: Tensor  # int32 [E · panels + 1]
    escapes: Tensor  # int32 [n, 2]: input · PANEL + column, and the bits of the fp32 weight over its scale


def _words(codes: np.ndarray) -> np.ndarray:
    """Packs 12-bit codes [panels, PANEL, inputs] into words [panels, inputs / 8, 3, PANEL]."""
    pairs = codes.view(np.uint32).transpose(0, 2, 1).copy().reshape(len(codes), -1, 4, codes.shape[1])
    last = pairs[:, :, 3]
    pairs[:, :, 0] |= (last & 0x000F000F) << 11
    pairs[:, :, 1] |= (last & 0x00F000F0) << 7
    pairs[:, :, 2] |= (last & 0x07000700) << 3 | (last & 0x80008000) >> 1
    return pairs[:, :, :3]


def pack12(panels: Tensor) -> Packed12 | None:
    """Packs bf16 [E, panels, PANEL, inputs] into 12 bits. None if it would not pay, or if a weight is not finite."""
    width, inputs = panels.shape[2:]
    padded = F.pad(panels, (0, -inputs % 8)) if inputs % 8 else panels.contiguous()
    every = padded.flatten(0, 1).view(torch.int16).numpy()
    words = np.empty((len(every), every.shape[2] // 8, 3, width), np.uint32)
    scales, counts = np.empty((len(every), width), np.float32), np.zeros(len(every) + 1, np.int32)
    escapes, allowed, each = [], MOST_ESCAPES * panels.numel(), -(-_CHUNK // every[0].size)
    for first in range(0, len(every), each):
        part = slice(first, first + each)
        bits = every[part]
        codes = bits & 0x7FFF
        largest = codes.max(2, keepdims=True)
        exponent = np.maximum(largest >> 7, 16)
        codes -= (exponent - 15) << 7
        at = np.unravel_index(np.flatnonzero(codes < 0), codes.shape)
        codes |= bits & -0x8000
        codes[at] = 0
        words[part] = _words(codes)
        scales[part] = ((exponent.astype(np.int32) << 23).view(np.float32) * (largest > 0))[:, :, 0]

        real = (at[2] < inputs) & (largest[at[0], at[1], 0] > 0)
        panel, column, row = (index[real] for index in at)
        if (allowed := allowed - len(panel)) < 0 or exponent.max() == 255:
            return None
        values = (bits[panel, column, row].astype(np.int32) << 16).view(np.float32) / scales[part][panel, column]
        escapes.append(np.stack([(row * width + column).astype(np.int32), values.view(np.int32)], 1))
        counts[1:][part] = np.bincount(panel, minlength=len(bits))
    shaped = words.view(np.int32).reshape(*panels.shape[:2], -1, width)
    return Packed12(*map(torch.from_numpy, (shaped, scales, counts.cumsum(dtype=np.int32), np.concatenate(escapes))))
