"""The Triton kernels as a back end."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor

from aquaserve.kernels.backend import Backend, Step
from aquaserve.kernels.layout import Dispatch, ExpertInput, Heads, HotCode, LayerCode, Matrix, Product, TopKOutput
from aquaserve.kernels.quantized import QuantizedMatrix, QuantizedWeight, Weight
from aquaserve.kernels.triton import (
    bands,
    decode,
    dense,
    encode,
    few_rows,
    grouped,
    hot,
    hot_encode,
    planes,
    prefill,
    quantized,
    rebuild,
    recurrent,
    routing,
    sampling,
    slabs,
    tuning,
)
from aquaserve.kernels.triton.card import card
from aquaserve.kernels.triton.constants import INTERPRETED
from aquaserve.kernels.triton.graphs import CudaGraphs
from aquaserve.system.errors import UserError


class TritonBackend(Backend):
    """Triton kernels and cuBLAS on an NVIDIA GPU, or Triton's interpreter on the CPU."""

    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton means to stop fusing multiply-adds by default
        self.device = device
        self._rows: Tensor | None = None  # while a step is captured: how many of its rows are not padding
        self._tiles = tuning.Tiles()
        self._side: torch.cuda.Stream | None = None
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
            self._side = torch.cuda.Stream(device)

    rms_norm = staticmethod(dense.rms_norm)
    gate = staticmethod(dense.gate)
    prune = staticmethod(routing.prune)
    select = staticmethod(routing.select)
    combine = staticmethod(routing.combine)
    rotate_and_store = staticmethod(slabs.rotate_and_store)
    attend_exact = staticmethod(prefill.attend_exact)
    attend_records = staticmethod(rebuild.attend_records)
    expand = staticmethod(rebuild.expand)
    rebuild = staticmethod(rebuild.rebuild)  # from here on the name hides the module
    encode = staticmethod(encode.encode)
    encode_hot = staticmethod(hot_encode.encode)
    encode_hot_layers = staticmethod(hot_encode.encode_layers)
    attend_hot = staticmethod(hot.attend)
    convolve = staticmethod(recurrent.convolve)
    scan = staticmethod(recurrent.scan)
    attend_decodes = staticmethod(decode.attend_decodes)
    adjust_logits = staticmethod(sampling.adjust_logits)
    sample = staticmethod(sampling.sample)
    copy_blocks = staticmethod(slabs.copy_blocks)
    scratch = staticmethod(planes.scratch)
    states = staticmethod(planes.states)

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        matrix = super().pack(weight, None if bias is None else bias.to(weight.dtype).contiguous(), gated=gated)
        if isinstance(weight, QuantizedWeight):
            return matrix
        return replace(matrix, data=grouped.align(matrix.data) if weight.dim() == 3 else matrix.data.contiguous())

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        return self._linear(x, None, 0, matrix, residual, scale)

    def normed_linear(self, x: Tensor, gain: Tensor, eps: float, matrix: Matrix, scale: float = 1.0) -> Tensor:
        return self._linear(x, gain, eps, matrix, None, scale)

    def _linear(
        self, x: Tensor, gain: Tensor | None, eps: float, matrix: Matrix, residual: Tensor | None, scale: float
    ) -> Tensor:
        product = Product(matrix, normed=gain is not None, added=residual is not None)
        tile = next((self._tiles.of(product, rows) for rows in few_rows.CANDIDATES if len(x) <= rows), None)
        if not tile and isinstance(matrix, QuantizedMatrix):
            return quantized.linear(x, gain, eps, matrix, residual, scale)
        return few_rows.linear(tile, x, gain, eps, matrix, residual, scale)

    def grouped_linear(
        self, x: Tensor, matrix: Matrix, dispatch: Dispatch, source: ExpertInput, gate: Tensor | None = None
    ) -> Tensor:
        product = Product(matrix, source=source, active=dispatch.pairs.shape[1], has_gate=gate is not None)
        tile = self._tiles.of(product, grouped.load_of(dispatch.pairs.numel(), matrix))
        return grouped.grouped_linear(tile, x, matrix, dispatch, source, gate)

    def tune(self, products: Iterable[Product]) -> None:
        if self.device.type == "cuda":
            self._tiles.tune(products, self.device)

    def warm_attention(self, heads: Heads, tokens: int, context: int, *, hot: bool) -> None:
        dtype = torch.float16 if hot and heads.dtype.itemsize == 2 else heads.dtype  # hot copies are unpacked to it
        prefill.build_plans(heads, dtype, tokens, context, self.device)

    def splits_at_once(self) -> int:
        return decode.PROGRAMS_AT_ONCE * card().multiprocessors

    def run_beside(self, work: Callable[[], object]) -> Callable[[], None]:
        if not self._side:
            return super().run_beside(work)
        self._side.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._side):
            work()
        done = self._side.record_event()
        return lambda: torch.cuda.current_stream(self.device).wait_event(done)

    def dispatch(self, choice: TopKOutput, load: Tensor) -> Dispatch:
        return routing.dispatch(choice, load, self._rows)

    def capture(self, steps: Iterable[Step], rows: Tensor | None) -> list[Step]:
        self._rows = rows
        try:
            return list(map(self._graphs(), steps))
        finally:
            self._rows = None

    def _graphs(self) -> Callable[[Step], Step]:
        return CudaGraphs(self.device).capture

    def pack_hot_code(self, code: HotCode) -> HotCode:
        return self.pack_hot_codes([code])[0]

    def pack_hot_codes(self, codes: Sequence[HotCode]) -> list[HotCode]:
        return bands.pack_codes(codes, self.device)

    def pack_code(self, code: LayerCode) -> LayerCode:
        return planes.pack_code(code, self.device)
