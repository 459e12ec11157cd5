"""The sampler and a request's two halves, the scheduler's and the worker's, without an engine."""

import torch

from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker import sampler
from aquaserve.worker.request import Request
from aquaserve.worker.request_state import RequestState

REFERENCE = ReferenceBackend(torch.device("cpu"))


class Drawing:
    def __init__(self, prompt, params, eos=()):
        request = Request(0, prompt, params)
        self.sequence, self.state = Sequence(request, frozenset(eos)), RequestState(request, frozenset(eos))
        self.tokens = self.sequence.tokens

    def append(self, token):
        self.state.append(token)
        finish = self.sequence.append(token)
        return "error" if self.state.matcher and self.state.matcher.failed else finish


def sample(logits, drawings, ops=REFERENCE):
    return sampler.sample(ops, logits, [(one.state, one.sequence.num_generated) for one in drawings]).tolist()
