"""Attention with no cache, for calibration and training."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.reference.dense import rotate
from aquaserve.models.spec import ModelSpec


class CachelessAttention:
    """Differentiable causal attention over whole sequences of `length` tokens, laid end to end."""

    def __init__(self, spec: ModelSpec, length: int, device: torch.device) -> None:
        self.heads, self.length, self.rope = spec.heads, length, spec.rope(length, device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        positions = torch.arange(len(q), device=q.device) % self.length
        q, k = rotate(q, positions, self.rope), rotate(k, positions, self.rope)
        q, k, v = (x.unflatten(1, (-1, self.heads.size)).unflatten(0, (-1, self.length)) for x in (q, k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.heads.scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(2).flatten(0, 1)
