"""Finds the files that an engine needs: the model's, and a bundle, which is made if there is none."""

import logging
from dataclasses import replace
from pathlib import Path

from aquaserve.calibration.guard import paths_over_limit
from aquaserve.calibration.job import CalibrationJob
from aquaserve.calibration.quantization.store import LOSS, quantized_folder, store_path
from aquaserve.config.settings import CalibrationConfig, Config, ModelConfig
from aquaserve.models.families.rope import short_context_overrides
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_config, read_spec
from aquaserve.models.loading.hub import locate_model
from aquaserve.models.loading.model import check_weights_fit, open_bundle
from aquaserve.models.loading.overrides import overrides_digest
from aquaserve.system.cache_folder import cache_folder
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.loading import load_tokenizer

log = logging.getLogger("aquaserve")


def locate_files(config: Config, *, runs_here: bool = True) -> Config:
    """Downloads the model if need be, and refuses what can't work before anything slower is begun."""
    model = locate_model(config.model)
    if short := short_context_overrides(read_config(model.path), config.engine.max_model_len):
        model = locate_model(replace(config.model, hf_overrides=(config.model.hf_overrides or {}) | short))
    read_spec(model.path).longest_sequence(config.engine.max_model_len)
    model = with_quantization(model)
    if runs_here:
        check_weights_fit(model)
    engine = config.engine
    if (speculation := engine.speculative_config) and speculation.model:
        draft = locate_model(
            replace(
                config.model,
                model=speculation.model,
                revision=speculation.revision,
                hf_overrides=None,
                quantization=None,
                tokenizer=None,
                tokenizer_revision=None,
                folder=None,
            )
        )
        _check_draft(draft, model)
        if runs_here:
            check_weights_fit(draft)
        engine = replace(engine, speculative_config=replace(speculation, folder=draft.path))
    return replace(config, model=model, engine=engine)


def with_quantization(model: ModelConfig) -> ModelConfig:
    """Applies --quantization to a 16-bit model. The first time, a child process works, so that the GPU is freed."""
    if not model.quantization or read_spec(model.path).quantization:
        return model
    if not ((store := store_path(model.path, model.quantization)) / LOSS).exists():
        log.info("Quantizing the weights to %s and measuring the loss, once.", model.quantization)
        with CalibrationJob(Config(model), store, background=False, weights=True) as job:
            if not job.wait():
                raise UserError(job.error)
    return replace(model, folder=quantized_folder(model.path, model.quantization, store))


def _check_draft(draft: ModelConfig, target: ModelConfig) -> None:
    if read_spec(draft.path).recurrence:
        raise UserError(f"{draft.model} can't draft, since its recurrent layers can't take a wrong guess back.")
    ours, theirs = (load_tokenizer(model.path).get_vocab() for model in (target, draft))
    if len(ours.items() & theirs.items()) < 0.95 * len(ours):  # a base model and its chat model differ in a few
        raise UserError(f"{draft.model} can't draft for {target.model}, since it has another tokenizer.")


def cached_path(model: ModelConfig, settings: CalibrationConfig) -> Path:
    """Where the bundle for this model and these settings is kept."""
    goal = f"bits{settings.bits:g}" if settings.bits else f"loss{settings.max_loss:g}"
    # A fingerprint knows only the weights, but the fit and its measured loss depend on the config too.
    parts = Checkpoint(model.path).fingerprint()[:24], overrides_digest(model.path), settings.method, goal
    return cache_folder() / "bundles" / f"{'-'.join(filter(None, parts))}.safetensors"


def with_bundle(config: Config) -> Config:
    """Names the bundle that the engine is to use, if its mode needs one. It calibrates first if there is none."""
    if config.engine.cache_mode == "exact":
        return config
    if config.engine.kv_bundle:
        _check_settings(config.engine.kv_bundle, config.model, config.calibration)
        return config
    if not (path := cached_path(config.model, config.calibration)).exists():
        log.info("No calibration is cached for this model. Making one takes a few minutes, once.")
        with CalibrationJob(config, path, background=False) as job:
            if not job.wait():
                raise UserError(f"{job.error} `--kv-cache exact` needs none.")
    return replace(config, engine=replace(config.engine, kv_bundle=path))


def _check_settings(path: Path, model: ModelConfig, settings: CalibrationConfig) -> None:
    """Refuses a bundle that contradicts the settings for calibration that were given with it."""
    if settings == CalibrationConfig():
        return
    bundle = open_bundle(path, model)
    asked = replace(settings, kv_method=settings.kv_method or bundle.method)
    if asked.method != bundle.method or asked.bits not in (None, bundle.bits):
        raise UserError(
            f"{path} was made with --kv-method {bundle.method} and has {bundle.bits:g} bits. "
            "Leave --kv-method and --kv-bits out, or calibrate again."
        )
    lost = {name: loss.nats for name, loss in bundle.losses.items()}
    if asked.kv_max_loss and not asked.bits and (failing := paths_over_limit(lost, asked.max_loss)):
        raise UserError(f"{path} loses more than --kv-max-loss allows ({failing[0]}). Calibrate again.")
