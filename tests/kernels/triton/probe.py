"""Shows which pages each program of an attention launch takes."""

import torch
import triton
import triton.language as tl

from aquaserve.config.paging import PAGE
from aquaserve.kernels.triton.attention import find_tile
from aquaserve.kernels.triton.constants import SEALED_SEGMENT
from aquaserve.kernels.worklist import SealedSegment, Worklist


@triton.jit
def _probe(segments, count, spare, out):
    segment, size, _, begin, end, _token, _head, _live = find_tile(segments, count, spare, 0, 1, 16, True, 0)
    found = out + tl.program_id(2) * 3
    tl.store(found, tl.where(size > 0, tl.load(segment + SEALED_SEGMENT.row), -1))
    tl.store(found + 1, begin)
    tl.store(found + 2, end)


def share_out(device, lengths, spare):
    work = Worklist(SealedSegment, len(lengths), device).fill(
        [SealedSegment(i, 1, n * PAGE, 0, 0) for i, n in enumerate(lengths)]
    )
    out = torch.zeros(len(lengths) + spare, 3, dtype=torch.int32, device=device)
    _probe[(1, 1, len(out))](work.data, len(lengths), spare, out)
    return [row for row in out.tolist() if row[0] >= 0]
