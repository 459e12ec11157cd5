"""A stand-in for CUDA graphs on the CPU, with their limits.

Capturing launches no kernel. A replay runs no Python of the step's: it repeats the kernels with the grids, scalars and
tensors that they had, so any value that the host should have passed afresh is stale. Memory that the step allocates
holds NaN at each replay, as a graph's shared memory may.
"""

from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import GridExecutor

from aquaserve.kernels.triton.backend import TritonBackend

aten = torch.ops.aten


class _Recorder(TorchDispatchMode):
    def __init__(self, tape):
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in (aten._local_scalar_dense.default, aten.lift_fresh.default), "no graph can reach the host"
        again = partial(op, *args, **kwargs or {})
        result = again()
        if "empty" in op.__name__:
            self.tape.append(lambda: result.view(torch.uint8).fill_(255))
        elif op._schema.is_mutable:
            self.tape.append(again)
        elif not op.is_view:
            self.tape.append(lambda: result.copy_(again()))
        return result


def freeze(step):
    tape = []
    step()
    launch = GridExecutor.__call__

    def record(executor, *args, **options):
        tape.append(partial(launch, executor, *args, **options))

    with mock.patch.object(GridExecutor, "__call__", record), _Recorder(tape):
        result = step()

    def replay():
        for operation in tape:
            operation()
        return result

    return replay


class FrozenBackend(TritonBackend):
    def _graphs(self):
        return freeze


def capturing(backend):
    """On a GPU, the real thing."""
    return FrozenBackend(backend.device) if backend.device.type == "cpu" else backend
