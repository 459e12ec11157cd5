"""Fit the compressed cache to a model, and write the result as a bundle."""

import argparse
from pathlib import Path

from aquaserve.cli.parser import add_settings
from aquaserve.config.settings import CalibrationConfig, EngineConfig, ModelConfig, read_section


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, ModelConfig)
    add_settings(parser, CalibrationConfig)
    add_settings(parser, EngineConfig, "gpu_memory_utilization")
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="text or JSON Lines to calibrate on (default: the model writes it)")
    add("--out", type=Path, metavar="PATH", help="the bundle to write (default: where serve looks for it)")


def run(args: argparse.Namespace) -> int:
    from aquaserve.calibration.bundles import cached_path, with_quantization
    from aquaserve.calibration.calibrate import write_bundle
    from aquaserve.models.loading.hub import locate_model
    from aquaserve.models.loading.model import check_weights_fit

    settings = read_section(CalibrationConfig, vars(args))
    model = with_quantization(locate_model(read_section(ModelConfig, vars(args))))
    if not args.data:  # to write text takes the whole model, and the rest only a layer at a time
        check_weights_fit(model)
    path = args.out or cached_path(model, settings)
    write_bundle(model, settings, path, args.data, engine=read_section(EngineConfig, vars(args)))
    print(path)
    return 0
