"""The jobs that need whole models. Each imports its part as it starts, so that a broken import fails it alone."""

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


def _serving(name: str, scale: Scale, folder: Path, *args: int) -> Iterator[Row]:
    from gpu import serving

    return getattr(serving, name)(scale, folder / "whole", *args)


def serving_job(name: str, scale: Scale, folder: Path, *args: int) -> Jobs:
    """`name` is a function of `serving`."""
    return [(f"serving, {name}", partial(_serving, name, scale, folder, *args))]
