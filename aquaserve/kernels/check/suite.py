"""The one list of kernel checks, which start-up, `doctor` and the GPU benchmark all run."""

from collections.abc import Callable
from functools import partial

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import CacheCase, check_exact, check_records
from aquaserve.kernels.check.decode import check_decodes
from aquaserve.kernels.check.dense import check_dense
from aquaserve.kernels.check.experts import ExpertCase, check_experts
from aquaserve.kernels.check.hot import check_hot
from aquaserve.kernels.check.quantized import check_quantized, usual_cases
from aquaserve.kernels.check.recurrent import check_recurrent
from aquaserve.kernels.check.result import CheckResult
from aquaserve.kernels.check.sampling import check_sampling
from aquaserve.kernels.layout import Heads, Recurrence, Selector


def kernel_checks(
    ops: Backend, heads: Heads, selector: Selector | None = None, recurrence: Recurrence | None = None, *,
    sealed: bool = True, group: int = 1, vocab: int = 1003, quantized: bool = False,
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
    if ops.asynchronous:
        checks["decodes"] = partial(check_decodes, ops, case)
    if experts := expert_case or (selector and ExpertCase(selector, heads.dtype, biased=True)):
        checks["experts"] = partial(check_experts, ops, experts)
    if quantized:
        cases = usual_cases(experts=3)
        checks["quantized"] = lambda: [found for one in cases for found in check_quantized(ops, heads.dtype, one)]
    if recurrence:
        checks["recurrence"] = partial(check_recurrent, ops, recurrence, heads.dtype, skipped_bytes=case.skipped_bytes)
    return checks | {"sampling": partial(check_sampling, ops, vocab, ops.activation_dtype(heads.dtype))}
