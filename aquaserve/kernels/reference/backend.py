"""The reference operations as a back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Heads, Matrix
from aquaserve.kernels.quantized import QuantizedWeight, Weight
from aquaserve.kernels.reference import decode, dense, exact, experts, hot, records, recurrent, sampling


class ReferenceBackend(Backend):
    """Plain PyTorch on any device. The other back ends are checked against it, and it serves if none loads."""

    description = "PyTorch reference (slow)"
    stops_early = False  # training needs every expert's norm

    def __init__(self, device: torch.device, activations: torch.dtype | None = None) -> None:
        self.device, self.activations = device, activations
        self.asynchronous = device.type != "cpu"

    rms_norm = staticmethod(dense.rms_norm)
    linear = staticmethod(dense.linear)
    gate = staticmethod(dense.gate)
    prune = staticmethod(experts.prune)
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
    convolve = staticmethod(recurrent.convolve)
    scan = staticmethod(recurrent.scan)
    attend_decodes = staticmethod(decode.attend)
    adjust_logits = staticmethod(sampling.adjust_logits)
    sample = staticmethod(sampling.sample)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        # Without instructions for them, torch multiplies 16-bit matrices on a CPU about 8 times slower than fp32.
        return self.activations or (torch.float32 if self.device.type == "cpu" else weights)

    def pack_briefly(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        if isinstance(weight, QuantizedWeight):
            weight = weight.dense(self.activation_dtype(weight.dtype))
        return self.pack(weight, bias, gated=gated)

    def scratch(self, slots: int, heads: Heads, device: torch.device) -> Tensor:
        return torch.empty(slots, PAGE, 2 * heads.width, device=device)

    def states(self, scratch: Tensor, layer: int) -> Sequence[Tensor]:
        return scratch.mT.chunk(2, 1)
