"""A context with no paged cache, for calibration and training. It is differentiable."""

from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from aquaserve.kernels.layout import TAPS, RecurrentWeights
from aquaserve.kernels.reference.dense import rotate
from aquaserve.kernels.reference.recurrent import convolved, scanned
from aquaserve.models.spec import ModelSpec

QUERIES = 256  # whose scores are written out at a time, where torch's own attention won't do


class CachelessAttention:
    """A Context for rows of equal length, laid end to end. By default each is causal, and starts at position 0."""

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
        length, size = self.positions.shape[-1], self.spec.attention_of(layer).heads.size
        positions = self.positions.expand(len(q) // length, length).flatten()
        q, k = (rotate(x, positions, self.ropes[layer]).to(v.dtype) for x in (q, k))
        return [x.unflatten(1, (-1, size)).unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v)]

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sink_bias: Tensor | None
    ) -> Tensor:
        """Attends with split heads, and returns [rows · length, H·D]. With no mask it is causal, within any window."""
        heads, length = self.spec.attention_of(layer).heads, q.shape[2]
        plain = not heads.softcap and sink_bias is None
        if mask is None and (0 < heads.window < length or not plain):
            mask = (
                torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - (heads.window or length))
            )
        if plain:
            out = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=heads.scale, enable_gqa=True
            )
            return out.transpose(1, 2).flatten(2).flatten(0, 1)
        assert mask is not None
        k, v = (x.repeat_interleave(heads.queries // heads.kv, 1) for x in (k, v))
        parts = []
        for queries, seen in zip(q.split(QUERIES, 2), mask.split(QUERIES, -2), strict=True):
            scores = (queries @ k.mT).float() * heads.scale
            scores = heads.softcap * torch.tanh(scores / heads.softcap) if heads.softcap else scores
            weights = (scores := scores.masked_fill(~seen, -torch.inf)).softmax(3)
            if sink_bias is not None:
                weights = weights * torch.sigmoid(scores.logsumexp(3) + sink_bias[:, None])[..., None]
            parts.append(weights.to(v.dtype) @ v)
        return torch.cat(parts, 2).transpose(1, 2).flatten(2).flatten(0, 1)

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sink_bias: Tensor | None = None) -> Tensor:
        q, k, v = self.split_heads(layer, q, k, v)
        if self.past is not None:
            k, v = self.past.update(k, v, layer)
        return self.attend(layer, q, k, v, self.mask, sink_bias)

    def recurrence(self, layer: int, x: Tensor, gates: Tensor, weights: RecurrentWeights) -> Tensor:
        shape, length, found = self.spec.recurrence, self.positions.shape[-1], []
        assert shape and self.mask is None and self.past is None
        before = weights.bias.new_zeros(TAPS - 1, shape.channels)
        state = before.new_zeros(shape.heads, shape.key_size, shape.value_size)
        for row, own in zip(x.split(length), gates.split(length), strict=True):
            found.append(scanned(convolved(row, weights, before)[0], own, shape, weights, state)[0])
        return torch.cat(found)


def _check_recurrent_batch(mask: Tensor | None, positions: Tensor, past: Cache | None) -> None:
    """A recurrent layer starts each row from an empty state, and passes over none of its tokens."""
    if past is not None:
        raise ValueError("A model with recurrent layers keeps no cache here. Pass use_cache=False.")
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask.bool()
    if real.dim() != 2 or (real[:, 1:] & (~real[:, :-1] | (positions.diff() != 1))).any():
        raise ValueError("A model with recurrent layers takes one text a row, with any padding on its right.")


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
    if spec.recurrence:
        _check_recurrent_batch(mask, positions, past)
        return CachelessAttention(spec, positions)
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
