"""Checks of the sampler's kernels."""

import numpy as np
import torch

from aquaserve.kernels.backend import SamplingOps
from aquaserve.kernels.check.result import CheckResult, relative_error
from aquaserve.kernels.layout import DRAW, Draws
from aquaserve.kernels.reference import sampling


def make_draws(device: torch.device, rows: int, **fields: object) -> Draws:
    """Draws with a seed each, and no filter, penalty or mask but those in `fields`."""
    host = np.zeros(rows, DRAW)
    plain = {"seed": range(rows), "temperature": 1, "top_p": 1, "repetition_penalty": 1, "counts": -1, "mask": -1}
    for name, values in (plain | fields).items():
        host[name] = values
    return Draws(host, torch.from_numpy(host.view(np.int32).reshape(rows, -1)).to(device))


def check_sampling(ops: SamplingOps, vocab: int = 1003, dtype: torch.dtype = torch.float32) -> list[CheckResult]:
    """Checks `adjust_logits`, and `sample` where its token is certain: greedy, under the tightest filters, for NaN."""
    device, rng = ops.device, torch.Generator().manual_seed(0)
    logits = torch.randn(5, vocab, generator=rng).to(device, dtype)
    counts = torch.randint(-9, 6, (2, vocab), generator=rng).clamp(min=0).to(device, torch.int16)
    masks = torch.randint(-(2**31), 2**31, (2, -(-vocab // 32)), generator=rng).to(device, torch.int32)
    draws = make_draws(
        device, 5, counts=[1, -1, -1, -1, 0], mask=[0, 1, -1, -1, -1], repetition_penalty=1.5, presence_penalty=0.3,
        frequency_penalty=0.2, temperature=[0, 1, 1, 1, 1], top_p=[1, 1e-6, 1, 1, 1], min_p=[0, 0, 0.9, 0, 0],
        top_k=[0, 0, 0, 1, 0],
    )  # fmt: skip
    got, want = (by.adjust_logits(logits, draws, counts, masks).nan_to_num(9, 9, -9) for by in (ops, sampling))
    results = [CheckResult("adjust_logits", relative_error(got, want), 1e-6)]

    best, counted = torch.tensor([0, 1, vocab // 2, vocab - 1, 0]), counts.to("cpu", copy=True)
    logits[range(5), best.tolist()] = 7
    logits[4, vocab // 3], best[4] = torch.nan, -1
    counted[1, 0] += 2
    tokens = ops.sample(logits, draws, counts)
    wrong = (tokens.cpu() != best).sum() + (counts.cpu() != counted).sum()
    return [*results, CheckResult("sample", float(wrong), 0)]
