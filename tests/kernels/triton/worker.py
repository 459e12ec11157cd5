"""A process with a Triton back end of its own.

Triton reads TRITON_INTERPRET as it is imported, and torch may import it first. So no test here runs a kernel in
pytest's process, and none depends on what other tests have set or imported.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch


class Worker(ProcessPoolExecutor):
    def __init__(self, device, *, interpret):
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (interpret,))
        self.device = device

    def start(self, function, *args):
        """A future of function(backend, *args), where `function` can be imported by its name."""
        return self.submit(_call, self.device, function, args)

    def __call__(self, function, *args):
        return self.start(function, *args).result()


def _start(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    torch.set_num_threads(1)
    if interpret:  # outside debug mode it drops its tests for overflow, but only after it has computed them
        from triton.runtime.interpreter import interpreter_builder

        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def _call(device, function, args):
    from aquaserve.kernels.triton.backend import TritonBackend

    return function(TritonBackend(torch.device(device)), *args)
