"""What the engine checks before it reports ready, and what it tells the operator."""

from aquaserve.config.paging import PAGE
from aquaserve.engine.config import PATHS, EngineConfig
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import Case, check_exact, check_records
from aquaserve.kernels.check.dense import check_dense
from aquaserve.kernels.check.experts import ExpertCase, check_experts
from aquaserve.kernels.check.hot import check_expand, check_hot
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import bits_per_value
from aquaserve.kv_cache.tiers import TierManager
from aquaserve.models.loading.model import Model
from aquaserve.models.spec import ModelSpec
from aquaserve.system.errors import UserError
from aquaserve.worker.request import EngineInfo, PathLoss


def longest_sequence(spec: ModelSpec, asked: int | None) -> int:
    if asked is None or asked <= spec.max_length:
        return asked or spec.max_length
    if asked <= spec.max_positions:
        raise UserError(
            f"Sliding-window attention is not supported, so --max-model-len can't pass the window, {spec.window}."
        )
    raise UserError(f"--max-model-len is {asked}, but this model has only {spec.max_positions} positions.")


def check_kernels(ops: Backend, spec: ModelSpec, bundle: Bundle | None) -> None:
    """Holds the kernels to the reference, on this device and at this model's shapes."""
    findings = check_dense(ops, spec.heads.dtype) + check_exact(ops, Case(spec.heads))
    if bundle:
        findings += check_records(ops, Case(spec.heads, group=bundle.codes[0].keys.grids.shape[1]))
        findings += check_expand(ops, Case(spec.heads))
        for widths in sorted({(code.keys.width, code.values.width) for code in bundle.hot}):
            findings += check_hot(ops, Case(spec.heads), widths)
    if spec.selector:
        findings += check_experts(ops, ExpertCase(spec.selector, spec.heads.dtype))
    if failed := [str(finding) for finding in findings if not finding.passed]:
        raise UserError(
            f"These kernels give wrong results on this device: {'; '.join(failed)}. "
            "Please report it. `--kernels reference` serves without them, slowly."
        )


def _memory(spec: ModelSpec, geometry: CacheLayout) -> tuple[float, list[str]]:
    """The bits a value of a page as it is kept, and how much fits."""

    def bits(blocks: int) -> float:
        return bits_per_value(blocks * geometry.block_bytes, spec.heads, spec.layers)

    size, values, kept = geometry.nbytes, 2 * spec.layers * spec.heads.width, bits(geometry.kept_blocks)
    fits = f"{geometry.pages * PAGE:,} tokens in {size / 2**20:,.0f} MiB"
    lines = [f"KV cache: {geometry.form}, {fits}, at {kept:.2f} bits a value"]
    if geometry.seals:
        lines[0] += f" (8 bits would hold {size // values:,}, and 4 bits {2 * size // values:,})"
        if geometry.copy_blocks:
            lines.append(
                f"Running requests add hot copies of {bits(geometry.hot_blocks):.2f} bits, "
                f"with which {geometry.hot_pages * PAGE:,} tokens fit"
            )
        lines.append(
            f"Scratch takes {geometry.side_bytes / 2**20:,.1f} MiB, and each running request's unfinished page "
            f"{geometry.tail_blocks * geometry.block_bytes / 2**20:,.1f} MiB"
        )
    return kept, lines


def _context(spec: ModelSpec, geometry: CacheLayout, wanted: int) -> str:
    line = f"Context: up to {geometry.max_length:,} tokens"
    if geometry.max_length < wanted:
        line += f", since {wanted:,} don't fit. Raise --kv-cache-memory-bytes for more"
    elif geometry.max_length == spec.window and spec.window < spec.max_positions:
        line += ", the model's sliding window, past which attention is not supported"
    if geometry.copy_blocks and geometry.hot_length < geometry.max_length:
        line += f". Past {geometry.hot_length:,}, a request attends to records, which is slow"
    return line


def describe(
    model: Model, config: EngineConfig, geometry: CacheLayout, bundle: Bundle | None, tiers: TierManager | None
) -> EngineInfo:
    spec = model.decoder.spec
    kind = f"{spec.family}, {spec.layers} layers, {str(spec.heads.dtype).removeprefix('torch.')}"
    if experts := spec.selector:
        kind += f", {experts.active} of {experts.experts} experts {'self-selected' if experts.by_norm else 'routed'}"
    bits, memory = _memory(spec, geometry)
    lines = [f"Model: {kind}", f"Kernels: {model.decoder.ops.description}", *memory]
    if tiers and tiers.host:
        lines.append(f"Records are also kept in up to {tiers.host.max_bytes / 2**20:,.0f} MiB of host memory")
    if tiers and tiers.disk:
        lines.append(f"Records are also kept in up to {config.cache_dir_bytes / 2**20:,.0f} MiB of {config.cache_dir}")
    losses = {path: bundle.losses[path] for path in PATHS[geometry.form] if path in bundle.losses} if bundle else {}
    lines += [f"Measured loss, {path}: {loss}" for path, loss in losses.items()]
    lines.append(_context(spec, geometry, longest_sequence(spec, config.max_model_len)))
    return EngineInfo(
        vocab_size=spec.vocab,
        max_model_len=geometry.max_length,
        eos_token_ids=model.eos_token_ids,
        cache_form=geometry.form,
        block_size=PAGE,
        num_blocks=geometry.pages,
        cache_bytes=geometry.nbytes,
        bits_per_value=bits,
        summary=tuple(lines),
        losses=tuple(PathLoss(path, loss.kl, loss.perplexity_rise, loss.context) for path, loss in losses.items()),
        hot_length=geometry.hot_length if geometry.copy_blocks else 0,
    )
