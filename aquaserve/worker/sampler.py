"""Logits to tokens, for a batch whose rows each have their own settings and seed.

A draw's random number is hashed from the request's seed and the token's index, so it doesn't depend on what else is in
the batch. Tokens stay on the device, so that the next step can be queued before the host has seen them.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Draw
from aquaserve.kernels.transfer import on_device
from aquaserve.worker.request import Logprob
from aquaserve.worker.request_state import RequestState

GREEDY_BELOW = 1e-5  # a temperature
EXTREME = 1e9  # temperatures and penalties beyond it, or its inverse, act as it does and can't overflow
LOWEST_LOGPROB = -9999.0  # as OpenAI reports an impossible token

Row = tuple[RequestState, int]  # a request, and the index in its output of the token to be drawn


def sample(ops: Backend, logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """int32 [rows]: each row's next token, or −1 if its logits are not numbers. `logits` is left as it is."""
    return ops.sample(_adjusted(logits.float(), rows), [_draw(*row, logits.shape[1]) for row in rows])


def logprobs(logits: Tensor, tokens: Tensor, tops: Sequence[int]) -> list[Logprob]:
    """The log-probability of one token in each row, with that row's number of alternatives."""
    every = logits.float().log_softmax(1)
    best, ids = every.topk(min(max(tops), every.shape[1]))
    values = torch.cat([every.gather(1, tokens.long()[:, None]), best], 1)
    rows = zip(values.nan_to_num(LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB).tolist(), ids.tolist(), tops, strict=True)
    return [Logprob(row[0], tuple(zip(names[:top], row[1:], strict=False))) for row, names, top in rows]


def _draw(state: RequestState, index: int, vocab: int) -> Draw:
    params = state.params
    if params.temperature < GREEDY_BELOW or params.top_k == 1:
        return Draw(seed=0, temperature=0, top_p=1, min_p=0, top_k=0)
    seed = int.from_bytes(hashlib.blake2b(f"{state.seed} {index} 0".encode(), digest_size=8).digest())
    top_k = params.top_k if params.top_k < vocab else 0
    return Draw(seed, min(params.temperature, EXTREME), params.top_p, params.min_p, top_k)


def _adjusted(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """The logits after penalties, grammars, biases and bans. A copy, if they differ."""
    device, vocab = logits.device, logits.shape[1]
    places: list[int] = []
    added: list[float] = []
    if any(state.penalized or state.matcher for state, _ in rows):
        logits = logits.clone()
    for row, (state, index) in enumerate(rows):
        params, biases = state.params, state.params.logit_bias
        if state.penalized and state.distinct:
            at, counts = on_device(state.distinct, device), on_device(state.counts, device, np.float32)
            penalty, seen = min(max(params.repetition_penalty, 1 / EXTREME), EXTREME), logits[row, at]
            repeated = params.presence_penalty * (counts > 0) + params.frequency_penalty * counts
            logits[row, at] = torch.where(seen > 0, seen / penalty, seen * penalty) - repeated
        if state.matcher:
            banned = state.matcher.banned(state.tokens, vocab, index >= params.min_tokens and not params.ignore_eos)
            logits[row].masked_fill_(on_device(banned, device, np.bool_), -torch.inf)
        elif index < params.min_tokens:
            biases = biases | dict.fromkeys(state.ends, -torch.inf)
        places += (row * vocab + token for token in biases)
        added += biases.values()
    if not places:
        return logits
    return (
        logits.flatten().index_add(0, on_device(places, device), on_device(added, device, np.float32)).view(-1, vocab)
    )
