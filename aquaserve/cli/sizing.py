"""The second half of `doctor`: the tokens and users that each mode holds, beside an FP8 cache, from a config alone."""

from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from aquaserve.calibration.forecast import forecast, forecast_budget, idle_users, running_users, shape_only_bundle
from aquaserve.calibration.guard import Widths
from aquaserve.config.paging import PAGE, pages_for
from aquaserve.config.settings import CACHE_MODES, EngineConfig
from aquaserve.kernels.backend import Backend
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import Placement
from aquaserve.models.families.aoe import AoEConfig
from aquaserve.models.quantization.roles import expected_bits
from aquaserve.models.spec import ModelSpec
from aquaserve.parallel.share import Share
from aquaserve.system.errors import UserError


def _weight_bytes(model: PreTrainedConfig, spec: ModelSpec, workers: int) -> tuple[int, int]:
    """Those of the model, and about those of each worker."""
    if isinstance(model, AoEConfig):
        import aquaserve.moe  # noqa: F401 (it teaches transformers the model)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(model).named_parameters()
    sizes = {n: w.numel() * (expected_bits(spec.quantization, n) or 8 * spec.dtype.itemsize) / 8 for n, w in weights}
    repeated = sum(size for name, size in sizes.items() if name.endswith(("k_proj.weight", "v_proj.weight")))
    whole = sum(sizes.values())
    return int(whole), int((whole + repeated * (Share(0, workers).repeats(spec.heads.kv) - 1)) / workers)


def _bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 10 << 30 else f"{count / 2**20:,.0f} MiB"


def _row(name: str, bits: float, *counts: int) -> str:
    return f"{name:<10}{bits:>13.2f}" + "".join(f"{count:>15,}" for count in counts)


def _mode_row(layout: CacheLayout, placement: Placement, context: int, host: int) -> str:
    bits, idle = placement.bits_per_value("kept"), idle_users(layout, context)
    counts = [layout.pages * PAGE, running_users(layout, context, bool(host)), idle]
    if host:  # it holds a copy of each record, and one more page's worth for a sequence's sinks
        each = ((pages_for(context) + 1) * layout.page.kept + layout.state) * layout.block_bytes
        counts.append(max(idle, int(host / each)) if layout.page.record and idle else idle)
    row = _row(layout.mode, bits, *counts)
    if context > layout.max_length:
        return f"{row}  (a sequence has room for {layout.max_length:,})"
    if layout.page.copy and context > layout.hot_length:
        return f"{row}  (too long to be hot, so slow)"
    return row


def _fp8_row(budget: int, placement: Placement, context: int, host: int) -> str:
    """An 8-bit cache at its best: no scales, pages or scratch, and the same host memory to offload to."""
    groups = [one.group for one in placement.groups]
    each = sum(group.values_per_token * min(context, group.attention.heads.window or context) for group in groups)
    each += placement.recurrent.state_bytes if placement.recurrent else 0
    tokens, users, offloaded = max(budget, 0) // placement.values_per_token, max(budget, 0) // each, host // each
    return _row("(FP8)", 8, tokens, users, users, *[max(users, offloaded) if users else 0] * bool(host))


def print_sizes(
    ops: Backend,
    model: PreTrainedConfig,
    spec: ModelSpec,
    engine: EngineConfig,
    widths: Widths,
    context: int,
    gpu: int | None = None,
) -> None:
    """Prints the table for this machine, or for a `gpu` of so many bytes."""
    bundle, host = shape_only_bundle(spec, widths), engine.kv_host_memory_bytes or 0
    workers = ops.peers.workers
    whole, weights = _weight_bytes(model, spec, workers)
    placements = {mode: spec.place(mode, bundle, ops.peers.share) for mode in CACHE_MODES}
    form = spec.quantization.grid.name.lower() if spec.quantization else str(spec.dtype).removeprefix("torch.")
    kind = f"{_bytes(whole)} of {form} weights"
    kind += f", {_bytes(weights)} on each of {workers} workers" * (workers > 1)
    print(f"Model: {spec.family}, {len(spec.layers)} layers, {kind}")
    if (memory := forecast_budget(ops, spec, engine, placements["exact"], weights, gpu)) <= 0:
        advice = (
            "Name a larger --gpu or --tensor-parallel-size."
            if gpu
            else "--gpu or --kv-cache-memory-bytes sizes one for elsewhere."
        )
        raise UserError(f"The weights leave no room for a cache {'on that GPU' if gpu else 'here'}. {advice}")
    rows = []
    for mode, placement in placements.items():
        try:
            layout = forecast(ops, spec, replace(engine, kv_cache=mode), bundle, weights, gpu)
            rows.append(_mode_row(layout, placement, context, host // workers))
        except UserError as error:
            rows.append(f"{mode:<10}{error}")
    rows.append(_fp8_row(memory, placements["exact"], context, host // workers))

    each = " a worker" * (workers > 1)
    codes = _bytes(placements["adaptive"].code_bytes)
    if engine.kv_cache_memory_bytes:
        print(f"KV cache: {_bytes(memory)}{each}, beside the weights and up to {codes} of the bundle's codes")
    else:
        where = f"of a GPU of {_bytes(gpu)}" if gpu else "here"
        step = ", before it sets a step's activations aside" if gpu or ops.device.type == "cuda" else ""
        print(f"KV cache: {_bytes(memory)}{each}, as `serve` would take {where}{step}")
        print(f"          The compressed modes first make room for up to {codes} of the bundle's codes")
    titles = ["tokens", "running users", "idle users", *["with the host"] * bool(host)]
    print(f"Users: {context:,} tokens each")
    if windowed := [n for group in spec.cache_groups if group.attention.heads.window for n in group.layers]:
        print(f"       {len(windowed)} layers keep only the last {spec.window:,}. The column of tokens ignores that.")
    if recurrent := placements["exact"].whole_recurrent:
        print(f"       Each also has a recurrent state of {_bytes(recurrent.state_bytes)}, which is never compressed.")
    print()
    print(f"{'--kv-cache':<10}{'bits a value':>13}" + "".join(f"{title:>15}" for title in titles), *rows, sep="\n")
    print(
        f"\nThis assumes records of {widths.record:g} bits and hot copies of {widths.hot:g}, and no shared prefixes. "
        "Calibration may widen either,\nto stay within --kv-max-loss. "
        f"More than {engine.max_num_seqs} running users need a higher --max-num-seqs.\n"
        "(FP8) is for comparison: another server's cache of 8 bits a value in the same memory, with no overhead."
    )
