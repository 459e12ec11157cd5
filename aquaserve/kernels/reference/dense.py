"""The decoder's operations. All are differentiable."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation, Matrix
from aquaserve.kernels.quantized import QuantizedMatrix


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    y = F.rms_norm(x.unflatten(1, (-1, len(weight))), weight.shape, weight, eps).flatten(1)
    return y if residual is None else residual + y


def gate(x: Tensor, gates: Tensor, activation: Activation, bias: Tensor | None = None) -> Tensor:
    g, runs = (gates if bias is None else gates + bias)[..., None], x.unflatten(1, (gates.shape[1], -1))
    if activation == Activation.CLAMPED:
        g, runs = g.clamp(max=CLAMPED_LIMIT), runs.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT) + 1
        factors = g * torch.sigmoid(CLAMPED_SLOPE * g)
    elif activation == Activation.GELU:
        factors = F.gelu(g, approximate="tanh")
    else:
        factors = F.silu(g) if activation == Activation.SILU else torch.sigmoid(g)
    return (factors * runs).flatten(1).to(x.dtype)


def linear(x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    weight = matrix.unpacked().dense(x.dtype) if isinstance(matrix, QuantizedMatrix) else matrix.data.to(x.dtype)
    y = F.linear(x, weight, None if matrix.bias is None else matrix.bias.to(x.dtype))
    if matrix.gated:
        gates, others = y.chunk(2, 1)
        y = gate(others, gates, matrix.activation)
    if residual is not None:
        return torch.add(residual, y, alpha=scale)
    return y if scale == 1 else y * scale


def rotate(x: Tensor, positions: Tensor, rope: Tensor, *, inverse: bool = False) -> Tensor:
    at = positions[: len(x)].long()
    cos, sin = rope[at // PAGE, :, at % PAGE][:, None].chunk(2, -1)  # [T, 1, D/2]
    sin = -sin if inverse else sin
    a, b = x.unflatten(1, (-1, rope.shape[1])).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(1).to(x.dtype)
