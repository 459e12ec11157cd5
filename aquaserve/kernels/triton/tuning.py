"""Chooses the tiles of each linear layer, by timing the candidates on the GPU at hand.

A dense layer is tuned for few rows, beside cuBLAS, and an expert layer for a few loads. The choices are kept in the
cache folder, under a hash of all that they depend on, so only a first start pays for them.
"""

import contextlib
import hashlib
import inspect
import json
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from aquaserve.kernels.check.result import relative_error, rounding_limit
from aquaserve.kernels.layout import ExpertInput, Product, Selector
from aquaserve.kernels.quantized import QuantizedMatrix
from aquaserve.kernels.triton import dequantize, few_rows, fragments, grouped, pairs, routing
from aquaserve.kernels.triton.graphs import seconds_on_device
from aquaserve.system.atomic import replacing
from aquaserve.system.cache_folder import cache_folder
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

COLD_BYTES = 256 << 20  # of weights that a timing passes through, if there are so many, so that none is in L2

Run = Callable[[Any, Product], Tensor]  # computes a product with a tile, on inputs of its own


def _name(product: Product, size: int) -> str:
    matrix = product.matrix
    form = (matrix.grid, matrix.group) if isinstance(matrix, QuantizedMatrix) else ()
    return repr((size, tuple(matrix.data.shape), matrix.dtype, *form, matrix.gated, matrix.bias is None, product[1:]))


def _candidates(product: Product, size: int) -> Sequence[Any]:
    """The tiles for so many rows, or for experts so many pairs each. The first serves untuned, and None is cuBLAS."""
    if product.active:
        return grouped.candidates(size, product.matrix)
    tiles = few_rows.candidates(size, product.matrix)
    return tiles if tiles and isinstance(product.matrix, QuantizedMatrix) else [*tiles, None]


def _random(product: Product, *shape: int) -> Tensor:
    return torch.rand(shape, dtype=product.matrix.dtype, device=product.matrix.data.device) - 0.5


def _dense_run(product: Product, rows: int) -> Run:
    x, gain = _random(product, rows, product.matrix.inputs), _random(product, product.matrix.inputs)
    residual = _random(product, rows, product.matrix.outputs) if product.added else None
    return lambda tile, one: few_rows.linear(tile, x, gain if product.normed else None, 1e-5, one.matrix, residual, 1.0)


def _experts_run(product: Product, load: int) -> Run:
    matrix, active, source = product.matrix, product.active, product.source
    assert source is not None
    experts, tokens = len(matrix.data), max(load * len(matrix.data) // active, 1)
    choice = routing.select(_random(product, tokens, experts), Selector(experts, active, False, True))
    dispatch = routing.dispatch(choice, choice.experts.new_zeros(experts, dtype=torch.int64), None)
    runs = {ExpertInput.TOKEN: 1, ExpertInput.PAIR: active, ExpertInput.EXPERT: experts}[source]
    x = _random(product, tokens, runs * matrix.inputs)
    gate = _random(product, tokens, active * matrix.outputs) if product.has_gate else None
    return lambda tile, one: grouped.grouped_linear(tile, x, one.matrix, dispatch, source, gate)


def _fastest(alike: list[Product], size: int) -> int:
    """The index of the fastest candidate for products of one shape. Raises UserError if two disagree."""
    product, seconds = alike[0], {}
    if len(tiles := _candidates(product, size)) == 1:
        return 0
    run = (_experts_run if product.active else _dense_run)(product, size)
    cold, want = alike[: math.ceil(COLD_BYTES / product.matrix.data.nbytes)], run(tiles[0], product).clone()
    for index, tile in enumerate(tiles):  # cuBLAS overwrites its residual, so it has to be the last
        with contextlib.suppress(triton.OutOfResources):  # a smaller GPU lacks the shared memory for it
            if not relative_error(run(tile, product), want) <= 2 * rounding_limit(want.dtype):
                raise UserError(
                    f"A linear layer's result on this device differs with {tile or 'cuBLAS'}. Please report it."
                )
            seconds[index] = seconds_on_device(partial(_run_each, run, tile, cold))
    return min(seconds, key=seconds.__getitem__)


def _run_each(run: Run, tile: Any, products: list[Product]) -> Tensor:
    for product in products:
        result = run(tile, product)
    return result


class Tiles:
    """The tile to use for each product."""

    def __init__(self) -> None:
        self._best: dict[str, int] = {}  # by `_name`, an index among the candidates

    def of(self, product: Product, size: int) -> Any:
        tiles = _candidates(product, size)
        return tiles[self._best.get(_name(product, size), 0) % len(tiles)]

    def tune(self, products: Iterable[Product], device: torch.device) -> None:
        sources = [inspect.getsource(module) for module in (few_rows, fragments, grouped, dequantize, pairs)]
        facts = repr((torch.cuda.get_device_name(device), torch.__version__, triton.__version__, sources))
        path = cache_folder() / "tiles" / f"{hashlib.sha256(facts.encode()).hexdigest()[:16]}.json"
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # then it is made again
            self._best |= {name: int(index) for name, index in json.loads(path.read_bytes()).items()}
        missing, began = defaultdict[tuple[str, int], list[Product]](list), time.monotonic()
        for product in products:
            for size in grouped.LOADS if product.active else few_rows.CANDIDATES:
                if (name := _name(product, size)) not in self._best:
                    missing[name, size].append(product)
        if missing:
            self._best |= {name: _fastest(alike, size) for (name, size), alike in missing.items()}
            log.info("Tuned %d products for this GPU in %.0f s.", len(missing), time.monotonic() - began)
            self._save(path)

    def _save(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, draft := path.with_suffix(f".{os.getpid()}")):
                draft.write_text(json.dumps(self._best))
        except OSError as error:
            log.warning("The tuned tiles can't be kept in %s, so each start tunes again: %s.", path, error.strerror)
