"""Holds every kernel to the reference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.cache import CacheCase
from aquaserve.kernels.check.experts import ExpertCase
from aquaserve.kernels.check.suite import kernel_checks
from aquaserve.kernels.layout import Heads, Selector
from aquaserve.kernels.triton.backend import TritonBackend
from gpu.far import FAR, FarBackend
from gpu.jobs import Jobs
from gpu.scale import BF16, Scale
from gpu.table import Row

_CACHE_CHECKS = "exact pages", "records", "hot copies", "decodes"


def _check(name: str, kind: type[TritonBackend], device: str, heads: Heads, check: str, **case: Any) -> Iterator[Row]:
    torch.set_num_threads(min(2, torch.get_num_threads()))
    for result in kernel_checks(kind(torch.device(device)), heads, **case)[check]():
        yield Row(f"{name}: {result.kernel}", result.error, result.limit)


def jobs(scale: Scale) -> Jobs:
    found: Jobs = []

    def add(name: str, *checks: str, kind: type[TritonBackend] = TritonBackend, **case: Any) -> None:
        for check in checks:
            found.append((f"{name}: {check}", partial(_check, name, kind, scale.device, scale.heads, check, **case)))

    add(
        "dense",
        "dense layers",
        "sampling",
        dense_shape=(77, scale.hidden, scale.shape.ffn // 4),
        vocab=scale.shape.vocab,
    )
    for rows in (1, 7):
        add(f"dense, {rows} rows", "dense layers", dense_shape=(rows, scale.hidden, scale.shape.ffn // 4))
    add("8 and 4 bits", "quantized", quantized=True)
    for name, case in scale.cache_cases.items():
        add(name, *_CACHE_CHECKS, cache_case=case)
    for name, experts in scale.expert_cases.items():
        add(name, "experts", expert_case=experts)
    for name, shape in scale.recurrences.items():
        add(name, "recurrence", recurrence=shape)

    far = CacheCase(scale.heads, ((PAGE - 3, 40), (PAGE, 1)), skipped_bytes=FAR * BF16.itemsize)
    crowded = ExpertCase(Selector(8, 2, False, True), BF16, scores="crowded")
    add("past 2³¹", *_CACHE_CHECKS, kind=FarBackend, cache_case=far)
    far_states = replace(far, skipped_bytes=FAR * torch.float32.itemsize)
    add("past 2³¹", "recurrence", cache_case=far_states, recurrence=next(iter(scale.recurrences.values())))
    add("past 2³¹", "experts", kind=FarBackend, expert_case=crowded)
    return found
