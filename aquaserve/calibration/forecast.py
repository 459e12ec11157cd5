"""Predicts how much a cache would hold before any calibration, by planning it for a bundle that has only shapes."""

import torch
from torch import Tensor

from aquaserve.calibration.fit import token_bits
from aquaserve.calibration.fit_hot import allocate_widths, code_width
from aquaserve.calibration.guard import HOT_BITS
from aquaserve.config.paging import pages_for
from aquaserve.config.settings import EngineConfig
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Code, HotBasis, LayerCode
from aquaserve.kv_cache.budget import CacheRequirements, find_budget, plan_memory
from aquaserve.kv_cache.bundle import Bundle, unplaced_hot_code
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import place
from aquaserve.models.spec import ModelSpec


def _shape(*sizes: int) -> Tensor:
    return torch.empty(sizes, dtype=torch.float16, device="meta")


def shape_only_bundle(spec: ModelSpec, bits: float) -> Bundle:
    """A bundle of shapes alone: as large as calibration's first attempt, with its bits spread evenly."""
    heads, parts, width = spec.heads, 2 * len(spec.layers), spec.heads.width
    even, extra = divmod(token_bits(bits, parts, width), parts)

    def code(part: int) -> Code:
        predict, basis = _shape((part % 2 + (part > 1)) * width, width), _shape(width, width)
        return Code(_shape(width), predict, basis, basis, torch.tensor([even + (part < extra)]), _shape(0), 0)

    turn = _shape(heads.kv, heads.size, heads.size)
    bases = [HotBasis(w, turn, turn) for w in allocate_widths([1] * parts, code_width(HOT_BITS[0], heads.size))]
    codes = tuple(LayerCode(i, code(2 * i), code(2 * i + 1)) for i in range(parts // 2))
    hot = tuple(unplaced_hot_code(i, bases[2 * i], bases[2 * i + 1], _shape(width)) for i in range(parts // 2))
    return Bundle("", "", "fisher", bits, codes, hot, ())


def forecast(ops: Backend, spec: ModelSpec, config: EngineConfig, bundle: Bundle, weight_bytes: int) -> CacheLayout:
    """The layout that the engine would plan once its weights are loaded. A given size need not fit this machine.

    With none given, a GPU's engine gets less, by the memory that it measures a step to need.
    """
    placement, budget = place(config.cache_mode, spec.cache_groups, bundle), config.kv_cache_memory_bytes
    length, tokens = spec.longest_sequence(config.max_model_len), config.step_tokens(ops.device.type)
    needs = CacheRequirements(budget, length, tokens, None, config.gpu_memory_utilization)
    return plan_memory(ops, placement, needs, budget or find_budget(ops.device, placement, needs, weight_bytes))


def _blocks(layout: CacheLayout, context: int) -> tuple[int, int]:
    """The blocks that a sequence keeps, and those that it adds while it runs."""
    pages, page = pages_for(context), layout.page
    return pages * page.kept + page.sinks, page.tail + (pages * page.copy if context <= layout.hot_length else 0)


def running_users(layout: CacheLayout, context: int) -> int:
    """How many requests of this length, with no prefix in common, are admitted together."""
    each = sum(_blocks(layout, context)) + layout.page.running  # with room to open another page, unless it is alone
    return max(1, layout.blocks // each) if context <= layout.max_length else 0


def idle_users(layout: CacheLayout, context: int) -> int:
    """How many conversations of this length stay cached, if they take their turns one at a time."""
    kept, added = _blocks(layout, context)
    return (layout.blocks - added) // kept if context <= layout.max_length else 0
