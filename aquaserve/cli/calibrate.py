"""Fit the compressed cache to a model, and write the result as a bundle."""

import argparse
import logging
import time
from pathlib import Path

from aquaserve.calibration import bundles
from aquaserve.cli import options
from aquaserve.models.loading.memory import check_weights_fit

log = logging.getLogger("aquaserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_coding(parser, bundle=False)
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="text or JSON Lines to calibrate on (default: the model writes it)"
    )
    parser.add_argument("--out", type=Path, metavar="PATH", help="(default: where `serve` looks for it)")


def run(args: argparse.Namespace) -> int:
    from aquaserve.calibration.calibrate import calibrate
    from aquaserve.kv_cache.bundle import save_bundle

    settings = options.settings(args)
    model = options.model_config(args)
    check_weights_fit(model)
    path = args.out or bundles.cached_path(model, settings)
    bundles.check_writable(path)
    start = time.monotonic()
    bundle = calibrate(model, args.model, settings, args.data)
    save_bundle(bundle, path)
    log.info("Calibrated in %.0f s.", time.monotonic() - start)
    print(path)
    return 0
