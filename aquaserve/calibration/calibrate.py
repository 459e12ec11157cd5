"""Makes a bundle: sample text, capture, fit, measure each path's loss, and widen what loses too much."""

import logging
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
from aquaserve.calibration.settings import Settings
from aquaserve.calibration.text import CONTEXT, sample_tokens
from aquaserve.engine.config import ModelConfig
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.families.registry import read_spec
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.loading import load_tokenizer

log = logging.getLogger("aquaserve")

HELD_OUT_ROWS = 2


def tokens_wanted(width: int) -> int:
    """To fit on. A predictor has up to 2C inputs, and needs many tokens for each."""
    return max(8 * CONTEXT, 32 * width)


def add_lookups(model: ModelConfig, rows: Tensor) -> None:
    """To every other row, in place."""
    tokenizer = load_tokenizer(model.path)
    for turn, row in enumerate(rows[1::2]):
        row.copy_(torch.tensor(weave(tokenizer, row.tolist(), turn)))


def calibrate_on(model: ModelConfig, name: str, rows: Tensor, settings: Settings) -> Bundle:
    """`rows` are two or more sequences of token ids. The last are held out, to measure the loss."""
    held_out, method = HELD_OUT_ROWS if len(rows) > 4 else 1, settings.method
    fingerprint, spec = Checkpoint(model.path).fingerprint(), read_spec(model.path)
    fit = fit_paper if method == "paper" else fit_fisher
    widths, fitted = Widths(settings.bits or RECORD_BITS[method][0], HOT_BITS[0]), None
    with capture(model.path, rows[:-held_out]) as found:
        statistics = tuple(head_statistics(found, layer) for layer in range(found.layers))
        while True:
            if fitted != widths.record:
                codes, fitted = tuple(fit(found, widths.record)), widths.record
            hot = fit_hot(codes, statistics, spec.frequencies, widths.hot)
            bundle = Bundle(name, fingerprint, method, widths.record, codes, hot, statistics)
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


def calibrate(model: ModelConfig, name: str, settings: Settings, data: Path | None = None) -> Bundle:
    spec = read_spec(model.path)
    wanted = tokens_wanted(spec.heads.width) + HELD_OUT_ROWS * CONTEXT
    if data is None:  # a user's text may be shorter, and is read at once
        check_room(spec, wanted)
    try:
        rows = sample_tokens(model, wanted, data)
        if rows.numel() < wanted:
            log.warning("There are only %d tokens to calibrate on. With %d the cache loses less.", rows.numel(), wanted)
        add_lookups(model, rows[:-HELD_OUT_ROWS])
        return calibrate_on(model, name, rows, settings)
    except torch.OutOfMemoryError:
        raise UserError(
            "Calibration ran out of GPU memory. Pass a --kv-bundle from a larger GPU, or use --kv-cache exact."
        ) from None
