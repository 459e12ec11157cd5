"""Residuals to codes and back, and codes to bytes and back. `layout.Code` has the maths."""

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.layout import MAX_WIDTH, SCALE_BYTES, Code

_SEARCH_ELEMENTS = 1 << 20  # bounds the table of distances for grids of more than one dimension


def nearest(points: Tensor, grid: Tensor) -> Tensor:
    """For each of `points`, […, G], the index of the closest row of `grid`."""
    if grid.shape[1] == 1:
        return torch.bucketize(points[..., 0].contiguous(), (grid[1:, 0] + grid[:-1, 0]) / 2)
    half_norms = grid.square().sum(1) / 2
    chunks = points.flatten(0, -2).split(_SEARCH_ELEMENTS // len(grid))
    return torch.cat([torch.addmm(half_norms, c, grid.T, alpha=-1).argmin(1) for c in chunks]).view(points.shape[:-1])


def predict(state: Tensor, code: Code) -> Tensor:
    return state[:, : len(code.predict)] @ code.predict.float()


def quantize(residual: Tensor, code: Code) -> tuple[Tensor, Tensor]:
    """The scales, fp16 [T], and codes, int64 [T, N / G], of residuals [T, C]."""
    z = residual @ code.analyse.float()
    rms = (z.square().sum(1) / max(z.shape[1], 1)).sqrt()
    scales = rms.clamp(max=torch.finfo(torch.float16).max).half()
    points = (z / scales.float().clamp(min=1e-30)[:, None]).view(len(z), len(code.widths), code.grids.shape[1])
    codes = torch.zeros(points.shape[:2], dtype=torch.int64, device=z.device)
    for width in code.widths.unique().tolist():
        chosen = code.widths == width
        codes[:, chosen] = nearest(points[:, chosen], code.grids[2**width : 2 ** (width + 1)].float())
    return scales, codes


def dequantize(scales: Tensor, codes: Tensor, code: Code) -> Tensor:
    points = code.grids.float()[codes + 2**code.widths].flatten(1)
    return (points * scales.float()[:, None]) @ code.synthesize.float()


def _bit_layout(code: Code) -> tuple[Tensor, Tensor]:
    """Which of the bits [groups, PAGE, MAX_WIDTH] are stored, and each bit's place value."""
    place = torch.arange(MAX_WIDTH, device=code.widths.device)
    return (place < code.widths[:, None, None]).expand(-1, PAGE, -1), place


def write(record: Tensor, scales: Tensor, codes: Tensor, code: Code) -> None:
    stored, place = _bit_layout(code)
    stream = (codes.T[..., None] >> place & 1)[stored]
    packed = (stream.view(len(stream) // 8, 8) << place).sum(1).to(torch.uint8)
    record[code.offset : code.offset + code.nbytes] = torch.cat([scales.view(torch.uint8), packed])


def read(record: Tensor, code: Code) -> tuple[Tensor, Tensor]:
    stored, place = _bit_layout(code)
    part = record[code.offset : code.offset + code.nbytes]
    bits = torch.zeros(stored.shape, dtype=torch.int64, device=record.device)
    bits[stored] = (part[SCALE_BYTES:, None] >> place & 1).flatten()
    return part[:SCALE_BYTES].view(torch.float16), (bits << place).sum(2).T
