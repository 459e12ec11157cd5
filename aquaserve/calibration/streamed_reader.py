"""Reads texts with the cache and the kernels that serve, but with one layer of the model in memory at a time.

A whole text is a single step, so each layer is loaded once for it.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aquaserve.calibration.loss import MODES, Reader, path_bits, path_config
from aquaserve.config.paging import pages_for
from aquaserve.config.settings import ModelConfig
from aquaserve.kernels.choose import choose_backend
from aquaserve.kernels.transfer import Uploads
from aquaserve.kv_cache.block_pool import BlockPool, RequestPages
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.layout import Span, StateTable
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.model import model_spec
from aquaserve.models.spec import ModelSpec
from aquaserve.models.streamed import StreamedDecoder
from aquaserve.system.errors import UserError
from aquaserve.worker.cache_setup import make_cache


class StreamedReader(Reader):
    """A Reader that holds nothing between texts but the embedding and the head, which readers share."""

    def __init__(self, model: StreamedDecoder, head: Decoder, bundle: Bundle | None, path: str) -> None:
        self.model, self.head, self.bundle, self.path = model, head, bundle, path
        self.bits = path_bits(model.spec, bundle, path)

    def _cache(self, spec: ModelSpec, length: int) -> KVCache:
        """A cache that is prepared for a step of this many tokens."""
        cache = make_cache(self.model.ops, spec, path_config(self.path, length, length), self.bundle, length, 1)
        layout, hot = cache.layout, bool(cache.layout.page.hot)
        if (layout.hot_length if hot else layout.max_length) < length:
            raise UserError(f"Measuring the loss needs a cache of {length:,} tokens, and memory is too short for it.")
        pool, (*groups, state) = BlockPool(layout), map(RequestPages, range(len(layout.groups) + 1))
        pool.extend(state, 0, hot=False)
        for held in groups:
            pool.extend(held, pages_for(length), hot=True)
        tables = tuple(held.block_table(hot) for held in groups)
        cache.prepare([Span(0, length, tables, 0, StateTable(array("i", state.tail).tobytes()))], uploads := Uploads())
        uploads.send()
        return cache

    @torch.no_grad()
    def states(self, row: Sequence[int]) -> Tensor:
        ops, spec, exact = self.model.ops, self.model.spec, self.path == "exact"
        kinds = tuple(dict.fromkeys(spec.layers))  # if exact, one layer's pages serve all that are like it
        cache = self._cache(replace(spec, layers=kinds) if exact else spec, len(row))
        with ops.exclusive():
            x = self.head.embed(torch.tensor(row, dtype=torch.int32, device=ops.device))
            for index, kind in enumerate(spec.layers):
                layer = self.model.layer(index)
                layer.mixer.index = kinds.index(kind) if exact else index
                x = layer(x, cache)
                del layer  # before the next is loaded
        if not x.sum(dtype=torch.float32).isfinite():
            raise UserError("The model's activations are not finite. If it runs in float16, try --dtype bfloat16.")
        return x


def _streamed(config: ModelConfig) -> StreamedDecoder:
    return StreamedDecoder(model_spec(config), Checkpoint(config.path), choose_backend(config.kernels))


def exact_reader(config: ModelConfig) -> Reader:
    return StreamedReader(model := _streamed(config), model.embedding_and_head(), None, "exact")


def streamed_readers(config: ModelConfig, bundle: Bundle) -> dict[str, Reader]:
    """A reader for each path, and the exact one."""
    model = _streamed(config)
    head = model.embedding_and_head()
    return {path: StreamedReader(model, head, bundle, path) for path in MODES}
