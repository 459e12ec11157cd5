"""Recurrent layers. `layout.Recurrence` has the maths, and `convolved` and `scanned` are differentiable.

The scan takes CHUNK tokens at a time, as matrix products. With G the running sum of −rate · Δ within a chunk, and
Dᵢⱼ = exp(Gᵢ − Gⱼ) for j ≤ i, token i's state is exp(Gᵢ) S + Σⱼ Dᵢⱼ kⱼ uⱼᵀ. Each u of the delta rule depends on the
earlier ones through that, which makes them the solution of a triangular system.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.layout import STATE_COLUMNS, TAPS, Recurrence, RecurrentWeights, States
from aquaserve.kernels.worklist import Worklist

CHUNK = 64


def convolved(x: Tensor, weights: RecurrentWeights, before: Tensor) -> tuple[Tensor, Tensor]:
    """The output for tokens that follow the inputs `before`, [TAPS − 1, channels], and the last inputs after them."""
    inputs = torch.cat([before, x.float()])
    total = sum((inputs[i : i + len(x)] * tap for i, tap in enumerate(weights.taps)), weights.bias)
    return F.silu(total).to(x.dtype), inputs[len(x) :]


def scanned(
    x: Tensor, gates: Tensor, shape: Recurrence, weights: RecurrentWeights, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The output for tokens that follow a state, [heads, key_size, value_size], and the state after them."""
    q, k, v = x.float().split(shape.widths, 1)
    q, k = (one.unflatten(1, (shape.key_heads, -1)) for one in (q, k))
    if shape.delta_rule:
        q, k = (one * torch.rsqrt(one.square().sum(2, keepdim=True) + 1e-6) for one in (q, k))
        q = q * shape.key_size**-0.5
    step = F.softplus(gates[:, : shape.heads].float() + weights.step_bias)
    amount = gates[:, shape.heads :].float().sigmoid() if shape.delta_rule else step
    by_head = q, k, v.unflatten(1, (shape.heads, -1)), (-weights.rate * step)[..., None], amount[..., None]
    out = []
    for q, k, v, fading, amount in zip(*(one.transpose(0, 1).split(CHUNK, 1) for one in by_head), strict=True):
        q, k = (one.repeat_interleave(shape.heads // shape.key_heads, 0) for one in (q, k))
        # Gᵢ − Gⱼ is summed from j on, since the difference of two long sums would lose its last digits.
        decay = fading.expand(-1, -1, fading.shape[1]).tril(-1).cumsum(1).exp().tril()
        kept, u = fading.cumsum(1).exp(), amount * v
        if shape.delta_rule:
            overlap, u = amount * decay * (k @ k.mT), u - amount * kept * (k @ state)
            u = torch.linalg.solve_triangular(overlap, u, upper=False, unitriangular=True)
        out.append(kept * (q @ state) + (decay * (q @ k.mT)) @ u + weights.skip[:, None, None] * v)
        state = kept[:, -1:] * state + (k * decay[:, -1, :, None]).mT @ u
    return torch.cat(out, 1).transpose(0, 1).flatten(1).to(x.dtype), state


def _tiles(states: States, entry: int, layer: int, tiles: range, rows: int) -> list[Tensor]:
    """Views of some of a layer's tiles, each with so many rows."""
    size, blocks, found = states.shape.tile_bytes, states.table[entry].tolist(), []
    for tile in tiles:
        part, index = divmod(layer * states.shape.tiles + tile, states.tiles_per_block)
        found.append(states.arena[blocks[part], index * size : (index + 1) * size].view(torch.float32).view(rows, -1))
    return found


def _advance(
    segments: Worklist, views: Callable[[int], list[Tensor]], zeros: Tensor, out: Tensor,
    step: Callable[[slice, Tensor], tuple[Tensor, Tensor]],
) -> Tensor:  # fmt: skip
    """Takes each segment from state to state. `views` gives an entry's tiles, which side by side are its state."""
    for s in (segment for segment in segments.rows() if segment.size):
        state, start = torch.cat(views(s.source), 1) if s.source >= 0 else zeros, s.row
        stops = [(s.snapshot_after, s.snapshot)] if s.snapshot >= 0 else []
        for size, entry in [*stops, (s.size, s.target)]:
            if start < (end := s.row + size):
                out[start:end], state = step(slice(start, end), state)
            if entry >= 0:
                tiles = views(entry)
                for tile, part in zip(tiles, state.split(tiles[0].shape[1], 1), strict=True):
                    tile.copy_(part)
            start = end
    return out


def convolve(x: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int) -> Tensor:
    shape = states.shape

    def views(entry: int) -> list[Tensor]:
        tiles = _tiles(states, entry, layer, range(shape.state_tiles, shape.tiles), TAPS)
        return [tile[: TAPS - 1, : shape.channels - i * shape.tile_channels] for i, tile in enumerate(tiles)]

    zeros = x.new_zeros(TAPS - 1, shape.channels, dtype=torch.float32)
    return _advance(segments, views, zeros, x.new_empty(x.shape), lambda at, state: convolved(x[at], weights, state))


def scan(x: Tensor, gates: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int) -> Tensor:
    shape, width = states.shape, states.shape.state_tiles * STATE_COLUMNS

    def views(entry: int) -> list[Tensor]:
        return _tiles(states, entry, layer, range(shape.state_tiles), shape.key_size)

    def step(at: slice, state: Tensor) -> tuple[Tensor, Tensor]:
        y, state = scanned(x[at], gates[at], shape, weights, state.unflatten(1, (shape.heads, -1)).transpose(0, 1))
        return y, state.transpose(0, 1).flatten(1)

    zeros = x.new_zeros(shape.key_size, width, dtype=torch.float32)
    return _advance(segments, views, zeros, x.new_empty(len(x), width), step)
