"""The reference operations as a back end."""

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Heads, HotCode, LayerCode, Matrix, Records
from aquaserve.kernels.reference import dense, exact, experts, hot, records


class ReferenceBackend(Backend):
    """Plain PyTorch on any device. The other back ends are checked against it, and it serves if none loads."""

    description = "PyTorch reference (slow)"

    def __init__(self, device: torch.device, activations: torch.dtype | None = None) -> None:
        self.device, self.activations = device, activations

    rms_norm = staticmethod(dense.rms_norm)
    linear = staticmethod(dense.linear)
    select = staticmethod(experts.select)
    dispatch = staticmethod(experts.dispatch)
    grouped_linear = staticmethod(experts.grouped_linear)
    combine = staticmethod(experts.combine)
    rotate_and_store = staticmethod(exact.rotate_and_store)
    attend_exact = staticmethod(exact.attend)
    attend_records = staticmethod(records.attend)
    rebuild = staticmethod(records.rebuild)
    encode = staticmethod(records.encode)
    expand = staticmethod(records.expand)
    encode_hot = staticmethod(hot.encode)
    attend_hot = staticmethod(hot.attend)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        # Without instructions for them, torch multiplies 16-bit matrices on a CPU about 8 times slower than fp32.
        return self.activations or (torch.float32 if self.device.type == "cpu" else weights)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        bias = None if bias is None else bias.to(self.device)
        return Matrix(weight.to(self.device), bias, weight.shape[-2] // (1 + gated), weight.shape[-1], gated)

    def embed(self, ids: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        return table.data.index_select(0, ids).to(self.activation_dtype(table.data.dtype)) * scale

    def pack_code(self, code: LayerCode) -> LayerCode:
        return LayerCode(code.layer, code.keys.to(self.device), code.values.to(self.device))

    def pack_hot_code(self, code: HotCode) -> HotCode:
        return code.to(self.device)

    def scratch(self, slots: int, heads: Heads, device: torch.device) -> Tensor:
        return torch.empty(slots, PAGE, 2 * heads.width, device=device)

    def read_state(self, records: Records, slot: int, layer: int) -> Tensor:
        return records.scratch[slot].clone()
