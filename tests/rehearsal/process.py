"""A process with a pretend GPU of its own, since installing one patches torch for good."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from aquaserve.parallel import follower, processes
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
    os.environ.update(AQUASERVE_CACHE_DIR=cache_folder, TRITON_INTERPRET="0", TQDM_DISABLE="1")
    os.environ["PRETEND_HOLLOW"], processes.FOLLOWER = "1" * hollow, __name__
    _install()


def _install():
    global _gpu
    _gpu = PretendGpu(hollow=bool(os.environ["PRETEND_HOLLOW"]), gpus=4)


def main():
    """A follower of a rehearsal's process, which has a pretend GPU too."""
    _install()
    follower.main()


def faults():
    return list(_gpu.faults)


def _call(function, args):
    _gpu.faults.clear()
    return function(_gpu, *args), faults()
