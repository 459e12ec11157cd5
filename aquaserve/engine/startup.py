"""What the engine checks before it reports ready, and what it tells the operator."""

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import PATHS, EngineConfig
from aquaserve.engine.info import EngineInfo, PathLoss
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import LONG_SPANS, CacheCase
from aquaserve.kernels.check.quantized import QuantizedCase, check_quantized
from aquaserve.kernels.check.suite import kernel_checks
from aquaserve.kernels.layout import ALL_EXPERTS
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import Placement
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError
from aquaserve.worker.model_runner import ModelRunner


def check_kernels(ops: Backend, spec: ModelSpec, bundle: Bundle | None) -> None:
    """Holds the kernels to the reference, on this device and at this model's shapes."""
    group = bundle.codes[0].keys.grids.shape[1] if bundle else 1
    findings = []
    sinks = any(layer.learned_sinks for layer in spec.layers)
    whole, share = [one.attention.heads for one in spec.cache_groups], ops.peers.share
    coded = [heads.sliced(bundle.slices) for heads in whole] if bundle else []
    attended = [heads.shared(share) for heads in whole] if share.workers > 1 or not bundle else []
    recurrence = spec.recurrence and spec.recurrence.shared(share)
    for heads in dict.fromkeys(coded + attended):
        case = CacheCase(heads, LONG_SPANS, group=group, learned_sinks=sinks)
        checks = kernel_checks(
            ops, heads, spec.selector, recurrence, sealed=bool(bundle), vocab=spec.vocab, cache_case=case
        )
        findings += [finding for check in checks.values() for finding in check()]
    if scheme := spec.quantization:
        experts, tokens = 3 * bool(spec.selector), (1, 7, 70, 300)
        own = QuantizedCase(
            scheme.grid, scheme.group, scheme.zeros, False, scheme.fp8_inputs, tokens=tokens, experts=experts
        )
        findings += check_quantized(ops, spec.dtype, own)
    if failed := [str(finding) for finding in findings if not finding.passed]:
        raise UserError(
            f"These kernels give wrong results on this device: {'; '.join(failed)}. "
            "Please report it. `--kernels reference` serves without them, slowly."
        )


def _memory(layout: CacheLayout, placement: Placement, has_host: bool) -> list[str]:
    size, values, bits = layout.nbytes, placement.values_per_token, placement.bits_per_value
    fits = f"{layout.pages * PAGE:,} tokens in {size / 2**20:,.0f} MiB{' a worker' * (placement.share.workers > 1)}"
    lines = [f"KV cache: {layout.mode}, {fits}, at {bits('kept'):.2f} bits a value"]
    if layout.seals:
        lines[0] += f" (8 bits would hold {size // values:,}, and 4 bits {2 * size // values:,})"
        if layout.page.copy:
            pages = (layout.blocks - layout.reserved) // layout.page.copy if has_host else layout.hot_pages
            hot = f"hot copies of {bits('hot'):.2f} bits, with which {pages * PAGE:,} tokens fit"
            lines.append(f"Running requests {'need only' if has_host else 'add'} {hot}")
        lines.append(
            f"Scratch takes {(layout.side_bytes + layout.coding_bytes) / 2**20:,.1f} MiB, and each running request's "
            f"unfinished page {layout.page.tail * layout.block_bytes / 2**20:,.1f} MiB"
        )
    for window in set(layout.windows) - {0}:
        layers = {n for one in placement.groups if one.group.attention.heads.window for n in one.group.layers}
        lines.append(f"{len(layers)} layers keep only a request's last {window:,} tokens, so more fit in long requests")
    if layout.state:
        state = layout.state * layout.block_bytes
        lines.append(f"Each running request's recurrent state, and each snapshot, takes {state / 2**20:,.1f} MiB")
    return lines


def _context(spec: ModelSpec, layout: CacheLayout, wanted: int) -> str:
    line = f"Context: up to {layout.max_length:,} tokens"
    if layout.max_length < wanted:
        line += f", since {wanted:,} don't fit. Raise --kv-cache-memory-bytes for more"
    elif layout.max_length == spec.max_length < spec.max_positions:
        line += f", the model's sliding window. {spec.window_limit}"
    if layout.page.copy and layout.hot_length < layout.max_length:
        line += f". Past {layout.hot_length:,}, a request attends to records, which is slow"
    return line


def _workers(runner: ModelRunner) -> str:
    placement, layers = runner.cache.placement, runner.decoder.expert_layers()
    line = f"Workers: {placement.share.workers}, which split the heads"
    if layers:
        line += ", and each expert's width" if layers[0].held == ALL_EXPERTS else ", and have whole experts"
    if placement.repeats > 1:
        line += f". {placement.repeats} of them hold each head of keys and values"
    return line


def describe(runner: ModelRunner, config: EngineConfig, bundle: Bundle | None, decoding: str | None) -> EngineInfo:
    layout, placement, tiers = runner.cache.layout, runner.cache.placement, runner.tiers
    spec = runner.decoder.spec.for_bundle(bundle, layout.mode)
    kind = f"{spec.family}, {len(spec.layers)} layers, {str(spec.dtype).removeprefix('torch.')}"
    if experts := spec.selector:
        kind += f", {experts.active} of {experts.experts} experts {'self-selected' if experts.by_norm else 'routed'}"
    lines = [f"Model: {kind}"]
    if scheme := spec.quantization:
        lines += [f"Weights: {scheme}", *[f"Measured loss, weights: {scheme.loss}"] * bool(scheme.loss)]
    lines.append(f"Kernels: {runner.decoder.ops.description}")
    if spec.dtype.itemsize > 2 and runner.decoder.ops.device.type == "cuda":
        lines[-1] += ". They are slow in float32, which tensor cores don't take: consider --dtype bfloat16"
    if (workers := placement.share.workers) > 1:
        lines.append(_workers(runner))
    lines += _memory(layout, placement, bool(tiers and tiers.host))
    if tiers and tiers.host:
        lines.append(f"Records are also kept in up to {tiers.host.max_bytes / 2**20:,.0f} MiB of host memory")
    if tiers and tiers.disk:
        lines.append(f"Records are also kept in up to {tiers.disk.max_bytes / 2**20:,.0f} MiB of {tiers.disk.path}")
    losses = {path: bundle.losses[path] for path in PATHS[layout.mode] if path in bundle.losses} if bundle else {}
    lines += [f"Measured loss, {path}: {loss}" for path, loss in losses.items()]
    lines.append(_context(spec, layout, spec.longest_sequence(config.max_model_len)))
    if config.speculative_config:
        lines.append(f"Speculation: {config.speculative_config}")
    if decoding:
        lines.append(f"Decode steps: {decoding}")
    return EngineInfo(
        vocab_size=spec.vocab,
        max_model_len=layout.max_length,
        eos_token_ids=runner.eos_token_ids,
        cache_mode=layout.mode,
        block_size=PAGE,
        num_blocks=layout.pages,
        cache_bytes=workers * layout.nbytes,
        bits_per_value=placement.bits_per_value("kept"),
        summary=tuple(lines),
        losses=tuple(PathLoss(path, loss.kl, loss.perplexity_rise, loss.context) for path, loss in losses.items()),
        recent=layout.recent,
        hot_length=layout.hot_length if layout.page.copy else 0,
    )
