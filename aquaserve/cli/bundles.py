"""Finds the bundle that a command should use, calibrating first if there is none."""

import argparse
import logging
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from aquaserve.children import start_child
from aquaserve.cli.options import coding
from aquaserve.engine.config import ModelConfig
from aquaserve.errors import UserError

log = logging.getLogger("aquaserve")


def cached_path(model: ModelConfig, method: str, bits: float) -> Path:
    from aquaserve.models.checkpoint import Checkpoint

    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aquaserve"
    folder = Path(os.environ.get("AQUASERVE_CACHE_DIR") or home).expanduser() / "bundles"
    return folder / f"{Checkpoint(model.path).fingerprint()[:24]}-{method}-{bits:g}.safetensors"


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
    method, bits = coding(args)
    flags = {"dtype": args.dtype, "kernels": args.kernels, "kv-method": method, "kv-bits": bits, "out": path}
    arguments = ["calibrate", *(f"--{flag}={value}" for flag, value in flags.items()), "--", args.model]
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
        path = cached_path(model, *coding(args))
        if not path.exists():
            check_writable(path)
            log.info("No calibration is cached for this model. Making one takes a few minutes, once.")
            _calibrate_apart(args, path)
        return path

    if args.kv_method or args.kv_bits:
        from aquaserve.engine.model import open_bundle

        bundle = open_bundle(args.kv_bundle, model)
        asked = argparse.Namespace(kv_method=args.kv_method or bundle.method, kv_bits=args.kv_bits or bundle.bits)
        if coding(asked) != (bundle.method, bundle.bits):
            raise UserError(
                f"{args.kv_bundle} was made with --kv-method {bundle.method} --kv-bits {bundle.bits:g}. "
                "Leave those flags out, or calibrate again."
            )
    return args.kv_bundle
