"""The engine of a first start: it serves from an exact cache until calibration ends, and then replaces that cache."""

import gc
import logging
from dataclasses import replace

from aquaserve.calibration.forecast import forecast, shape_only_bundle
from aquaserve.calibration.guard import first_widths
from aquaserve.config.settings import DISK_CACHE_BYTES, CalibrationConfig, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.engine.startup import check_kernels
from aquaserve.kv_cache.disk import DiskStore
from aquaserve.models.loading.model import load_model, open_bundle
from aquaserve.scheduler.kv_cache_manager import KVCacheManager
from aquaserve.system.errors import UserError
from aquaserve.worker.request import EngineOutput, Request

log = logging.getLogger("aquaserve")


class InterimEngine(Engine):
    """Takes every request that the compressed cache is forecast to hold. The scheduler defers what doesn't fit yet."""

    def __init__(self, files: ModelConfig, config: EngineConfig, settings: CalibrationConfig) -> None:
        self._files, model = files, load_model(files)
        ops, spec = model.decoder.ops, model.decoder.spec
        if config.kv_cache_dir:  # a folder that can't be used is refused now, and not minutes later
            DiskStore(config.kv_cache_dir, config.kv_cache_dir_bytes or DISK_CACHE_BYTES, config.kv_cache_dir_max_age)
        sketch = shape_only_bundle(spec, first_widths(settings.method, settings.bits))
        self._promised = forecast(ops, spec, config, sketch, weight_bytes=0).max_length
        if on_gpu := ops.device.type != "cpu":
            check_kernels(ops, spec, None)
        super().__init__(model, replace(config, kv_cache="exact"), warm=on_gpu)
        summary = self.info.summary
        if self._promised > self.info.max_model_len:
            summary += (f"Longer requests, of up to {self._promised:,} tokens, wait for the compressed cache",)
        self.info = replace(self.info, max_model_len=self._promised, summary=summary)

    def add(self, request: Request) -> None:
        """Also takes a request that was checked against the forecast just before a smaller cache came."""
        params, room = request.params, self.info.max_model_len - len(request.prompt)
        if 0 < room < params.max_tokens <= self._promised - len(request.prompt):
            request = replace(request, params=replace(params, max_tokens=room, min_tokens=min(params.min_tokens, room)))
        super().add(request)

    def switch_cache(self, config: EngineConfig) -> list[EngineOutput]:
        """Replaces the cache with the one in `config`, or failing that with an exact one. Its requests go on.

        The old cache is freed first, since the new one is sized to take its memory.
        """
        config = replace(config, reserved_bytes=0)
        outputs, requests = self.finish_pending(), self.runner.requests
        del self.runner
        _collect()
        manager = self._compressed(config) if config.kv_bundle else None
        if not manager:
            _collect()
            manager = self._allocate(replace(config, kv_cache="exact"), None, self.on_gpu)
        self.runner.requests = requests
        return outputs + self.scheduler.replace_cache(manager)

    def _compressed(self, config: EngineConfig) -> KVCacheManager | None:
        assert config.kv_bundle
        try:
            bundle = open_bundle(config.kv_bundle, self._files)
            if self.on_gpu:
                check_kernels(self.decoder.ops, self.decoder.spec, bundle)
            return self._allocate(config, bundle, self.on_gpu)
        except Exception as error:
            message = "The compressed cache could not be set up, so the cache stays exact: %s"
            log.error(message, str(error), exc_info=not isinstance(error, UserError))
            return None


def _collect() -> None:
    """Frees a cache that only reference cycles hold, though it was made before the collector was frozen."""
    gc.unfreeze()
    gc.collect()
