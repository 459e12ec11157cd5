"""Logits to tokens, for a batch whose rows each have their own settings and seed.

A draw inverts the cumulative weights at a number hashed from the seed and the token's index, so it doesn't depend on
what else is in the batch. Top-p needs no sort: a drawn token is kept if the likelier ones weigh less than p, and
otherwise it is drawn again from those likelier ones, which still include the whole nucleus.
"""

import hashlib
from collections import abc

import numpy as np
import torch
from torch import Tensor

from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker.request import Logprob, SamplingParams

try:
    from aquaserve.kernels.cpu import sampling as native
except ImportError:  # start-up says that the C++ kernels are missing
    native = None  # type: ignore[assignment]

GREEDY_BELOW = 1e-5  # a temperature
EXTREME = 1e9  # temperatures and penalties beyond it, or its inverse, act as it does and can't overflow
LOWEST_LOGPROB = -9999.0  # as OpenAI reports an impossible token


def logprobs(logits: Tensor, tokens: abc.Sequence[int], tops: abc.Sequence[int]) -> list[Logprob]:
    """Of one token in each row, with that row's number of alternatives."""
    every = logits.float().log_softmax(1)
    own = every.gather(1, torch.tensor(tokens, device=every.device)[:, None])
    best, ids = every.topk(min(max(tops), every.shape[1]))
    values = torch.cat([own, best], 1).nan_to_num(LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB).tolist()
    rows = zip(values, ids.tolist(), tops, strict=True)
    return [Logprob(row[0], tuple(zip(names[:top], row[1:], strict=False))) for row, names, top in rows]


def _adjusted(logits: Tensor, sequences: abc.Sequence[Sequence]) -> Tensor:
    """The logits after penalties, biases and bans. A copy, if they differ."""
    result = logits

    def row(index: int, tokens: abc.Iterable[int]) -> tuple[Tensor, Tensor]:
        nonlocal result
        result = logits.clone() if result is logits else result
        return result[index], torch.tensor(list(tokens), device=logits.device)

    for index, sequence in enumerate(sequences):
        params = sequence.params
        if sequence.distinct and (
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        ):
            x, _ = row(index, ())
            at, counts = (torch.from_numpy(np.array(a)).to(x.device) for a in (sequence.distinct, sequence.counts))
            penalty, seen = min(max(params.repetition_penalty, 1 / EXTREME), EXTREME), x[at]
            repeated = params.presence_penalty * (counts > 0) + params.frequency_penalty * counts
            x[at] = torch.where(seen > 0, seen / penalty, seen * penalty) - repeated
        if params.logit_bias:
            x, at = row(index, params.logit_bias)
            x[at] += x.new_tensor(list(params.logit_bias.values()))
        if sequence.guide:
            x, _ = row(index, ())
            may_end = sequence.generated >= params.min_tokens and not params.ignore_eos
            banned = sequence.guide.banned(sequence.tokens[len(sequence.prompt) :], len(x), may_end=may_end)
            x.masked_fill_(torch.from_numpy(banned).to(x.device), -torch.inf)
        elif sequence.generated < params.min_tokens and sequence.ends:
            x, at = row(index, sequence.ends)
            x[at] = -torch.inf
    return result


def _bits(sequence: Sequence, attempt: int, size: int) -> int:
    """`size` random bytes."""
    key = f"{sequence.seed} {sequence.generated} {attempt}"
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=size).digest())


def _draw(below_best: Tensor, sequences: abc.Sequence[Sequence]) -> list[int]:
    def column(values: abc.Iterable[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(list(values), dtype=dtype, device=below_best.device)[:, None]

    settings, vocab = [sequence.params for sequence in sequences], below_best.shape[1]
    scaled = below_best / column(min(params.temperature, EXTREME) for params in settings)
    weights = scaled.exp_()  # the likeliest token's is 1
    counts = [params.top_k if params.top_k < vocab else 0 for params in settings]
    if any(counts):  # by logit, since a high temperature can make unequal logits weigh the same
        kth = below_best.topk(max(counts)).values.gather(1, column((max(k - 1, 0) for k in counts), torch.int64))
        weights.masked_fill_(below_best < kth.masked_fill(column(counts) == 0, -torch.inf), 0)
    if any(params.min_p for params in settings):
        weights.masked_fill_(weights < column(params.min_p for params in settings), 0)

    tokens, rows, nucleus = [0] * len(sequences), list(range(len(sequences))), None
    for attempt in range(vocab + 1):
        cumulative = weights.cumsum(1)
        total = cumulative[:, -1:]
        at = column(_bits(sequences[row], attempt, 3) / 2**24 for row in rows) * total  # exact in fp32
        drawn = torch.searchsorted(cumulative, at, right=True).clamp(max=vocab - 1)
        own = weights.gather(1, drawn)
        kept = own > 0  # false only if rounding passed the last token with any weight
        if any(settings[row].top_p < 1 for row in rows):
            shares = column(settings[row].top_p if settings[row].top_p < 1 else 2 for row in rows)
            nucleus = shares * total if nucleus is None else nucleus
            weights = weights * (weights > own)
            kept &= (weights.sum(1, keepdim=True) < nucleus) | (own == 1)
        found = torch.where(kept, drawn, -1).flatten().tolist()
        for row, token in zip(rows, found, strict=True):
            tokens[row] = token
        if not (again := [i for i, token in enumerate(found) if token < 0]):
            break
        rows, weights, nucleus = [rows[i] for i in again], weights[again], None if nucleus is None else nucleus[again]
    return tokens


def sample(logits: Tensor, sequences: abc.Sequence[Sequence]) -> list[int | None]:
    """None for a row whose logits are not numbers."""
    logits = _adjusted(logits.float(), sequences)
    found = (_sample_natively if logits.is_cpu and native else _sample_with_torch)(logits, sequences)
    return [None if token < 0 else token for token in found]


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < GREEDY_BELOW or params.top_k == 1


def _sample_natively(logits: Tensor, sequences: abc.Sequence[Sequence]) -> list[int]:
    def settings(sequence: Sequence) -> "native.Draw":
        params = sequence.params
        if is_greedy(params):
            return 0, 0, 1, 0, 0
        top_k = params.top_k if params.top_k < logits.shape[1] else 0
        return _bits(sequence, 0, 8), min(params.temperature, EXTREME), params.top_p, params.min_p, top_k

    return native.draw(logits, [settings(sequence) for sequence in sequences])


def _sample_with_torch(logits: Tensor, sequences: abc.Sequence[Sequence]) -> list[int]:
    likeliest = logits.argmax(1)
    best = logits.gather(1, likeliest[:, None])
    found = torch.where(best[:, 0].isfinite(), likeliest, -1).tolist()
    random = [row for row, sequence in enumerate(sequences) if not is_greedy(sequence.params) and found[row] >= 0]
    if random:
        below_best = logits - best if len(random) == len(found) else logits[random] - best[random]
        for row, token in zip(random, _draw(below_best, [sequences[row] for row in random]), strict=True):
            found[row] = token
    return found
