"""Fills a store: quantizes the weights if they are to be kept, and measures their loss."""

import json
import logging
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from aquaserve.calibration.loss import Rows, score, work_of
from aquaserve.calibration.progress import stage
from aquaserve.calibration.quantization.int4 import write_int4
from aquaserve.calibration.quantization.store import LOSS, quantized_folder
from aquaserve.calibration.sizes import CONTEXT
from aquaserve.calibration.streamed_reader import exact_reader
from aquaserve.calibration.text import long_row, sample_tokens
from aquaserve.config.settings import ModelConfig
from aquaserve.kv_cache.bundle import Loss
from aquaserve.models.loading.model import check_weights_fit
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

TOKENS = 4 * CONTEXT  # that int4 is fitted on


def weights_loss(original: ModelConfig, quantized: ModelConfig, rows: Rows) -> Loss:
    """What the quantized model loses on a text, on the kernels that serve. Neither model is held whole."""
    readers = {"exact": exact_reader(original), "quantized": exact_reader(quantized)}
    with stage("loss", work_of(readers, rows)) as advance:
        return score(readers, rows, advance)["quantized"].loss


def _fill(model: ModelConfig, method: str, draft: Path) -> None:
    rounded = replace(model, folder=quantized_folder(model.path, method))
    if method == "int4":
        check_weights_fit(rounded)
        write_int4(model.path, sample_tokens(rounded, TOKENS), draft)  # the 16-bit model may not fit, to write it
    quantized = replace(model, folder=quantized_folder(model.path, method, draft))
    loss = weights_loss(model, quantized, [long_row(model.path)[:CONTEXT]])
    (draft / LOSS).write_text(json.dumps(asdict(loss)))


def fill_store(model: ModelConfig, store: Path) -> None:
    """Makes the store for the model's `quantization`, whole or not at all, unless another process does first."""
    assert model.quantization
    draft, start = store.with_name(f".{store.name}.partial"), time.monotonic()
    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(store.with_name(f".{store.name}.lock")):
            if (store / LOSS).exists():
                return
            for folder in (draft, store):
                shutil.rmtree(folder, ignore_errors=True)
            draft.mkdir()
            _fill(model, model.quantization, draft)
            draft.rename(store)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(f"Can't write to {store.parent}: {error}. Set AQUASERVE_CACHE_DIR.") from None
    log.info("Quantized and measured in %.0f s.", time.monotonic() - start)
