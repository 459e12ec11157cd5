"""The jobs that need whole models. Each imports its part as it starts, so that a broken import fails it alone."""

import importlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from aquaserve.config.settings import ModelConfig
from gpu.jobs import Jobs
from gpu.scale import Scale
from gpu.table import Row


def _model(scale: Scale, folder: Path, layers: int) -> ModelConfig:
    from gpu.checkpoint import write_llama

    path = folder / f"{layers}-layers"
    if not path.exists():
        write_llama(scale, layers, path)
    return ModelConfig(path, "bfloat16", "triton")


def _calibration(scale: Scale, folder: Path, bundle: Path) -> Iterator[Row]:
    from gpu import calibration

    return calibration.measure(scale, [_model(scale, folder, depth) for depth in scale.depths], bundle)


def _engine(scale: Scale, folder: Path, form: str, bundle: Path | None) -> Iterator[Row]:
    from gpu import engine

    return engine.measure(scale, _model(scale, folder, scale.depths[1]), form, bundle)


def jobs(scale: Scale, folder: Path) -> Jobs:
    bundle = folder / "bundle.safetensors"
    return [
        ("engine, exact", partial(_engine, scale, folder, "exact", None)),
        ("calibration", partial(_calibration, scale, folder, bundle)),
        *((f"engine, {form}", partial(_engine, scale, folder, form, bundle)) for form in ("aqua", "adaptive")),
    ]


def _call(name: str, *args: object) -> Iterator[Row]:
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"gpu.{module}"), function)(*args)


def job(name: str, *args: object) -> Jobs:
    """`name` is a module of this folder and a function of it."""
    return [(name, partial(_call, name, *args))]
