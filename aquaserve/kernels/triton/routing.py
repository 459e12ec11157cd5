"""Choosing each token's experts, sorting the pairs by expert, and mixing the experts' outputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aquaserve.kernels.layout import ALL_EXPERTS, Dispatch, NormBounds, Selector, Survivors, TopKOutput
from aquaserve.kernels.triton.arithmetic import sigmoid
from aquaserve.kernels.triton.dense import row_tiles

_TILE = 8192  # elements for a program of eight warps
_MOST_COMPARED = tl.constexpr(128)  # experts, each with each. More would spill registers.


@triton.jit
def _prune(
    leading: tl.tensor, x: tl.tensor, rest: tl.tensor, error: tl.tensor, experts: tl.tensor, stopped: tl.tensor,
    leading_stride: int, x_stride: int, rounding: float, tolerance: float,
    E: tl.constexpr, K: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr, RENORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr, COLUMNS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    inputs = tl.load(x + token * x_stride + tl.arange(0, INPUTS), tl.arange(0, INPUTS) < WIDTH, 0.0).to(tl.float32)
    length, column = tl.sqrt_rn(tl.sum(inputs * inputs)), tl.arange(0, COLUMNS)[None, :]
    runs = leading + token * leading_stride + expert[:, None] * RUN + column
    part = tl.load(runs, (expert[:, None] < E) & (column < RUN), 0.0).to(tl.float32)
    known = tl.sqrt_rn(tl.sum(part * part, 1))
    slack, far = tl.load(error + expert, expert < E, 0.0) * length, tl.load(rest + expert, expert < E, 0.0) * length
    lower = tl.where(known > slack, known - slack, 0.0)
    upper = tl.sqrt_rn((known + slack) * (known + slack) + far * far)

    left = lower
    for _ in range(K - 1):
        left = tl.where(expert == tl.argmax(left, 0), -1.0, left)
    stops = upper * (1 + rounding) < tl.max(left, 0) * (1 - rounding)
    if not RENORMALIZE:
        stops &= upper - lower <= tolerance
    tl.store(experts + token * E + expert, tl.where(stops, E, expert), expert < E)
    tl.store(stopped + token * E + expert, tl.where(stops, known, -1.0), expert < E)


def prune(leading: Tensor, x: Tensor, bounds: NormBounds, selector: Selector) -> Survivors:
    shape, run = (len(x), selector.experts), leading.shape[1] // selector.experts
    found = Survivors(x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32))
    _prune[(len(x),)](
        leading, x, bounds.rest, bounds.error, *found, leading.stride(0), x.stride(0), bounds.rounding,
        bounds.tolerance, selector.experts, selector.active, run, x.shape[1], selector.renormalize,
        *map(triton.next_power_of_2, (selector.experts, run, x.shape[1])),
    )  # fmt: skip
    return found


@triton.jit(do_not_specialize=["tokens"])
def _select(
    x: tl.tensor, bias: tl.tensor, stopped: tl.tensor, experts: tl.tensor, shares: tl.tensor, stride: int, tokens: int,
    E: tl.constexpr, K: tl.constexpr, RUN: tl.constexpr, BY_NORM: tl.constexpr, RENORMALIZE: tl.constexpr,
    REST_SCALE: tl.constexpr,
    TOKENS: tl.constexpr, EXPERTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Top K and softmax. An expert's place is the number that beat it, so one pass finds all K of a few."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    live, run = (token < tokens) & (expert < E), x + token * stride + expert * RUN
    read = live
    if stopped is not None:
        known = tl.load(stopped + token * E + expert, live, -1.0)
        read = live & (known < 0)
    if BY_NORM:
        squares = tl.full([TOKENS, EXPERTS, COLUMNS], 0.0, tl.float32)
        for start in range(0, RUN, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, None, :]
            part = tl.load(run[:, :, None] + column, read[:, :, None] & (column < RUN), 0.0).to(tl.float32)
            if REST_SCALE != 1.0:
                part *= tl.where(column == 0, 1.0, REST_SCALE)
            squares += part * part
        score = tl.sqrt_rn(tl.sum(squares, 2))
    else:
        score = tl.load(run, live, 0.0).to(tl.float32)
    if bias is not None:  # a selector by sigmoid
        weight = sigmoid(score)
        score = weight + tl.load(bias + expert, expert < E, 0.0)
    if stopped is not None:
        score = tl.where(known < 0, score, -1.0)
    # NaN would leave the order partial and the places not distinct. Padding loses even to −∞, by its index.
    score = tl.where(expert < E, tl.where(score == score, score, float("inf")), float("-inf"))

    if EXPERTS <= _MOST_COMPARED:
        mine, theirs = score[:, None, :], score[:, :, None]
        beaten = (theirs > mine) | ((theirs == mine) & (expert[:, :, None] < expert[:, None, :]))
        place = tl.sum(beaten.to(tl.int32), 1)
    else:
        place = tl.full([TOKENS, EXPERTS], K, tl.int32)
        for k in range(K):
            best = tl.max(tl.where(place == K, score, float("-inf")), 1)[:, None]
            first = tl.min(tl.where((place == K) & (score == best), expert, EXPERTS), 1)[:, None]
            place = tl.where(expert == first, k, place)
    if stopped is not None:
        score = tl.where(known < 0, score, known)
    if bias is None:
        weight = tl.exp(score - tl.max(score, 1)[:, None])
    if RENORMALIZE:
        weight = tl.where(place < K, weight, 0.0)
    if RENORMALIZE or bias is None:
        weight /= tl.sum(weight, 1)[:, None] + 1e-20
    chosen = live & (place < K)
    tl.store(experts + token * K + place, expert, chosen)
    tl.store(shares + token * K + place, weight, chosen)


def select(x: Tensor, selector: Selector, bias: Tensor | None = None, stopped: Tensor | None = None) -> TopKOutput:
    shape = len(x), selector.active
    choice = TopKOutput(x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32))
    run, padded = x.shape[1] // selector.experts, triton.next_power_of_2(selector.experts)
    columns = min(triton.next_power_of_2(run), 128, _TILE // padded)
    together = max(1, _TILE // (padded * max(padded, columns)))
    _select[(triton.cdiv(len(x), together),)](
        x, bias, stopped, *choice, x.stride(0), len(x), selector.experts, selector.active, run, selector.by_norm,
        selector.renormalize, float(selector.rest_scale), together, padded, columns, num_warps=8,
    )  # fmt: skip
    return choice


@triton.jit(do_not_specialize=["count"])
def _dispatch(
    experts: tl.tensor, pairs: tl.tensor, starts: tl.tensor, load: tl.tensor, rows: tl.tensor, count: int,
    K: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """A stable counting sort with a program for each expert. Each reads all pairs twice, and waits for no other."""
    expert = tl.program_id(0)
    if rows is not None:
        count = tl.load(rows) * K
    earlier = tl.full([PAIRS], 0, tl.int32)
    for start in range(0, count, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        earlier += (tl.load(experts + pair, pair < count, expert) < expert).to(tl.int32)
    begin = tl.sum(earlier)

    end = begin
    for start in range(0, count, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        mine = (tl.load(experts + pair, pair < count, -1) == expert).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(mine, 0) - 1, pair, mine == 1)
        end += tl.sum(mine)
    tl.store(starts, 0, expert == 0)
    tl.store(starts + expert + 1, end)
    tl.atomic_add(load + expert, (end - begin).to(tl.int64), sem="relaxed")


def dispatch(choice: TopKOutput, load: Tensor, rows: Tensor | None) -> Dispatch:
    """Groups pairs by expert. Tokens past `rows`, int32 [1], are padding: they go to none, and read no weights."""
    experts = choice.experts.contiguous()
    sent = Dispatch(torch.empty_like(experts), experts.new_empty(len(load) + 1))
    _dispatch[(len(load),)](experts, *sent, load, rows, experts.numel(), experts.shape[1], PAIRS=2048, num_warps=8)
    return sent


@triton.jit(do_not_specialize=["tokens", "first", "end"])
def _combine(
    x: tl.tensor, experts: tl.tensor, shares: tl.tensor, residual: tl.tensor, out: tl.tensor,
    x_stride: int, residual_stride: int, tokens: int, scale: float, first: int, end: int,
    K: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `experts`, only those from `first` to `end` count."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (token < tokens) & (column < WIDTH)
    total = tl.full([TOKENS, COLUMNS], 0.0, tl.float32)
    if residual is not None:
        total = tl.load(residual + token * residual_stride + column, live, 0.0).to(tl.float32)
    for k in tl.static_range(K):
        share, counts = tl.load(shares + token * K + k, token < tokens, 0.0) * scale, live
        if experts is not None:
            expert = tl.load(experts + token * K + k, token < tokens, 0)
            counts = live & (first <= expert) & (expert < end)
        total += tl.load(x + token * x_stride + k * WIDTH + column, counts, 0.0).to(tl.float32) * share
    tl.store(out + token * WIDTH + column, total, live)


def combine(x: Tensor, choice: TopKOutput, residual: Tensor | None, scale: float, held: range = ALL_EXPERTS) -> Tensor:
    out = (x if residual is None else residual).new_empty(len(x), x.shape[1] // choice.shares.shape[1])
    grid, *tile = row_tiles(out)
    _combine[grid](
        x, None if held == ALL_EXPERTS else choice.experts.contiguous(), choice.shares.contiguous(), residual, out,
        x.stride(0), 0 if residual is None else residual.stride(0), len(x), float(scale), held.start, held.stop,
        choice.shares.shape[1], out.shape[1], *tile,
    )  # fmt: skip
    return out
