"""Logits to tokens, for a batch whose rows each have their own settings and seed.

A draw's random numbers depend only on the request's seed and the token's index, whatever else is in the batch. Tokens
are drawn and counted on the device, so the next step can be queued before the host has seen them.
"""

from array import array
from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from aquaserve.kernels.backend import SamplingOps
from aquaserve.kernels.layout import DRAW, Draws
from aquaserve.kernels.transfer import on_device
from aquaserve.worker.request_state import RequestState


class Sampler:
    """Draws a token for each of up to `rows` requests, and keeps the token counts of those that have penalties."""

    def __init__(self, ops: SamplingOps, vocab: int, rows: int) -> None:
        self.ops, self.vocab = ops, vocab
        self._counts = torch.empty(rows, vocab, dtype=torch.int16, device=ops.device)
        self._no_masks = torch.empty(1, -(-vocab // 32), dtype=torch.int32, device=ops.device)
        self._slots: dict[RequestState, int] = {}  # each one's row of the counts
        self._free = list(reversed(range(rows)))

    def release(self, state: RequestState) -> None:
        """Frees a request's counts. They are made again from its tokens if it draws another."""
        if state in self._slots:
            self._free.append(self._slots.pop(state))

    def sample(self, logits: Tensor, states: Sequence[RequestState]) -> Tensor:
        """int32 [rows]: each request's next token, or −1 if its logits are not numbers. `logits` is left as it is."""
        draws = np.frombuffer(bytearray().join([state.draw for state in states]), DRAW)
        draws["index"] = array("i", [len(state.tokens) - len(state.prompt) for state in states])
        newcomers = self._assign_slots(states)
        draws["counts"] = array("i", map(self._slots.get, states, repeat(-1)))
        steered = [(row, state) for row, state in enumerate(states) if state.steered]
        masks = {row: state.allowed(self.vocab) for row, state in steered if state.masked}
        biases = {row * self.vocab + token: bias for row, state in steered for token, bias in state.biases().items()}

        arrays = {"draws": draws.view(np.int32).reshape(len(states), -1)}
        if masks:
            draws["mask"][list(masks)] = range(len(masks))
            arrays["masks"] = np.stack(list(masks.values()))
        if biases:
            arrays |= {"biased": np.array(list(biases)), "biases": np.array(list(biases.values()), np.float32)}
        if newcomers:
            arrays |= zip(("slots", "counted", "counts"), self._first_counts(newcomers), strict=True)
        sent = dict(zip(arrays, on_device(self.ops.device, *arrays.values()), strict=True))

        batch = Draws(draws, sent["draws"])
        if newcomers:
            self._counts.index_fill_(0, sent["slots"], 0).view(-1).index_copy_(0, sent["counted"], sent["counts"])
        if masks or biases or (draws["counts"] >= 0).any():
            logits = self.ops.adjust_logits(logits, batch, self._counts, sent.get("masks", self._no_masks))
        if biases:
            logits.view(-1).index_add_(0, sent["biased"], sent["biases"])
        return self.ops.sample(logits, batch, self._counts)

    def _assign_slots(self, states: Sequence[RequestState]) -> list[RequestState]:
        """Gives counts to those that lack them, and returns those. If none are free, a preempted request's will do."""
        newcomers = [state for state in states if state.penalized and state not in self._slots]
        if len(newcomers) > len(self._free):
            for state in self._slots.keys() - states:
                self.release(state)
        self._slots |= {state: self._free.pop() for state in newcomers}
        return newcomers

    def _first_counts(self, states: Sequence[RequestState]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These requests' slots, and the places and values of their counts that are not 0."""
        places, values = [], []
        for state in states:
            tokens, each = np.unique(state.tokens, return_inverse=True)
            counts = 2 * np.bincount(each[len(state.prompt) :], minlength=len(tokens)).clip(max=2**14 - 1)
            counts[each[: len(state.prompt)]] |= 1
            places.append(self._slots[state] * self.vocab + tokens)
            values.append(counts.astype(np.int16))
        return (
            np.array([self._slots[state] for state in states], np.int64),
            np.concatenate(places),
            np.concatenate(values),
        )
