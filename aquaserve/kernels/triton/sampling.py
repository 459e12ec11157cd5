"""Penalties, masks and draws, with no sort. A program draws from one row, and passes over it a few times.

A row is read as LANES columns, each with a running sum or maximum. A draw picks a column by its sum, and then a token
in it. Top-k is a floor on the logit, which is searched for. Top-p keeps a drawn token if the likelier ones weigh less
than p, and otherwise draws again from those, which still include the whole nucleus. Tokens that tie fare alike.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import Draws
from aquaserve.kernels.reference import sampling
from aquaserve.kernels.triton.attention import LOG2_E
from aquaserve.kernels.triton.constants import DRAW

_LANES = 8192
_TILE = 4096
_MOST_COUNTED = tl.constexpr(sampling.MOST_COUNTED)


@triton.jit
def _number(draw: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(draw + field).to(tl.float32, bitcast=True)


@triton.jit
def _adjust(
    logits: tl.tensor, draws: tl.tensor, counts: tl.tensor, masks: tl.tensor, out: tl.tensor,
    stride: int, VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    draw, live = draws + row * DRAW.stride, token < VOCAB
    x = tl.load(logits + row * stride + token, live).to(tl.float32)
    slot, mask = tl.load(draw + DRAW.counts).to(tl.int64), tl.load(draw + DRAW.mask).to(tl.int64)
    if slot >= 0:
        seen, penalty = tl.load(counts + slot * VOCAB + token, live, 0), _number(draw, DRAW.repetition_penalty)
        x = tl.where(seen > 0, tl.where(x > 0, x / penalty, x * penalty), x)
        repeated = _number(draw, DRAW.presence_penalty) + _number(draw, DRAW.frequency_penalty) * (seen >> 1)
        x -= tl.where(seen > 1, repeated, 0.0)
    if mask >= 0:
        words = tl.load(masks + mask * tl.cdiv(VOCAB, 32) + token // 32, live, 0)
        x = tl.where((words >> token % 32 & 1) == 1, x, float("-inf"))
    tl.store(out + row * VOCAB + token, x, live)


def adjust_logits(logits: Tensor, draws: Draws, counts: Tensor, masks: Tensor) -> Tensor:
    out, vocab = logits.new_empty(logits.shape, dtype=torch.float32), logits.shape[1]
    _adjust[(triton.cdiv(vocab, _TILE), len(logits))](
        logits, draws.data, counts, masks, out, logits.stride(0), vocab, _TILE, num_warps=8
    )
    return out


@triton.jit
def _logits(row: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + token, token < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    middle = 0.5 * low + 0.5 * high
    return tl.where((middle > low) & (middle < high), middle, low)


@triton.jit
def _kth_largest(row: tl.tensor, tops: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Bisects between logits that occur. Its start, the k-th of the columns' maxima, is usually the answer."""
    LANES: tl.constexpr = tops.shape[0]
    best = tl.max(tops)
    low, high = tl.min(tl.where(tops > float("-inf"), tops, best)), best
    while low < high:
        pivot = _between(low, high)
        if tl.sum((tops > pivot).to(tl.int32)) >= k:
            low = tl.min(tl.where(tops > pivot, tops, best))
        else:
            high = tl.max(tl.where(tops > pivot, low, tops))
    low = tl.where(tl.sum((tops >= low).to(tl.int32)) >= k, low, float("-inf"))

    high, pivot = best, low
    while low < high:
        counts = tl.full([LANES], 0, tl.int32)
        above, below = tl.full([LANES], float("inf"), tl.float32), tl.full([LANES], float("-inf"), tl.float32)
        for start in range(0, VOCAB, LANES):
            x = _logits(row, start + tl.arange(0, LANES), VOCAB)
            counts += (x > pivot).to(tl.int32)
            above, below = (
                tl.where(x > pivot, tl.minimum(above, x), above),
                tl.where(x > pivot, below, tl.maximum(below, x)),
            )
        count = tl.sum(counts)
        if count >= k:
            low = tl.min(above)
        else:
            high = tl.max(below)
        pivot = tl.where((count >= k) & (count <= k + 2), low, _between(low, high))
    return low


@triton.jit
def _weigh(x: tl.tensor, best: tl.tensor, coldness: tl.tensor, least: tl.tensor, beaten: tl.tensor) -> tl.tensor:
    return tl.where((x >= least) & (x > beaten), tl.exp2((x - best) * coldness), 0.0)


@triton.jit
def _column_sums(
    row: tl.tensor, best: tl.tensor, coldness: tl.tensor, least: tl.tensor, beaten: tl.tensor,
    VOCAB: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums = tl.full([LANES], 0.0, tl.float32)
    for start in range(0, VOCAB, LANES):
        sums += _weigh(_logits(row, start + tl.arange(0, LANES), VOCAB), best, coldness, least, beaten)
    return sums


@triton.jit
def _pick(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """Inverts the cumulative weights. However they round, the result has weight."""
    index, reach = tl.arange(0, weights.shape[0]), uniform * tl.sum(weights)
    passed = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > reach), index, weights.shape[0]))
    return tl.minimum(passed, tl.max(tl.where(weights > 0, index, 0)))


@triton.jit
def _draw(
    logits: tl.tensor, draws: tl.tensor, counts: tl.tensor, tokens: tl.tensor, stride: int,
    VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row, draw = logits + tl.program_id(0).to(tl.int64) * stride, draws + tl.program_id(0) * DRAW.stride
    lane = tl.arange(0, LANES)
    tops, places = tl.full([LANES], float("-inf"), tl.float32), lane
    for start in range(0, VOCAB, LANES):
        x = _logits(row, start + lane, VOCAB)
        x = tl.where(x == x, x, float("inf"))
        tops, places = tl.maximum(tops, x), tl.where(x > tops, start + lane, places)
    best, temperature = tl.max(tops), _number(draw, DRAW.temperature)
    token = tl.where(tl.abs(best) < float("inf"), tl.min(tl.where(tops == best, places, VOCAB)), -1)

    if (token >= 0) & (temperature > 0):
        coldness, top_k, top_p = LOG2_E / temperature, tl.load(draw + DRAW.top_k), _number(draw, DRAW.top_p)
        least = best + tl.log2(tl.maximum(_number(draw, DRAW.min_p), 1e-37)) / coldness
        if top_k > 0:
            least = tl.maximum(least, _kth_largest(row, tops, top_k, VOCAB))
        seed, index = tl.load(draw.to(tl.pointer_type(tl.int64))), tl.load(draw + DRAW.index)
        beaten, attempt = tl.full([], float("-inf"), tl.float32), 0
        sums = _column_sums(row, best, coldness, least, beaten, VOCAB, LANES)
        nucleus, undecided = top_p * tl.sum(sums), token >= 0
        while undecided:
            across, down, _, _ = tl.philox(seed, index, attempt, 0 * index, 0 * index)
            column = _pick(sums, (across >> 8) * 2.0**-24)
            x = _logits(row, column + tl.arange(0, DEPTH) * LANES, VOCAB)
            token = column + _pick(_weigh(x, best, coldness, least, beaten), (down >> 8) * 2.0**-24) * LANES
            beaten, attempt = tl.load(row + token).to(tl.float32), attempt + 1
            undecided = (top_p < 1) & (beaten < best)
            if undecided:
                sums = _column_sums(row, best, coldness, least, beaten, VOCAB, LANES)
                undecided = tl.sum(sums) >= nucleus

    tl.store(tokens + tl.program_id(0), token)
    slot = tl.load(draw + DRAW.counts).to(tl.int64)
    count, counted = counts + slot * VOCAB + token, (slot >= 0) & (token >= 0)
    before = tl.load(count, counted, 0)
    tl.store(count, before + 2, counted & (before <= _MOST_COUNTED))


def sample(logits: Tensor, draws: Draws, counts: Tensor) -> Tensor:
    tokens, vocab = logits.new_empty(len(logits), dtype=torch.int32), logits.shape[1]
    lanes = min(_LANES, max(triton.next_power_of_2(vocab) // 4, 32))
    depth = max(triton.next_power_of_2(triton.cdiv(vocab, lanes)), 2)
    _draw[(len(logits),)](
        logits, draws.data, counts, tokens, logits.stride(0), vocab, lanes, depth, num_warps=max(lanes // 512, 1)
    )
    return tokens
