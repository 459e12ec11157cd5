"""Holds every kernel to the reference."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.cache import Case, check_exact, check_records
from aquaserve.kernels.check.dense import check_dense
from aquaserve.kernels.check.experts import ExpertCase, check_experts
from aquaserve.kernels.check.finding import Finding
from aquaserve.kernels.check.hot import check_expand, check_hot
from aquaserve.kernels.layout import Selector
from aquaserve.kernels.triton.backend import TritonBackend
from gpu.far import FAR, FarBackend
from gpu.jobs import Jobs
from gpu.scale import BF16, Scale
from gpu.table import Row


def _check(
    name: str, kind: type[TritonBackend], device: str, check: Callable[..., list[Finding]], *args: object
) -> Iterator[Row]:
    torch.set_num_threads(min(4, torch.get_num_threads()))
    for finding in check(kind(torch.device(device)), *args):
        yield Row(f"{name}: {finding.kernel}", finding.error, finding.limit)


def jobs(scale: Scale) -> Jobs:
    found: Jobs = []

    def add(name: str, check: Callable[..., list[Finding]], *args: object, far: bool = False) -> None:
        job = partial(_check, name, FarBackend if far else TritonBackend, scale.device, check, *args)
        found.append((f"{name}: {check.__name__}", job))

    add("dense", check_dense, BF16, 77, scale.hidden, scale.ffn // 4)
    for (name, case), widths in zip(scale.cache_cases.items(), cycle([(8, 4), (4, 2), (2, 8)])):
        add(name, check_exact, case)
        add(name, check_records, case)
        add(name, check_hot, case, widths)
    for name, experts in scale.expert_cases.items():
        add(name, check_experts, experts)

    far = Case(scale.heads, ((PAGE - 3, 40), (PAGE, 1)), skipped_bytes=FAR * BF16.itemsize)
    for check in (check_exact, check_records, check_hot, check_expand):
        add("past 2³¹", check, far, far=True)
    add("past 2³¹", check_experts, ExpertCase(Selector(8, 2, False, True), BF16, scores="crowded"), far=True)
    return found
