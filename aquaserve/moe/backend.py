"""The operations that an AoE model trains on."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from aquaserve.kernels.layout import Dispatch, ExpertInput, Matrix, Selector, TopKOutput
from aquaserve.kernels.reference import experts
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.moe.selection import Selection

ALIGNMENT = 16  # bytes, of the rows of a grouped matmul's operands


class TrainingBackend(ReferenceBackend):
    """The reference back end with torch's grouped matmul. It also records the latest selection of experts."""

    trains = True
    latest: Selection | None = None

    def select(
        self, x: Tensor, selector: Selector, bias: Tensor | None = None, stopped: Tensor | None = None
    ) -> TopKOutput:
        scores = experts.scores(x, selector)
        choice = experts.select(scores, replace(selector, by_norm=False))
        self.latest = Selection(scores, choice.experts.long())
        return choice

    def grouped_linear(
        self, x: Tensor, matrix: Matrix, dispatch: Dispatch, source: ExpertInput, gate: Tensor | None = None
    ) -> Tensor:
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        rows, weights = experts.gather(x, matrix.inputs, dispatch, source).to(dtype), matrix.data.to(dtype)
        more_outputs, more_inputs = (-size % (ALIGNMENT // dtype.itemsize) for size in weights.shape[1:])
        if more_inputs:
            rows = F.pad(rows, (0, more_inputs))
        if more_inputs or more_outputs:
            weights = F.pad(weights, (0, more_inputs, 0, more_outputs))
        y = F.grouped_mm(rows, weights.mT, offs=dispatch.starts[1:])
        y = y.index_select(0, dispatch.pairs.flatten().argsort())[:, : matrix.outputs].reshape(len(x), -1)
        return y if gate is None else F.silu(gate) * y
