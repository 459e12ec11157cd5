"""The one list of kernel checks, which start-up, `doctor` and the GPU benchmark all run."""

from collections.abc import Callable
from functools import partial

import torch

from aquaserve.kernels.backend import Backend, SamplingOps
from aquaserve.kernels.check.cache import CacheCase, check_exact, check_records
from aquaserve.kernels.check.dense import check_dense
from aquaserve.kernels.check.experts import ExpertCase, check_experts
from aquaserve.kernels.check.hot import check_hot
from aquaserve.kernels.check.result import CheckResult
from aquaserve.kernels.layout import Draw, Heads, Selector


def _check_sampling(ops: SamplingOps) -> list[CheckResult]:
    """Checks `sample` where the token is certain: greedy, under each filter at its tightest, and for NaN."""
    filters = [(0.0, 1.0, 0.0, 0), (1.0, 1e-6, 0.0, 0), (1.0, 1.0, 0.9, 0), (1.0, 1.0, 0.0, 1), (1.0, 1.0, 0.0, 0)]
    logits = torch.eye(5, 1003, device=ops.device)
    logits[4, 500] = torch.nan
    tokens = ops.sample(logits, [Draw(1 << 63, *settings) for settings in filters])
    return [CheckResult("sample", float((tokens.cpu() != torch.tensor([0, 1, 2, 3, -1])).sum()), 0)]


def kernel_checks(
    ops: Backend, heads: Heads, selector: Selector | None = None, *,
    sealed: bool = True, group: int = 1,
    dense_shape: tuple[int, ...] = (), cache_case: CacheCase | None = None, expert_case: ExpertCase | None = None,
) -> dict[str, Callable[[], list[CheckResult]]]:  # fmt: skip
    """The checks for a model of these shapes, by name. None runs until it is called.

    `sealed` includes records, with grids of `group` dimensions, and hot copies of every width. The last three
    arguments replace the small default cases.
    """
    case = cache_case or CacheCase(heads, group=group)
    checks: dict[str, Callable[[], list[CheckResult]]] = {
        "dense layers": partial(check_dense, ops, heads.dtype, *dense_shape),
        "exact pages": partial(check_exact, ops, case),
    }
    if sealed:
        checks["records"] = partial(check_records, ops, case)
        checks["hot copies"] = partial(check_hot, ops, case)
    if experts := expert_case or (selector and ExpertCase(selector, heads.dtype)):
        checks["experts"] = partial(check_experts, ops, experts)
    return checks | {"sampling": partial(_check_sampling, ops)}
