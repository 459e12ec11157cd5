"""What a worker remembers of a request from one step to the next."""

import math
import secrets
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from aquaserve.kernels.layout import DRAW
from aquaserve.worker.grammar import GrammarMatcher
from aquaserve.worker.request import Request, SamplingParams

GREEDY_BELOW = 1e-5  # a temperature
_BANNED = -1e20  # finite, so that a token is still drawn where a mask allows only banned ones
EXTREME = 1e9  # temperatures and penalties beyond it, or its inverse, act as it does and can't overflow


class RequestState:
    """A request's tokens so far, and what the sampler needs to know of them."""

    def __init__(self, request: Request, eos_token_ids: frozenset[int], vocab: int) -> None:
        self.prompt, self.params, self.tokens = request.prompt, request.params, list(request.prompt)
        params = self.params
        self.draw = _draw(params, vocab)
        self.ends = params.stop_token_ids | eos_token_ids  # held back until min_tokens
        self.matcher = GrammarMatcher(params.grammar, self.ends, len(self.prompt)) if params.grammar else None
        self.penalized = bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)
        self.masked = bool(self.matcher or params.allowed_token_ids)
        # Whether the host has a say in its draws.
        self.steered = bool(self.masked or params.logit_bias or params.min_tokens or params.bad_sequences)
        self._mask: np.ndarray | None = None
        self._mask_at = 0  # the length for which its grammar made that
        self.held_logits: Tensor | None = None  # of a draw that was postponed
        self.reports = params.hidden_states or params.prompt_logprobs is not None  # on more than its last position
        self.num_scored = 0  # prompt tokens whose log-probabilities were reported

    @property
    def _is_short(self) -> bool:
        return len(self.tokens) - len(self.prompt) < self.params.min_tokens

    @property
    def slowest_mask(self) -> float:
        return self.matcher.slowest if self.matcher else 0.0

    def take_logits(self) -> Tensor:
        logits, self.held_logits = self.held_logits, None
        assert logits is not None
        return logits

    def allowed(self, vocab: int) -> np.ndarray:
        """The mask for the next token, of its grammar or its allowed tokens."""
        if self.matcher and self._mask_at != (length := len(self.tokens)):
            may_end = not (self._is_short or self.params.ignore_eos)
            self._mask, self._mask_at = self.matcher.allowed(self.tokens, vocab, may_end), length
        if self._mask is None:
            bits = np.zeros(vocab + -vocab % 32, np.uint8)
            bits[list(self.params.allowed_token_ids)] = 1
            self._mask = np.packbits(bits, bitorder="little").view(np.int32)
        return self._mask

    def biases(self) -> Mapping[int, float]:
        """What to add to the next token's logits."""
        biases, start = self.params.logit_bias, len(self.prompt)
        if self.params.bad_sequences:
            last = tuple(self.tokens[max(start, len(self.tokens) - max(map(len, self.params.bad_sequences))) :])
            biases = biases | {
                bad[-1]: _BANNED
                for bad in self.params.bad_sequences
                if len(bad) == 1 or last[1 - len(bad) :] == bad[:-1]
            }
        return biases | dict.fromkeys(self.ends, -math.inf) if self._is_short and not self.matcher else biases


def _draw(params: SamplingParams, vocab: int) -> bytes:
    """The DRAW record that all of a request's tokens share, but for their index, counts and mask."""
    seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
    greedy = params.temperature < GREEDY_BELOW or params.top_k == 1
    filters = params.top_p, params.min_p, params.top_k if params.top_k < vocab else 0
    repetition = min(max(params.repetition_penalty, 1 / EXTREME), EXTREME)
    penalties = repetition, params.presence_penalty, params.frequency_penalty
    temperature = 0 if greedy else min(params.temperature, EXTREME)
    return np.array((seed, 0, temperature, *filters, *penalties, -1, -1), DRAW).tobytes()
