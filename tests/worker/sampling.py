"""The sampler and a request's two halves, the scheduler's and the worker's, without an engine."""

import torch

from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker.request import Request
from aquaserve.worker.request_state import RequestState
from aquaserve.worker.sampler import Sampler

REFERENCE = ReferenceBackend(torch.device("cpu"))


class Drawing:
    def __init__(self, prompt, params, eos=(), vocab=1 << 20):
        request = Request(0, prompt, params)
        self.sequence, self.state = Sequence(request, frozenset(eos)), RequestState(request, frozenset(eos), vocab)
        self.tokens = self.sequence.tokens

    def append(self, token):
        self.state.tokens.append(token)
        finish = self.sequence.append(token)
        return "error" if self.state.matcher and self.state.matcher.failed else finish


def sample(logits, drawings, ops=REFERENCE):
    return Sampler(ops, logits.shape[1], len(drawings)).sample(logits, [one.state for one in drawings]).tolist()
