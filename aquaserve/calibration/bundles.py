"""Finds the bundle that a command should use, calibrating first if there is none."""

import argparse
import json
import logging
import signal
import subprocess
import tempfile
from pathlib import Path

from aquaserve.calibration.guard import excessive
from aquaserve.calibration.settings import Settings
from aquaserve.cli import options
from aquaserve.engine.config import ModelConfig
from aquaserve.system.cache_folder import cache_folder
from aquaserve.system.children import start_child
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")


def cached_path(model: ModelConfig, settings: Settings) -> Path:
    from aquaserve.models.loading.checkpoint import Checkpoint
    from aquaserve.models.loading.overrides import overrides_digest

    goal = f"bits{settings.bits:g}" if settings.bits else f"loss{settings.max_loss:g}"
    # A fingerprint knows only the weights, but the fit and its measured loss depend on the config too.
    parts = Checkpoint(model.path).fingerprint()[:24], overrides_digest(model.path), settings.method, goal
    return cache_folder() / "bundles" / f"{'-'.join(filter(None, parts))}.safetensors"


def check_writable(path: Path) -> None:
    """So that minutes of calibration aren't lost at the end."""
    if path.is_dir():
        raise UserError(f"Can't write the bundle to {path}: it is a folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"Can't write the bundle to {path}: {error.strerror}.") from None


def _calibrate_apart(args: argparse.Namespace, path: Path) -> None:
    """In a process of its own, whose end returns all of its memory before the cache is sized."""
    flags = {name: getattr(args, name) for name in ("dtype", "kernels", "kv_method", "kv_bits", "kv_max_loss")}
    flags["revision"] = getattr(args, "revision", None)
    flags["hf_overrides"] = json.dumps(getattr(args, "hf_overrides", None) or {})
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value]
    arguments = ["calibrate", *given, f"--out={path}", "--", args.model]
    with start_child("aquaserve.cli.main", arguments, stdout=subprocess.DEVNULL) as child:
        try:
            status = child.wait()
        finally:
            child.kill()
    if status == -signal.SIGKILL:
        raise UserError("Calibration was killed, probably for want of memory. `--kv-cache exact` needs none.")
    if status:
        raise UserError("Calibration failed. `--kv-cache exact` needs none.")


def find_bundle(args: argparse.Namespace, model: ModelConfig) -> Path:
    if not args.kv_bundle:
        path = cached_path(model, options.settings(args))
        if not path.exists():
            check_writable(path)
            log.info("No calibration is cached for this model. Making one takes a few minutes, once.")
            _calibrate_apart(args, path)
        return path

    if args.kv_method or args.kv_bits or args.kv_max_loss:
        from aquaserve.models.loading.model import open_bundle

        bundle = open_bundle(args.kv_bundle, model)
        asked, kl = options.settings(args, bundle.method), {path: loss.kl for path, loss in bundle.losses.items()}
        if asked.method != bundle.method or asked.bits not in (None, bundle.bits):
            raise UserError(
                f"{args.kv_bundle} was made with --kv-method {bundle.method} and has {bundle.bits:g} bits. "
                "Leave --kv-method and --kv-bits out, or calibrate again."
            )
        if args.kv_max_loss and not asked.bits and (failing := excessive(kl, asked.max_loss)):
            raise UserError(f"{args.kv_bundle} loses more than --kv-max-loss allows ({failing[0]}). Calibrate again.")
    return args.kv_bundle
