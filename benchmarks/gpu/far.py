"""A back end whose scratch and expert weights lie past element 2³¹ of their tensors, where a 32-bit index wraps."""

from dataclasses import replace

import torch
from torch import Tensor

from aquaserve.kernels.layout import ExactPages, Heads, LayerCode, Matrix, PartialAttention, Records
from aquaserve.kernels.triton.backend import TritonBackend
from aquaserve.kernels.worklist import Worklist

FAR = 1 << 31


class FarBackend(TritonBackend):
    """Callers see only the last slots of the scratch. The kernels are given all of it, and slots to match."""

    def scratch(self, slots: int, heads: Heads, device: torch.device) -> Tensor:
        skipped = FAR // super().scratch(1, heads, torch.device("meta")).numel() + 1
        return super().scratch(skipped + slots, heads, device)[skipped:]

    def _whole(self, records: Records, work: Worklist, field: str = "slot") -> tuple[Records, Worklist]:
        tail = records.scratch
        skipped = tail.storage_offset() // tail.stride(0)
        whole = tail.as_strided((skipped + len(tail), *tail.shape[1:]), tail.stride(), 0)
        rows = [row._replace(**{field: skipped + getattr(row, field)}) for row in work.rows()]
        moved = Worklist(work.kind, len(rows), self.device).fill(rows)
        return replace(records, scratch=whole), moved

    def encode(self, records: Records, work: Worklist, code: LayerCode, source: ExactPages, source_layer: int) -> None:
        records, work = self._whole(records, work)
        super().encode(records, work, code, source, source_layer)

    def rebuild(self, records: Records, work: Worklist, code: LayerCode) -> None:
        records, work = self._whole(records, work)
        super().rebuild(records, work, code)

    def attend_records(
        self, q: Tensor, records: Records, segments: Worklist, code: LayerCode, into: PartialAttention
    ) -> None:
        records, segments = self._whole(records, segments, "start")
        super().attend_records(q, records, segments, code, into)

    def expand(self, records: Records, work: Worklist, code: LayerCode, target: ExactPages) -> None:
        records, work = self._whole(records, work)
        super().expand(records, work, code, target)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Spaces the experts out, so that the last begins past FAR."""
        matrix = super().pack(weight, bias, gated=gated)
        data = matrix.data
        pitch = (FAR // (len(data) - 1) // 16 + 1) * 16
        return replace(matrix, data=data.new_empty_strided(data.shape, (pitch, *data.stride()[1:])).copy_(data))
