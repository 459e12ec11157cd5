"""Attention with no paged cache, for calibration and training. It is differentiable."""

from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from aquaserve.kernels.reference.dense import rotate
from aquaserve.models.spec import ModelSpec


class CachelessAttention:
    """Attention over rows of equal length, laid end to end. By default each is causal, and starts at position 0."""

    def __init__(
        self, spec: ModelSpec, positions: Tensor, mask: Tensor | None = None, past: Cache | None = None
    ) -> None:
        """`positions` is [length] or [rows, length], and `past` holds transformers' earlier keys and values."""
        self.spec, self.positions, self.mask, self.past = spec, positions, mask, past
        longest = int(positions.max()) + 1
        tables = [zip(group.layers, group.ropes(longest, positions.device), strict=True) for group in spec.cache_groups]
        self.ropes = dict(chain(*tables))

    def split_heads(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Applies RoPE to the queries and keys, and returns all three as [rows, heads, length, D]."""
        length, size = self.positions.shape[-1], self.spec.layers[layer].attention.heads.size
        positions = self.positions.expand(len(q) // length, length).flatten()
        q, k = (rotate(x, positions, self.ropes[layer]).to(v.dtype) for x in (q, k))
        return [x.unflatten(1, (-1, size)).unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v)]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Attends with split heads, causally unless there is a mask, and returns [rows · length, H·D]."""
        scale = self.spec.layers[layer].attention.heads.scale
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(2).flatten(0, 1)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = self.split_heads(layer, q, k, v)
        if self.past is not None:
            k, v = self.past.update(k, v, layer)
        return self.attend(layer, q, k, v, self.mask)


def batch_attention(
    spec: ModelSpec, x: Tensor, mask: Tensor | None, positions: Tensor | None, past: Cache | None
) -> CachelessAttention:
    """Attention for embeddings `x`, [rows, length, hidden], by transformers' conventions for padding and packing.

    `mask` is [rows, cached + length] with 0 for padding, or the 4-D one that scaled_dot_product_attention takes.
    """
    cached = 0 if past is None else int(past.get_seq_length())
    slots = torch.arange(cached + x.shape[1], device=x.device)
    if spec.window and len(slots) > spec.window:
        raise ValueError(f"{len(slots)} tokens don't fit in the model's sliding window of {spec.window}.")
    positions = (slots[cached:] if positions is None else positions).expand(x.shape[:2])
    if mask is None or mask.dim() == 2:
        causal = slots <= slots[cached:, None]
        if mask is not None and not mask.all():
            # Padding attends to itself, since a row of scores with no key in it is NaN.
            mask = causal & mask.bool()[:, None, None] | (slots == slots[cached:, None])
        elif not cached and (restarts := positions.diff() != 1).any():  # several texts are packed into a row
            text = F.pad(restarts.cumsum(1), (1, 0))[:, None]
            mask = causal & (text[..., None] == text[..., None, :])
        else:
            mask = causal if cached else None
    return CachelessAttention(spec, positions, mask, past)
