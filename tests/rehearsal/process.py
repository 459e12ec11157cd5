"""A process with a pretend GPU of its own, since installing one patches torch for good."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks.pretend_gpu import PretendGpu

_gpu = None


class Rehearsal(ProcessPoolExecutor):
    def __init__(self, cache_folder, *, hollow):
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (str(cache_folder), hollow))

    def __call__(self, function, *args):
        """function(gpu, *args), and the faults that it made. `function` can be imported by its name."""
        return self.submit(_call, function, args).result()

    def clean(self, function, *args):
        result, faults = self(function, *args)
        assert faults == []
        return result


def _start(cache_folder, hollow):
    global _gpu
    os.environ.update(AQUASERVE_CACHE_DIR=cache_folder, TRITON_INTERPRET="0", TQDM_DISABLE="1")
    _gpu = PretendGpu(hollow=hollow)


def _call(function, args):
    _gpu.faults.clear()
    return function(_gpu, *args), list(_gpu.faults)
