"""The first half of `doctor`: what this machine has, and whether its kernels agree with the reference."""

import platform
from collections.abc import Callable
from functools import partial

import torch

from aquaserve import __version__
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import Case, check_exact, check_records
from aquaserve.kernels.check.dense import check_dense
from aquaserve.kernels.check.experts import ExpertCase, check_experts
from aquaserve.kernels.check.finding import Finding
from aquaserve.kernels.check.hot import check_expand, check_hot
from aquaserve.kernels.layout import HOT_STEPS, Heads, Selector
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.system.machine import available_memory, usable_cores


def print_machine() -> None:
    print(f"aquaserve {__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    print(f"CPU: {platform.machine()}, {usable_cores()} usable cores, {available_memory() / 2**30:,.1f} GiB free")
    if not torch.cuda.is_available():
        built = torch.version.cuda
        print(f"GPU: none that CUDA {built} can use" if built else "GPU: none, since this torch was built without CUDA")
        return
    for index in range(torch.cuda.device_count()):  # free memory would cost a context on each, so it is not asked for
        gpu = torch.cuda.get_device_properties(index)
        used = ", which will be used" * (index == torch.cuda.current_device())
        print(f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:,.1f} GiB{used}")


def usual_shapes(dtype: torch.dtype | None) -> tuple[Heads, Selector]:
    """To check at when no model is named."""
    return Heads(4, 2, 128, 128**-0.5, dtype or torch.bfloat16), Selector(8, 2, by_norm=True, renormalize=True)


def _checks(ops: Backend, heads: Heads, selector: Selector | None) -> dict[str, Callable[[], list[Finding]]]:
    case = Case(heads)
    checks: dict[str, Callable[[], list[Finding]]] = {
        "dense layers": partial(check_dense, ops, heads.dtype),
        "exact pages": partial(check_exact, ops, case),
        "records": lambda: check_records(ops, case) + check_expand(ops, case),
        "hot copies": lambda: [finding for width in HOT_STEPS for finding in check_hot(ops, case, (width, width))],
    }
    if selector:
        checks["experts"] = partial(check_experts, ops, ExpertCase(selector, heads.dtype))
    return checks


def print_checks(ops: Backend, asked: str, heads: Heads, selector: Selector | None) -> bool:
    """Whether all is well. `asked` is the value of --kernels."""
    print(f"Kernels: {ops.description}", flush=True)
    if type(ops) is ReferenceBackend:
        wanted = asked == "reference"
        print("  They are the reference, so there is nothing to check." if wanted else "  FAILED: no fast ones load.")
        return wanted
    sound = True
    for name, check in _checks(ops, heads, selector).items():
        try:
            findings = check()
        except Exception as error:  # such as Triton's, when it finds no C compiler
            faults = [f"{type(error).__name__}: {' '.join(str(error).split())}"]
        else:
            faults = [str(finding) for finding in findings if not finding.passed]
        if faults:
            verdict = f"FAILED: {'; '.join(faults)}"
        else:
            kernels = dict.fromkeys(finding.kernel.replace(",", ":").partition(":")[0] for finding in findings)
            verdict = f"ok: {', '.join(kernels)}"
        print(f"  {name:<14}{verdict}", flush=True)
        sound &= not faults
    if not sound:
        print("  Please report it. `--kernels reference` serves without these kernels, slowly.")
    return sound
