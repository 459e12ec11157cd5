"""Makes a bundle: sample text, capture, fit, measure each path's loss, and widen what loses too much."""

import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from aquaserve.calibration.capture import capture, check_room
from aquaserve.calibration.fit import fit_fisher, fit_paper, head_statistics
from aquaserve.calibration.fit_hot import fit_hot
from aquaserve.calibration.guard import HOT_BITS, RECORD_BITS, Widths, excessive, widen
from aquaserve.calibration.lookups import weave
from aquaserve.calibration.loss import readers, score
from aquaserve.calibration.text import CONTEXT, sample_tokens
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.kv_cache.bundle import Bundle, save_bundle
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.loading import load_tokenizer

log = logging.getLogger("aquaserve")

HELD_OUT_ROWS = 2


def tokens_wanted(width: int) -> int:
    """How many tokens to fit on. A predictor has up to 2C inputs, and needs many tokens for each."""
    return max(8 * CONTEXT, 32 * width)


def add_lookups(model: ModelConfig, rows: Tensor) -> None:
    """Weaves long-range lookups into every other row, in place."""
    tokenizer = load_tokenizer(model.path)
    for turn, row in enumerate(rows[1::2]):
        row.copy_(torch.tensor(weave(tokenizer, row.tolist(), turn)))


def calibrate_on(model: ModelConfig, rows: Tensor, settings: CalibrationConfig) -> Bundle:
    """Fits a bundle to two or more rows of token ids. The last are held out, to measure the loss."""
    held_out, method = HELD_OUT_ROWS if len(rows) > 4 else 1, settings.method
    fingerprint, spec = Checkpoint(model.path).fingerprint(), read_spec(model.path)
    fit = fit_paper if method == "paper" else fit_fisher
    widths, fitted = Widths(settings.bits or RECORD_BITS[method][0], HOT_BITS[0]), None
    with capture(model.path, rows[:-held_out]) as found:
        statistics = tuple(head_statistics(found, layer) for layer in range(found.layers))
        while True:
            if fitted != widths.record:
                codes, fitted = tuple(fit(found, widths.record)), widths.record
            hot = fit_hot(codes, statistics, spec.attention.frequencies, widths.hot)
            bundle = Bundle(str(model.model), fingerprint, method, widths.record, codes, hot, statistics)
            # The model is loaded anew each time, so that it and the fit never need memory together.
            scores = score(readers(load_model(model), bundle, rows.shape[1]), rows[-held_out:].tolist())
            losses = {path: result.loss for path, result in scores.items() if path != "exact"}
            for path, loss in losses.items():
                log.info("%s, %.2f bits: %s", path, scores[path].bits, loss)
            kl = {path: loss.kl for path, loss in losses.items()}
            if settings.bits or not (wider := widen(method, widths, kl, settings.max_loss)):
                break
            log.info("That loses more than %.2f%%, so it will be widened.", 100 * settings.max_loss)
            widths = wider
    if failing := excessive(kl, settings.max_loss):
        log.warning(
            "At --kv-bits %g, more than %.2f%% is lost by: %s.", fitted, 100 * settings.max_loss, ", ".join(failing)
        )
    return replace(bundle, losses=losses)


def calibrate(model: ModelConfig, settings: CalibrationConfig, data: Path | None = None) -> Bundle:
    spec = read_spec(model.path)
    wanted = tokens_wanted(spec.heads.width) + HELD_OUT_ROWS * CONTEXT
    if data is None:  # a user's text may be shorter, and is read at once
        check_room(spec, wanted)
    try:
        rows = sample_tokens(model, wanted, data)
        if rows.numel() < wanted:
            log.warning("There are only %d tokens to calibrate on. With %d the cache loses less.", rows.numel(), wanted)
        add_lookups(model, rows[:-HELD_OUT_ROWS])
        return calibrate_on(model, rows, settings)
    except torch.OutOfMemoryError:
        raise UserError(
            "Calibration ran out of GPU memory. Pass a --kv-bundle from a larger GPU, or use --kv-cache exact."
        ) from None


def write_bundle(model: ModelConfig, settings: CalibrationConfig, path: Path, data: Path | None = None) -> None:
    """Calibrates and saves. The place is tried first, so that minutes of work aren't lost at the end."""
    if path.is_dir():
        raise UserError(f"Can't write the bundle to {path}: it is a folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"Can't write the bundle to {path}: {error.strerror}.") from None
    start = time.monotonic()
    save_bundle(calibrate(model, settings, data), path)
    log.info("Calibrated in %.0f s.", time.monotonic() - start)
