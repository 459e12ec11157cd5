"""CUDA graphs: a step's launches, with their grids, scalars and addresses frozen, issued again as one."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from aquaserve.kernels.backend import Step


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures, since cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream(device)


class CudaGraphs:
    """Captures steps as graphs that share their memory, so one's result lasts only until any of them runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, _stream(device), torch.cuda.graph_pool_handle()

    def capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))  # for the uploads that prepared the step
        with torch.cuda.stream(self._stream):  # also restores the stream, which a failed capture does not
            step()  # compiles its kernels and gives cuBLAS a workspace on this stream, neither of which can be captured
            self._stream.synchronize()
            # Other threads may be copying pages on streams of their own.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def seconds_on_device(step: Step, repeats: int = 5) -> float:
    """The least time that a step takes as a graph, which leaves out the cost of launching its kernels."""
    replay = CudaGraphs(torch.device("cuda", torch.cuda.current_device())).capture(step)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        replay()
        mark.record()
    marks[-1].synchronize()
    return min(begin.elapsed_time(end) for begin, end in pairwise(marks)) / 1e3
