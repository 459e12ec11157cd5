"""The Triton kernels as a back end."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import triton
from torch import Tensor

from aquaserve.kernels.backend import Backend, Step
from aquaserve.kernels.layout import Dispatch, HotCode, LayerCode, Matrix, TopKOutput
from aquaserve.kernels.triton import attention, dense, encode, grouped, hot, hot_encode, planes, rebuild, routing, slabs
from aquaserve.kernels.triton.bands import with_bands
from aquaserve.kernels.triton.constants import INTERPRETED
from aquaserve.kernels.triton.graphs import CudaGraphs
from aquaserve.system.errors import UserError


class TritonBackend(Backend):
    """Triton kernels and cuBLAS on an NVIDIA GPU, or Triton's interpreter on the CPU."""

    def __init__(self, device: torch.device) -> None:
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton means to stop fusing multiply-adds by default
        self.device = device
        self._rows: Tensor | None = None  # while a step is captured: how many of its rows are not padding
        self.description = f"Triton {triton.__version__}{', interpreted (slow)' if INTERPRETED else ''}"
        if device.type == "cpu" and not INTERPRETED:
            raise UserError("The Triton kernels need a GPU, or TRITON_INTERPRET=1 to be interpreted on the CPU.")
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
            if torch.cuda.get_device_capability(device) < (8, 0):
                raise UserError(f"The Triton kernels need compute capability 8.0 or later, which the {name} lacks.")
            if device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the current device, wherever the tensors are
            self.description += f" on {name}"

    rms_norm = staticmethod(dense.rms_norm)
    linear = staticmethod(dense.linear)
    select = staticmethod(routing.select)
    grouped_linear = staticmethod(grouped.grouped_linear)
    combine = staticmethod(routing.combine)
    rotate_and_store = staticmethod(slabs.rotate_and_store)
    attend_exact = staticmethod(attention.attend_exact)
    attend_records = staticmethod(rebuild.attend_records)
    expand = staticmethod(rebuild.expand)
    rebuild = staticmethod(rebuild.rebuild)  # from here on the name hides the module
    encode = staticmethod(encode.encode)
    encode_hot = staticmethod(hot_encode.encode)
    attend_hot = staticmethod(hot.attend)
    scratch = staticmethod(planes.scratch)
    read_state = staticmethod(planes.read_state)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        matrix = super().pack(weight, None if bias is None else bias.to(weight.dtype), gated=gated)
        return replace(matrix, data=grouped.align(matrix.data)) if weight.dim() == 3 else matrix

    def dispatch(self, choice: TopKOutput, load: Tensor) -> Dispatch:
        return routing.dispatch(choice, load, self._rows)

    def capture(self, steps: Iterable[Step], rows: Tensor) -> list[Step]:
        self._rows = rows
        try:
            return list(map(self._graphs(), steps))
        finally:
            self._rows = None

    def _graphs(self) -> Callable[[Step], Step]:
        return CudaGraphs(self.device).capture

    def pack_hot_code(self, code: HotCode) -> HotCode:
        return with_bands(code, self.device, super().pack_hot_code(code))

    def pack_code(self, code: LayerCode) -> LayerCode:
        return planes.pack_code(code, self.device)
