"""The second half of `doctor`: how many tokens and users each form of the cache holds, from a config alone."""

from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from aquaserve.calibration.forecast import forecast, idle_users, running_users, shape_only_bundle
from aquaserve.calibration.guard import HOT_BITS
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import CACHE_MODES, EngineConfig
from aquaserve.kernels.backend import Backend
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import place
from aquaserve.models.families.aoe import AoEConfig
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError


def _parameters(model: PreTrainedConfig) -> int:
    if isinstance(model, AoEConfig):
        import aquaserve.moe  # noqa: F401 (it teaches transformers the model)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(model).num_parameters()


def _bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 10 << 30 else f"{count / 2**20:,.0f} MiB"


def _row(bits: float, layout: CacheLayout, context: int) -> str:
    counts = layout.pages * PAGE, running_users(layout, context), idle_users(layout, context)
    row = f"{bits:>13.2f}" + "".join(f"{count:>15,}" for count in counts)
    if context > layout.max_length:
        return f"{row}  (a sequence has room for {layout.max_length:,})"
    if layout.page.copy and context > layout.hot_length:
        return f"{row}  (too long to be hot, so slow)"
    return row


def print_sizes(
    ops: Backend, model: PreTrainedConfig, spec: ModelSpec, engine: EngineConfig, bits: float, context: int
) -> None:
    dtype, bundle = spec.dtype, shape_only_bundle(spec, bits)
    weights = _parameters(model) * dtype.itemsize
    rows, memory = [], engine.kv_cache_memory_bytes or 0
    for mode in CACHE_MODES:
        try:
            layout = forecast(ops, spec, replace(engine, kv_cache=mode), bundle, weights)
        except UserError as error:
            rows.append(f"{mode:<10}{error}")
        else:
            kept = place(mode, spec.cache_groups, bundle).bits_per_value("kept")
            rows.append(f"{mode:<10}{_row(kept, layout, context)}")
            memory = max(memory, layout.nbytes)
    kind = f"{_bytes(weights)} of {str(dtype).removeprefix('torch.')} weights"
    print(f"Model: {spec.family}, {len(spec.layers)} layers, {kind}")
    if not memory:
        raise UserError("The weights leave no room for a cache here. --kv-cache-memory-bytes sizes one for elsewhere.")
    source = "" if engine.kv_cache_memory_bytes else ", as `serve` would take here"
    if not engine.kv_cache_memory_bytes and ops.device.type == "cuda":
        source += " before it sets a step's activations aside"
    print(f"KV cache: {_bytes(memory)} beside the weights{source}, for users of {context:,} tokens each\n")
    print(
        f"{'--kv-cache':<10}{'bits a value':>13}{'tokens':>15}{'running users':>15}{'idle users':>15}", *rows, sep="\n"
    )
    print(
        f"\nThis assumes records of {bits:g} bits and hot copies of {HOT_BITS[0]:g}, and no shared prefixes. "
        "Calibration may widen either,\nto stay within --kv-max-loss. "
        f"More than {engine.max_num_seqs} running users need a higher --max-num-seqs."
    )
