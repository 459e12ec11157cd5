"""Chooses how each linear layer is computed on few rows, by timing the candidates on the GPU at hand.

The choices are kept in the cache folder, under a hash of all that they depend on, so only a first start pays for them.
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
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from aquaserve.kernels.check.result import relative_error, rounding_limit
from aquaserve.kernels.layout import Product
from aquaserve.kernels.triton import dense, few_rows
from aquaserve.kernels.triton.few_rows import CANDIDATES, Tile
from aquaserve.kernels.triton.graphs import seconds_on_device
from aquaserve.system.atomic import replacing
from aquaserve.system.cache_folder import cache_folder
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

COLD_BYTES = (
    256 << 20
)  # of weights that a timing passes through, if there are so many, to keep them out of the L2 cache

Choices = dict[str, Tile | None]  # by `name_of`. None is cuBLAS.


def name_of(product: Product, rows: int) -> str:
    matrix = product.matrix
    traits = matrix.gated, matrix.bias is not None, product.normed, product.added
    return f"{rows}x{matrix.inputs}x{matrix.outputs} {matrix.data.dtype} {traits}"


def compute(
    tile: Tile | None,
    x: Tensor,
    gain: Tensor | None,
    eps: float,
    product: Product,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    if gain is not None and not (tile and few_rows.fuses_norm(tile, x)):
        x, gain = dense.rms_norm(x, gain, eps), None
    if tile:
        return few_rows.few_rows(tile, x, gain, eps, product.matrix, residual, scale)
    return dense.linear(x, product.matrix, residual, scale)


def _fastest(alike: list[Product], rows: int) -> Tile | None:
    matrix, normed, added = alike[0]
    x, gain, residual = (
        torch.rand(shape, dtype=matrix.data.dtype, device=matrix.data.device) - 0.5
        for shape in ((rows, matrix.inputs), (matrix.inputs,), (rows, matrix.outputs))
    )

    def run(tile: Tile | None, products: list[Product], into: Tensor) -> Tensor:
        return [compute(tile, x, gain if normed else None, 1e-5, p, into if added else None, 1.0) for p in products][0]  # noqa: RUF015

    want, times = run(None, alike[:1], residual.clone()), {}
    for tile in (None, *few_rows.candidates(rows, x)):
        with contextlib.suppress(triton.OutOfResources):  # a smaller GPU lacks the shared memory for it
            if relative_error(run(tile, alike[:1], residual.clone()), want) > 2 * rounding_limit(x.dtype):
                raise UserError(
                    f"The linear layers' kernel gives wrong results on this device, with {tile}. Please report it."
                )
            cold = alike[: math.ceil(COLD_BYTES / matrix.data.nbytes)]
            times[tile] = seconds_on_device(partial(run, tile, cold, residual))
    return min(times, key=times.__getitem__)


def _path(device: torch.device) -> Path:
    facts = torch.cuda.get_device_name(device), torch.__version__, triton.__version__, inspect.getsource(few_rows)
    return cache_folder() / "tiles" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"


def _load(path: Path) -> Choices:
    try:
        return {name: tile and Tile(*tile) for name, tile in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def tune(products: Iterable[Product], device: torch.device) -> Choices:
    path, began = _path(device), time.monotonic()
    choices, missing = _load(path), defaultdict[tuple[str, int], list[Product]](list)
    for product in products:
        for rows in CANDIDATES:
            if (name := name_of(product, rows)) not in choices:
                missing[name, rows].append(product)
    if missing:
        choices |= {name: _fastest(alike, rows) for (name, rows), alike in missing.items()}
        log.info("Tuned %d products for this GPU in %.0f s.", len(missing), time.monotonic() - began)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, draft := path.with_suffix(f".{os.getpid()}")):
                draft.write_text(json.dumps(choices))
        except OSError as error:
            log.warning("The tuned tiles can't be kept in %s, so each start tunes again: %s.", path, error.strerror)
    return choices
