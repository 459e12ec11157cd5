"""Attention over a padded batch, with transformers' conventions for masks, positions and caches."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from aquaserve.kernels.reference.dense import rotate
from aquaserve.models.spec import ModelSpec


class BatchAttention:
    """For one forward pass over B rows of L new tokens, laid end to end.

    `mask` is [B, cached + L] with 0 for padding, or the [B, 1, L, keys] that scaled_dot_product_attention takes.
    """

    def __init__(self, spec: ModelSpec, x: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None):
        self.heads, self.cache, self.rows = spec.heads, cache, len(x)
        cached = 0 if cache is None else int(cache.get_seq_length())
        slots = torch.arange(cached + x.shape[1], device=x.device)
        if spec.window and len(slots) > spec.window:
            raise ValueError(f"{len(slots)} tokens don't fit in the model's sliding window of {spec.window}.")
        positions = (slots[cached:] if positions is None else positions).expand(x.shape[:2])
        self.positions, self.rope = positions.flatten(), spec.rope(int(positions.max()) + 1, x.device)

        self.mask = mask  # None is plainly causal
        if mask is None or mask.dim() == 2:
            causal = slots <= slots[cached:, None]
            if mask is not None and not mask.all():
                # Padding attends to itself, since a row of scores with no key in it is NaN.
                self.mask = causal & mask.bool()[:, None, None] | (slots == slots[cached:, None])
            elif cached:
                self.mask = causal
            elif (restarts := positions.diff() != 1).any():  # several texts are packed into a row
                text = F.pad(restarts.cumsum(1), (1, 0))[:, None]
                self.mask = causal & (text[..., None] == text[..., None, :])
            else:
                self.mask = None

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = rotate(q, self.positions, self.rope), rotate(k, self.positions, self.rope)
        q, k, v = (
            x.to(v.dtype).unflatten(1, (-1, self.heads.size)).unflatten(0, (self.rows, -1)).transpose(1, 2)
            for x in (q, k, v)
        )
        if self.cache is not None:
            k, v = self.cache.update(k, v, layer)
        out = F.scaled_dot_product_attention(
            q, k, v, self.mask, is_causal=self.mask is None, scale=self.heads.scale, enable_gqa=True
        )
        return out.transpose(1, 2).flatten(2).flatten(0, 1)
