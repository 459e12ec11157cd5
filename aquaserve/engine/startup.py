"""What the engine checks before it reports ready, and what it tells the operator."""

from aquaserve.errors import UserError
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.check.cache import Case, check_exact, check_records
from aquaserve.kernels.check.dense import check_dense
from aquaserve.kernels.check.experts import ExpertCase, check_experts
from aquaserve.kv_cache.budget import bits_per_value
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.kv_cache.pages import Geometry
from aquaserve.models.decoder import Decoder
from aquaserve.models.spec import Spec
from aquaserve.paging import PAGE


def longest_sequence(spec: Spec, asked: int | None) -> int:
    if asked is None or asked <= spec.max_length:
        return asked or spec.max_length
    if asked <= spec.max_positions:
        raise UserError(
            f"Sliding-window attention is not supported, so --max-model-len can't pass the window, {spec.window}."
        )
    raise UserError(f"--max-model-len is {asked}, but this model has only {spec.max_positions} positions.")


def check_kernels(ops: Backend, spec: Spec, bundle: Bundle | None) -> None:
    """Holds the kernels to the reference, on this device and at this model's shapes."""
    findings = check_dense(ops, spec.heads.dtype) + check_exact(ops, Case(spec.heads))
    if bundle:
        findings += check_records(ops, Case(spec.heads, group=bundle.codes[0].keys.grids.shape[1]))
    if spec.selector:
        findings += check_experts(ops, ExpertCase(spec.selector, spec.heads.dtype))
    if failed := [f"{f.kernel} (error {f.error:.3g}, limit {f.limit:.3g})" for f in findings if not f.passed]:
        raise UserError(
            f"These kernels give wrong results on this device: {'; '.join(failed)}. "
            "Please report it. `--kernels reference` serves without them, slowly."
        )


def summarize(decoder: Decoder, geometry: Geometry, bundle: Bundle | None, wanted_length: int) -> tuple[str, ...]:
    spec, mib = decoder.spec, 2**20
    model = f"{spec.family}, {spec.layers} layers, {str(spec.heads.dtype).removeprefix('torch.')}"
    if experts := spec.selector:
        model += f", {experts.active} of {experts.experts} experts {'self-selected' if experts.by_norm else 'routed'}"
    bits, values = bits_per_value(geometry.block_bytes, spec.heads, spec.layers), 2 * spec.layers * spec.heads.width
    form = f"aqua ({bundle.method})" if bundle else "exact"
    lines = [f"Model: {model}", f"Kernels: {decoder.ops.description}"]
    size = geometry.nbytes
    lines.append(
        f"KV cache: {form}, {bits:.2f} bits a value, {geometry.pages * PAGE:,} tokens in {size / mib:,.0f} MiB"
    )
    if bundle:
        lines[-1] += f" (at 8 bits {size // values:,} would fit, and at 4 bits {2 * size // values:,})"
        lines.append(
            f"Of that, scratch takes {geometry.side_bytes / mib:,.1f} MiB, and each running request after the first "
            f"takes the room of {geometry.fixed_blocks * PAGE:,} tokens for its unfinished page"
        )
        if loss := bundle.losses.get("aqua"):
            lines.append(f"Measured loss: {loss}")
    context = f"Context: up to {geometry.max_length:,} tokens"
    if geometry.max_length < wanted_length:
        context += f", since {wanted_length:,} don't fit. Raise --kv-cache-memory-bytes for more"
    elif geometry.max_length == spec.window and spec.window < spec.max_positions:
        context += ", the model's sliding window, past which attention is not supported"
    return (*lines, context)
