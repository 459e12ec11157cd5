"""Makes a bundle: sample text, capture, fit, measure the loss. Each stage frees its copy of the model."""

import logging
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from aquaserve.calibration.capture import capture
from aquaserve.calibration.fit import fit_fisher, fit_paper, head_statistics
from aquaserve.calibration.loss import score
from aquaserve.calibration.text import CONTEXT, sample_tokens
from aquaserve.engine.config import ModelConfig
from aquaserve.engine.model import load_model
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.checkpoint import Checkpoint
from aquaserve.models.families import read_spec

log = logging.getLogger("aquaserve")

HELD_OUT_ROWS = 2


def tokens_wanted(width: int) -> int:
    """To fit on. A predictor has up to 2C inputs, and needs many tokens for each."""
    return max(8 * CONTEXT, 32 * width)


def calibrate_on(model: ModelConfig, name: str, rows: Tensor, method: str, bits: float) -> Bundle:
    """`rows` are two or more sequences of token ids. The last are held out, to measure the loss."""
    held_out = HELD_OUT_ROWS if len(rows) > 4 else 1
    with capture(model.path, rows[:-held_out]) as found:
        codes = (fit_paper if method == "paper" else fit_fisher)(found, bits)
        statistics = tuple(head_statistics(found, layer) for layer in range(found.layers))
    bundle = Bundle(name, Checkpoint(model.path).fingerprint(), method, bits, tuple(codes), statistics)
    scores = score(load_model(model), {"aqua": bundle}, rows[-held_out:].tolist())
    return replace(bundle, losses={"aqua": scores["aqua"].loss})


def calibrate(model: ModelConfig, name: str, method: str, bits: float, data: Path | None = None) -> Bundle:
    wanted = tokens_wanted(read_spec(model.path).heads.width) + HELD_OUT_ROWS * CONTEXT
    rows = sample_tokens(model, wanted, data)
    if rows.numel() < wanted:
        log.warning("%s gives %d tokens. With fewer than %d the cache loses more.", data, rows.numel(), wanted)
    return calibrate_on(model, name, rows, method, bits)
