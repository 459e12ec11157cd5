"""Says how much a cache would hold before any calibration, by planning it for a bundle that has only shapes."""

import torch
from torch import Tensor

from aquaserve.calibration.fit import token_bits
from aquaserve.calibration.fit_hot import allocate_widths, code_width
from aquaserve.calibration.guard import HOT_BITS
from aquaserve.config.paging import pages_for
from aquaserve.engine.config import EngineConfig
from aquaserve.engine.startup import longest_sequence
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Code, HotBasis, LayerCode
from aquaserve.kv_cache.budget import CacheRequirements, find_budget, plan_memory
from aquaserve.kv_cache.bundle import Bundle, unplaced_hot_code
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import place
from aquaserve.models.spec import ModelSpec


def _shape(*sizes: int) -> Tensor:
    return torch.empty(sizes, dtype=torch.float16, device="meta")


def sketch_bundle(spec: ModelSpec, bits: float) -> Bundle:
    """As large as calibration's first attempt at `bits` a value, but with the bits spread evenly over the layers."""
    heads, parts, width = spec.heads, 2 * spec.layers, spec.heads.width
    even, extra = divmod(token_bits(bits, parts, width), parts)

    def code(part: int) -> Code:
        predict, basis = _shape((part % 2 + (part > 1)) * width, width), _shape(width, width)
        return Code(_shape(width), predict, basis, basis, torch.tensor([even + (part < extra)]), _shape(0), 0)

    turn = _shape(heads.kv, heads.size, heads.size)
    bases = [HotBasis(w, turn, turn) for w in allocate_widths([1] * parts, code_width(HOT_BITS[0], heads.size))]
    codes = tuple(LayerCode(i, code(2 * i), code(2 * i + 1)) for i in range(spec.layers))
    hot = tuple(unplaced_hot_code(i, bases[2 * i], bases[2 * i + 1], _shape(width)) for i in range(spec.layers))
    return Bundle("", "", "fisher", bits, codes, hot, ())


def forecast(ops: Backend, spec: ModelSpec, config: EngineConfig, bundle: Bundle, weight_bytes: int) -> CacheLayout:
    """What the engine would plan once its weights are loaded. A size that is given need not fit this machine.

    With none given, a GPU's engine gets less, by the memory that it measures a step to need.
    """
    placement = place(config.form, spec.heads, spec.layers, bundle)
    length, tokens = longest_sequence(spec, config.max_model_len), config.step_tokens(ops.device.type)
    demand = CacheRequirements(config.cache_bytes, length, tokens, None, config.gpu_memory_utilization)
    total = config.cache_bytes or find_budget(ops.device, placement, demand, weight_bytes)
    return plan_memory(config.form, ops, spec.heads, spec.layers, placement, demand, total)


def _blocks(geometry: CacheLayout, context: int) -> tuple[int, int]:
    """Those that a sequence keeps, and those that it adds while it runs."""
    pages, hot = pages_for(context), context <= geometry.hot_length
    return pages * geometry.kept_blocks + geometry.seals, geometry.tail_blocks + hot * pages * geometry.copy_blocks


def running_users(geometry: CacheLayout, context: int) -> int:
    """How many requests of this length, with no prefix in common, the roster admits together."""
    headroom = geometry.kept_blocks + geometry.copy_blocks  # to open another page. One that is alone needs none.
    return max(1, geometry.blocks // (sum(_blocks(geometry, context)) + headroom)) * (context <= geometry.max_length)


def idle_users(geometry: CacheLayout, context: int) -> int:
    """How many conversations of this length stay cached, if they take their turns one at a time."""
    kept, added = _blocks(geometry, context)
    return (geometry.blocks - added) // kept if context <= geometry.max_length else 0
