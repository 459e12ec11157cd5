"""The second half of `doctor`: how many tokens and users each form of the cache holds, from a config alone."""

from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from aquaserve.calibration.forecast import forecast, idle_users, running_users, sketch_bundle
from aquaserve.calibration.guard import HOT_BITS
from aquaserve.config.paging import PAGE
from aquaserve.engine.config import CACHE_FORMS, EngineConfig
from aquaserve.kernels.backend import Backend
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import bits_per_value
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


def _row(spec: ModelSpec, geometry: CacheLayout, context: int) -> str:
    bits = bits_per_value(geometry.kept_blocks * geometry.block_bytes, spec.heads, spec.layers)
    counts = geometry.pages * PAGE, running_users(geometry, context), idle_users(geometry, context)
    row = f"{bits:>13.2f}" + "".join(f"{count:>15,}" for count in counts)
    if context > geometry.max_length:
        return f"{row}  (a sequence has room for {geometry.max_length:,})"
    if geometry.copy_blocks and context > geometry.hot_length:
        return f"{row}  (too long to be hot, so slow)"
    return row


def print_sizes(
    ops: Backend, model: PreTrainedConfig, spec: ModelSpec, engine: EngineConfig, bits: float, context: int
) -> None:
    dtype, bundle = spec.heads.dtype, sketch_bundle(spec, bits)
    weights = _parameters(model) * dtype.itemsize
    rows, memory = [], engine.cache_bytes or 0
    for form in CACHE_FORMS:
        try:
            geometry = forecast(ops, spec, replace(engine, form=form), bundle, weights)
        except UserError as error:
            rows.append(f"{form:<10}{error}")
        else:
            rows.append(f"{form:<10}{_row(spec, geometry, context)}")
            memory = max(memory, geometry.nbytes)
    print(
        f"Model: {spec.family}, {spec.layers} layers, {_bytes(weights)} of {str(dtype).removeprefix('torch.')} weights"
    )
    if not memory:
        raise UserError("The weights leave no room for a cache here. --kv-cache-memory-bytes sizes one for elsewhere.")
    source = "" if engine.cache_bytes else ", as `serve` would take here"
    if not engine.cache_bytes and ops.device.type == "cuda":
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
