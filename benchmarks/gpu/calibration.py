"""Calibrates two shallow models, and extends their time and memory in a straight line to the full depth."""

import gc
import math
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from aquaserve.calibration.calibrate import calibrate_on
from aquaserve.calibration.sizes import CONTEXT, HELD_OUT_ROWS, tokens_wanted
from aquaserve.calibration.text import sample_tokens
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.kv_cache.bundle import Bundle, save_bundle
from gpu.scale import Scale
from gpu.table import Row

GOAL_SECONDS = 600
GOAL_GIB = 24


class _Run(NamedTuple):
    bundle: Bundle
    seconds: float
    gib: float


def _calibrate(scale: Scale, model: ModelConfig, tokens: int) -> _Run:
    """Writing the text counts in the time, but not in the memory: its engine takes whatever is free as its cache."""
    gpu, began = scale.device == "cuda", time.perf_counter()
    rows = sample_tokens(replace(model, kernels=scale.kernels), tokens)
    gc.collect()
    if gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    bundle = calibrate_on(model, rows, CalibrationConfig(kv_bits=2.0))
    peak = torch.cuda.max_memory_reserved() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return _Run(bundle, time.perf_counter() - began, peak / 2**30)


def measure(scale: Scale, models: Sequence[ModelConfig], bundle: Path) -> Iterator[Row]:
    """`models` have `scale.depths` layers. The deeper one's bundle is saved."""
    tokens = scale.calibration_tokens or tokens_wanted(scale.heads.width) + HELD_OUT_ROWS * CONTEXT
    first = _calibrate(scale, models[0], min(tokens, 2 * CONTEXT))  # compiles, and starts cuBLAS and cuSOLVER
    shallow, deep = (_calibrate(scale, model, tokens) for model in models)
    save_bundle(deep.bundle, bundle)
    for depth, run in zip(scale.depths, (shallow, deep), strict=True):
        note = f"{run.seconds:.1f} s, {run.gib:.1f} GiB, {tokens:,} tokens"
        # A cache that kept nothing would cost about a nat, since these models' logits have unit variance.
        yield Row(
            f"calibration, {depth} layers: highest KL on held-out text",
            max(loss.kl for loss in run.bundle.losses.values()),
            0.25,
            note=note,
        )

    def extended(a: float, b: float) -> float:
        return b + max(b - a, 0) * (scale.shape.layers - scale.depths[1]) / (scale.depths[1] - scale.depths[0])

    name, note = f"calibration, {scale.shape.layers} layers", "extrapolated from the two above"
    seconds = math.ceil(extended(shallow.seconds, deep.seconds) + first.seconds)
    yield Row(f"{name}: seconds", seconds, GOAL_SECONDS, note=f"{note}, plus {first.seconds:.0f} s of warming up")
    yield Row(f"{name}: peak GiB", extended(shallow.gib, deep.gib), GOAL_GIB, note=note)
