"""Makes a bundle: sample text, capture, fit, measure each path's loss, and widen what loses too much."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from aquaserve.calibration.capture import Capture, capture, check_room
from aquaserve.calibration.fit import fit_fisher, fit_paper, head_statistics
from aquaserve.calibration.fit_hot import fit_hot
from aquaserve.calibration.guard import HOT_BITS, RECORD_BITS, Widths, paths_over_limit, widen
from aquaserve.calibration.lookups import insert_lookups
from aquaserve.calibration.loss import readers, score
from aquaserve.calibration.sizes import CONTEXT, HELD_OUT_ROWS, tokens_wanted
from aquaserve.calibration.text import sample_tokens
from aquaserve.calibration.workspace import NO_WORKSPACE, Workspace, open_workspace
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.kv_cache.bundle import Bundle, save_bundle
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.loading import load_tokenizer

log = logging.getLogger("aquaserve")


def add_lookups(model: ModelConfig, rows: Tensor) -> None:
    """Weaves long-range lookups into every other row, in place."""
    tokenizer = load_tokenizer(model.path)
    for turn, row in enumerate(rows[1::2]):
        row.copy_(torch.tensor(insert_lookups(tokenizer, row.tolist(), turn)))


def _fit_bundle(
    model: ModelConfig, found: Capture, method: str, widths: Widths, narrower: Bundle | None = None
) -> Bundle:
    """Fits both forms. The records' codes are taken from an earlier attempt, if only the hot copy is to be wider."""
    fit = fit_paper if method == "paper" else fit_fisher
    codes = narrower.codes if narrower and narrower.bits == widths.record else tuple(fit(found, widths.record))
    statistics = narrower.statistics if narrower else tuple(head_statistics(found, i) for i in range(found.layers))
    hot = fit_hot(codes, statistics, read_spec(model.path).attention.frequencies, widths.hot)
    return Bundle(str(model.model), Checkpoint(model.path).fingerprint(), method, widths.record, codes, hot, statistics)


def _with_losses(model: ModelConfig, bundle: Bundle, rows: Tensor) -> Bundle:
    # The model is loaded anew each time, so that it and the fit never need memory together.
    scores = score(readers(load_model(model), bundle, rows.shape[1]), rows.tolist())
    losses = {path: result.loss for path, result in scores.items() if path != "exact"}
    for path, loss in losses.items():
        log.info("%s, %.2f bits: %s", path, scores[path].bits, loss)
    return replace(bundle, losses=losses)


def calibrate_on(
    model: ModelConfig, rows: Tensor, settings: CalibrationConfig, workspace: Workspace = NO_WORKSPACE
) -> Bundle:
    """Fits a bundle to two or more rows of token ids. The last are held out, to measure the loss."""
    held_out, method = HELD_OUT_ROWS if len(rows) > 4 else 1, settings.method
    workspace = workspace.given(rows.numpy().tobytes())
    widths, found = Widths(settings.bits or RECORD_BITS[method][0], HOT_BITS[0]), None
    bundle: Bundle | None = None
    with ExitStack() as stack:
        while True:
            name, narrower = f"{method}-{widths.record:g}-{widths.hot:g}", bundle
            if not (bundle := workspace.load_bundle(name, model)):
                found = found or stack.enter_context(capture(model.path, rows[:-held_out], workspace))
                workspace.save_bundle(name, bundle := _fit_bundle(model, found, method, widths, narrower))
            if not bundle.losses:
                workspace.save_bundle(name, bundle := _with_losses(model, bundle, rows[-held_out:]))
            kl = {path: loss.kl for path, loss in bundle.losses.items()}
            if settings.bits or not (wider := widen(method, widths, kl, settings.max_loss)):
                break
            log.info("That loses more than %.2f%%, so it will be widened.", 100 * settings.max_loss)
            widths = wider
    if failing := paths_over_limit(kl, settings.max_loss):
        percent, paths = 100 * settings.max_loss, ", ".join(failing)
        log.warning("At --kv-bits %g, more than %.2f%% is lost by: %s.", bundle.bits, percent, paths)
    return bundle


def calibrate(
    model: ModelConfig, settings: CalibrationConfig, data: Path | None = None, workspace: Workspace = NO_WORKSPACE
) -> Bundle:
    """Fits a bundle to the text in `data`, or to text that the model writes."""
    spec = read_spec(model.path)
    wanted = tokens_wanted(spec.heads.width) + HELD_OUT_ROWS * CONTEXT
    if data is None:  # a user's text may be shorter, and is read at once
        check_room(spec, wanted)
    try:
        saved = None if data else workspace.load_tensors("text")
        rows = saved["rows"].clone() if saved else sample_tokens(model, wanted, data)
        if not (data or saved):
            workspace.save_tensors("text", rows=rows)
        if rows.numel() < wanted:
            log.warning("There are only %d tokens to calibrate on. With %d the cache loses less.", rows.numel(), wanted)
        add_lookups(model, rows[:-HELD_OUT_ROWS])
        return calibrate_on(model, rows, settings, workspace)
    except torch.OutOfMemoryError:
        raise UserError(
            "Calibration ran out of GPU memory. Pass a --kv-bundle from a larger GPU, or use --kv-cache exact."
        ) from None


def write_bundle(
    model: ModelConfig, settings: CalibrationConfig, path: Path, data: Path | None = None, *, if_absent: bool = False
) -> None:
    """Calibrates and saves, resuming an attempt that was killed. `if_absent` accepts another process's result."""
    with open_workspace(path, model) as workspace:
        if not (if_absent and path.exists()):
            start = time.monotonic()
            save_bundle(calibrate(model, settings, data, workspace), path)
            log.info("Calibrated in %.0f s.", time.monotonic() - start)
