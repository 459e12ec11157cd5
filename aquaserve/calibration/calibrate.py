"""Makes a bundle: sample text, capture, fit, measure each path's loss, and widen what loses too much."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from aquaserve.calibration.capture import Capture, capture, check_room
from aquaserve.calibration.fit import fit_fisher, fit_paper, head_statistics
from aquaserve.calibration.fit_hot import fit_hot
from aquaserve.calibration.guard import Widths, first_widths, paths_over_limit, widen
from aquaserve.calibration.held_out import HeldOut
from aquaserve.calibration.lookups import insert_lookups
from aquaserve.calibration.sizes import CONTEXT, HELD_OUT_ROWS, slices_for, tokens_wanted
from aquaserve.calibration.spacing import respace
from aquaserve.calibration.text import long_row, sample_tokens
from aquaserve.calibration.workspace import NO_WORKSPACE, Workspace, open_workspace
from aquaserve.calibration.writing import ESSAYS, SKETCHES
from aquaserve.config.settings import CalibrationConfig, EngineConfig, ModelConfig
from aquaserve.kernels.choose import best_device, gpu_bytes
from aquaserve.kv_cache.bundle import Bundle, Loss, save_bundle
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.loading import load_tokenizer

log = logging.getLogger("aquaserve")

CONTEXT_BYTES = 640 << 20  # of a GPU, that CUDA takes beside what torch allocates
STYLES = (SKETCHES, *[ESSAYS] * 4)  # a fifth of the text is for rarer words. The last rows are held out.


def vary_rows(model: ModelConfig, rows: Tensor, *, spacing: bool = True) -> None:
    """Weaves long-range lookups into every other row, in place, and with `spacing` respaces the rest."""
    tokenizer = load_tokenizer(model.path)
    for turn, row in enumerate(rows[1::2]):
        row.copy_(torch.tensor(insert_lookups(tokenizer, row.tolist(), turn)))
    for turn, row in enumerate(rows[::2] if spacing else ()):
        row.copy_(torch.tensor(respace(tokenizer, row.tolist(), turn)))


def _fit_bundle(
    model: ModelConfig, captured: Callable[[], Capture], method: str, widths: Widths, narrower: Bundle | None = None
) -> Bundle:
    """Fits both forms. The records' codes are taken from an earlier attempt, if only the hot copy is to be wider."""
    fit, spec = fit_paper if method == "paper" else fit_fisher, read_spec(model.path)
    codes = narrower.codes if narrower and narrower.bits == widths.record else tuple(fit(captured(), widths.record))
    statistics = narrower.statistics if narrower else tuple(head_statistics(captured(), i) for i in range(len(codes)))
    slices = len(codes) // len(spec.cached_layers)
    ropes = [spec.attention_of(i).frequencies if spec.layers[i].rotates else None for i in spec.cached_layers]
    hot = fit_hot(codes, statistics, [rope for rope in ropes for _ in range(slices)], widths.hot)
    named = str(model.model), Checkpoint(model.path).fingerprint(), method, widths.record
    return Bundle(*named, codes, hot, statistics, slices=slices)


def _nats(losses: Mapping[str, Loss]) -> dict[str, float]:
    return {path: loss.nats for path, loss in losses.items()}


def _wider(settings: CalibrationConfig, widths: Widths, losses: Mapping[str, Loss]) -> Widths | None:
    """The widths to try next, unless these losses will do or the user has fixed the bits."""
    return None if settings.bits else widen(settings.method, widths, _nats(losses), settings.max_loss)


def calibrate_on(
    model: ModelConfig,
    rows: Tensor,
    settings: CalibrationConfig,
    workspace: Workspace = NO_WORKSPACE,
    long: Sequence[int] = (),
) -> Bundle:
    """Fits a bundle to two or more rows of token ids. The loss is measured on the last, held out, and on `long`."""
    held_out, method = HELD_OUT_ROWS if len(rows) > 4 else 1, settings.method
    workspace = workspace.given(rows.numpy().tobytes())
    guarded = workspace.given(repr((settings.bits, settings.max_loss)).encode())  # which decide where measuring stops
    texts = HeldOut(model, [*[[long]] * bool(long), rows[-held_out:].tolist()])  # the long one tends to fail first
    widths = first_widths(method, settings.bits)
    bundle: Bundle | None = None
    with ExitStack() as stack:
        captured = cache(lambda: stack.enter_context(capture(model.path, rows[:-held_out], workspace)))
        while True:
            name, narrower = f"{method}-{widths.record:g}-{widths.hot:g}", bundle
            if not (bundle := workspace.load_bundle(name, model)):
                workspace.save_bundle(name, bundle := _fit_bundle(model, captured, method, widths, narrower))
            if not (losses := guarded.load_losses(name)):
                guarded.save_losses(
                    name, losses := texts.worst_losses(bundle, widths, partial(_wider, settings, widths))
                )
            if not (wider := _wider(settings, widths, losses)):
                break
            log.info("That leaves too little room under %.2f%%, so it will be widened.", 100 * settings.max_loss)
            widths = wider
    if failing := paths_over_limit(_nats(losses), settings.max_loss):
        percent, paths = 100 * settings.max_loss, ", ".join(failing)
        log.warning("At --kv-bits %g, more than %.2f%% is lost by: %s.", bundle.bits, percent, paths)
    return replace(bundle, losses=losses)


def calibrate(
    model: ModelConfig, settings: CalibrationConfig, data: Path | None = None, workspace: Workspace = NO_WORKSPACE
) -> Bundle:
    """Fits a bundle to the text in `data`, or to text that the model writes."""
    spec = read_spec(model.path)
    wanted = tokens_wanted(spec.heads.width // slices_for(spec.heads.kv, spec.heads.size)) + HELD_OUT_ROWS * CONTEXT
    if data is None:  # a user's text may be shorter, and is read at once
        check_room(spec, wanted)
    try:
        saved = None if data else workspace.load_tensors("text")
        rows = saved["rows"].clone() if saved else sample_tokens(model, wanted, data, 0, STYLES)
        if not (data or saved):
            workspace.save_tensors("text", rows=rows)
        if rows.numel() < wanted:
            log.warning("There are only %d tokens to calibrate on. With %d the cache loses less.", rows.numel(), wanted)
        vary_rows(model, rows[:-HELD_OUT_ROWS], spacing=data is None)  # a user's text is spaced as their requests are
        return calibrate_on(model, rows, settings, workspace, long_row(model.path))
    except torch.OutOfMemoryError:
        raise UserError(
            "Calibration ran out of GPU memory. Raise --gpu-memory-utilization, or use `aquaserve calibrate --data "
            "FILE`, which holds only one layer at a time."
        ) from None


def write_bundle(
    model: ModelConfig,
    settings: CalibrationConfig,
    path: Path,
    data: Path | None = None,
    *,
    if_absent: bool = False,
    engine: EngineConfig | None = None,
) -> None:
    """Calibrates and saves, resuming an attempt that was killed. `if_absent` accepts another process's result.

    On a GPU this process is held to the bytes that `engine` has reserved for it, or else to that engine's share.
    """
    if engine and (total := gpu_bytes(device := best_device())):
        share = engine.reserved_bytes / total or engine.gpu_memory_utilization
        torch.cuda.set_per_process_memory_fraction(max(share - CONTEXT_BYTES / total, 0), device)
    with open_workspace(path, model) as workspace:
        if not (if_absent and path.exists()):
            start = time.monotonic()
            save_bundle(calibrate(model, settings, data, workspace), path)
            log.info("Calibrated in %.0f s.", time.monotonic() - start)
