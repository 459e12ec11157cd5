"""The first half of `doctor`: what this machine has, and whether its kernels agree with the reference."""

import platform

import torch

from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.suite import kernel_checks
from aquaserve.kernels.layout import Heads, Recurrence, Selector
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.system.machine import available_memory, usable_cores
from aquaserve.system.version import __version__


def print_machine(workers: int = 1) -> None:
    print(f"aquaserve {__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    print(f"CPU: {platform.machine()}, {usable_cores()} usable cores, {available_memory() / 2**30:,.1f} GiB free")
    if not torch.cuda.is_available():
        built = torch.version.cuda
        print(f"GPU: none that CUDA {built} can use" if built else "GPU: none, since this torch was built without CUDA")
        return
    for index in range(torch.cuda.device_count()):  # free memory would cost a context on each, so it is not asked for
        gpu = torch.cuda.get_device_properties(index)
        used = ", which will be used" * (index < workers if workers > 1 else index == torch.cuda.current_device())
        print(f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:,.1f} GiB{used}")


def usual_shapes(dtype: str) -> tuple[Heads, Selector, Recurrence]:
    """The shapes to check the kernels at when no model is named."""
    heads = Heads(4, 2, 128, 128**-0.5, torch.bfloat16 if dtype == "auto" else getattr(torch, dtype))
    return heads, Selector(8, 2, by_norm=True, renormalize=True), Recurrence(True, 1, 2, 128, 128)


def print_checks(
    ops: Backend,
    kernels_flag: str,
    heads: Heads,
    selector: Selector | None,
    recurrence: Recurrence | None,
    quantized: bool = True,
) -> bool:
    """Prints how each kind of kernel compares with the reference, and returns whether all agree."""
    print(f"Kernels: {ops.description}", flush=True)
    if type(ops) is ReferenceBackend:
        wanted = kernels_flag == "reference"
        print("  They are the reference, so there is nothing to check." if wanted else "  FAILED: no fast ones load.")
        return wanted
    sound = True
    for name, check in kernel_checks(ops, heads, selector, recurrence, quantized=quantized).items():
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
