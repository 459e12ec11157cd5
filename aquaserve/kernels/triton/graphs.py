"""CUDA graphs: a step's launches, with their grids, scalars and addresses frozen, issued again as one."""

import torch
from torch import Tensor

from aquaserve.kernels.backend import Step


class CudaGraphs:
    """Captures steps as graphs that share their memory, so one's result lasts only until any of them runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))  # for the uploads that prepared the step
        with torch.cuda.stream(self._stream):  # also restores the stream, which a failed capture does not
            step()  # compiles its kernels and gives cuBLAS a workspace on this stream, neither of which can be captured
            self._stream.synchronize()
            # Other threads may be copying pages on streams of their own.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
