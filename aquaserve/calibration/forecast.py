"""Predicts how much a cache would hold before any calibration, by planning it for a bundle that has only shapes."""

import torch
from torch import Tensor

from aquaserve.calibration.fit import token_bits
from aquaserve.calibration.fit_hot import allocate_widths, code_width
from aquaserve.calibration.guard import Widths
from aquaserve.calibration.sizes import slices_for
from aquaserve.config.paging import pages_for
from aquaserve.config.settings import EngineConfig
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.choose import gpu_bytes
from aquaserve.kernels.layout import BAND, Code, HotBasis, LayerCode
from aquaserve.kv_cache.budget import GPU_RESERVE, CacheRequirements, find_budget, plan_memory
from aquaserve.kv_cache.bundle import Bundle, unplaced_hot_code
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import Placement
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError


def _shape(*sizes: int) -> Tensor:
    return torch.empty(sizes, dtype=torch.float16, device="meta")


def shape_only_bundle(spec: ModelSpec, widths: Widths) -> Bundle:
    """A bundle of shapes alone: about as large as calibration's at these widths, with its bits spread evenly."""
    slices = slices_for(spec.heads.kv, spec.heads.size)
    heads, parts = spec.heads.sliced(slices), 2 * len(spec.cached_layers) * slices
    depths = [depth for group in spec.cache_groups for depth in range(2 * len(group.layers) * slices)]
    width, (even, extra) = heads.width, divmod(token_bits(widths.record, parts, heads.width), parts)

    def code(part: int) -> Code:
        predict, basis = _shape(min(depths[part], 2) * width, width), _shape(width, width)
        return Code(_shape(width), predict, basis, basis, torch.tensor([even + (part < extra)]), _shape(0), 0)

    turn, costs = _shape(heads.kv, heads.size, heads.size), torch.ones(heads.size // BAND, parts, heads.kv)
    bands = allocate_widths(costs, code_width(widths.hot, heads.size)).permute(1, 2, 0)
    bases = [HotBasis(own, turn, turn) for own in bands]
    codes = tuple(LayerCode(i, code(2 * i), code(2 * i + 1)) for i in range(parts // 2))
    hot = tuple(unplaced_hot_code(i, bases[2 * i], bases[2 * i + 1], _shape(width)) for i in range(parts // 2))
    return Bundle("", "", "fisher", widths.record, codes, hot, (), slices=slices)


def _requirements(spec: ModelSpec, config: EngineConfig, gpu: int) -> CacheRequirements:
    length, tokens = spec.longest_sequence(config.max_model_len), config.step_tokens(gpu)
    budget, share = config.kv_cache_memory_bytes, config.gpu_memory_utilization
    return CacheRequirements(budget, length, tokens, None, share, holds_pages=bool(gpu))


def forecast_budget(
    ops: Backend, spec: ModelSpec, config: EngineConfig, placement: Placement, weight_bytes: int, gpu: int | None = None
) -> int:
    """A worker's cache once its weights are loaded, here or on a `gpu` of so many bytes. A given size need not fit.

    With none given, a GPU's engine gets less, by the memory that it measures a step to need.
    """
    given, taken = config.kv_cache_memory_bytes, weight_bytes + placement.code_bytes
    if not gpu:
        needs = _requirements(spec, config, gpu_bytes(ops.device))
        return given or find_budget(ops.device, placement, needs, weight_bytes)
    if given and given > gpu - taken:
        raise UserError(
            f"--kv-cache-memory-bytes asks for {given >> 20:,} MiB, but {max(gpu - taken, 0) >> 20:,} are left."
        )
    return given or int(config.gpu_memory_utilization * gpu) - taken - GPU_RESERVE


def forecast(
    ops: Backend, spec: ModelSpec, config: EngineConfig, bundle: Bundle, weight_bytes: int, gpu: int | None = None
) -> CacheLayout:
    """The layout that the engine would plan for `forecast_budget`. Scratch takes as much on every back end."""
    placement = spec.place(config.cache_mode, bundle, ops.peers.share)
    needs = _requirements(spec, config, gpu or gpu_bytes(ops.device))
    return plan_memory(ops, placement, needs, forecast_budget(ops, spec, config, placement, weight_bytes, gpu))


def _blocks(layout: CacheLayout, context: int) -> tuple[int, int]:
    """The blocks that a sequence keeps, and those that it adds while it runs."""
    pages, page = pages_for(context), layout.page
    kept, copies = (layout.blocks_for(pages, part, prefilling=False) for part in ("kept", "copy"))
    holds_snapshot = pages * page.running >= layout.state  # as scheduler/snapshots.py has it
    running = page.tail + layout.state * holds_snapshot + (copies if context <= layout.hot_length else 0)
    return kept + page.sinks + layout.state, running


def running_users(layout: CacheLayout, context: int, has_host: bool = False) -> int:
    """How many requests of this length, prompt and output, with no prefix in common, run together."""
    each = sum(_blocks(layout, context))
    # With a host tier only the last to be admitted holds all its records. The others hold that of their open page.
    records = layout.blocks_for(pages_for(context), "record", prefilling=False)
    spare = records - layout.page.record if has_host and context <= layout.hot_length else 0
    return max(1, (layout.blocks - spare) // (each - spare)) if context <= layout.max_length else 0


def idle_users(layout: CacheLayout, context: int) -> int:
    """How many conversations of this length stay cached, if they take their turns one at a time."""
    kept, added = _blocks(layout, context)
    return max(1, (layout.blocks - added) // kept) if context <= layout.max_length else 0
