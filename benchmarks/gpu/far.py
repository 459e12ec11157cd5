"""A back end whose scratch and expert weights lie past element 2³¹ of their tensors, where a 32-bit index wraps."""

from dataclasses import replace

import torch
from torch import Tensor

from aquaserve.kernels.layout import (
    ExactPages,
    Expand,
    Heads,
    LayerCode,
    Matrix,
    Partial,
    Rebuild,
    Records,
    RecordSegment,
    Seal,
    Worklist,
)
from aquaserve.kernels.triton.backend import TritonBackend

FAR = 1 << 31


class FarBackend(TritonBackend):
    """Callers see only the last slots of the scratch. The kernels are given all of it, and slots to match."""

    def scratch(self, slots: int, heads: Heads, device: torch.device) -> Tensor:
        skipped = FAR // super().scratch(1, heads, torch.device("meta")).numel() + 1
        return super().scratch(skipped + slots, heads, device)[skipped:]

    def _whole(self, records: Records, work: Worklist, kind: type[Rebuild | Seal | RecordSegment | Expand]) -> tuple:
        tail = records.scratch
        skipped, rows = tail.storage_offset() // tail.stride(0), [kind(*row) for row in work.rows()]
        whole = tail.as_strided((skipped + len(tail), *tail.shape[1:]), tail.stride(), 0)
        moved = Worklist(kind, len(rows), self.device).fill([row._replace(slot=skipped + row.slot) for row in rows])
        return replace(records, scratch=whole), moved

    def encode(self, records: Records, work: Worklist, code: LayerCode, source: ExactPages, source_layer: int) -> None:
        records, work = self._whole(records, work, Seal)
        super().encode(records, work, code, source, source_layer)

    def rebuild(self, records: Records, work: Worklist, code: LayerCode) -> None:
        records, work = self._whole(records, work, Rebuild)
        super().rebuild(records, work, code)

    def attend_records(self, q: Tensor, records: Records, segments: Worklist, code: LayerCode, into: Partial) -> None:
        records, segments = self._whole(records, segments, RecordSegment)
        super().attend_records(q, records, segments, code, into)

    def expand(self, records: Records, work: Worklist, code: LayerCode, target: ExactPages) -> None:
        records, work = self._whole(records, work, Expand)
        super().expand(records, work, code, target)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Spaces the experts out, so that the last begins past FAR."""
        matrix = super().pack(weight, bias, gated=gated)
        data = matrix.data
        pitch = (FAR // (len(data) - 1) // 16 + 1) * 16
        return replace(matrix, data=data.new_empty_strided(data.shape, (pitch, *data.stride()[1:])).copy_(data))
