"""Spends one byte budget on blocks, scratch and staging."""

from collections.abc import Sequence

import torch

from aquaserve.errors import UserError
from aquaserve.kernels.backend import Backend
from aquaserve.kernels.layout import Heads, LayerCode
from aquaserve.kv_cache.pages import Geometry
from aquaserve.machine import available_memory
from aquaserve.paging import PAGE, pages_for

CPU_DEFAULT = 4 << 30
GPU_RESERVE = 0.1  # the share of a GPU left for activations and logits
AMPLE_SCRATCH = 512  # pages. Rebuilding more in one step no longer hides the cost of reading the weights.


def record_block_bytes(heads: Heads, codes: Sequence[LayerCode]) -> int:
    """A block must also take one slab of a tail, or a sequence's sinks."""
    last = codes[-1].values
    return -(-max(last.offset + last.nbytes, heads.slab_bytes, len(codes) * heads.sink_bytes) // 256) * 256


def bits_per_value(block_bytes: int, heads: Heads, layers: int) -> float:
    return 8 * block_bytes / (PAGE * layers * 2 * heads.width)


def _room(device: torch.device) -> tuple[int, int]:
    """The most bytes that a cache could have, and how many it gets by default."""
    if device.type == "cpu":
        return available_memory(), min(CPU_DEFAULT, available_memory() // 2)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return free, free - max(int(GPU_RESERVE * total), 1 << 30)


def plan_memory(
    ops: Backend,
    heads: Heads,
    layers: int,
    codes: Sequence[LayerCode] | None,
    *,
    budget: int | None,
    max_length: int,
    max_seqs: int,
    step_tokens: int,
) -> Geometry:
    """If no sequence of `max_length` fits, the result has the longest that does."""
    most, default = _room(ops.device)
    if budget is not None and budget > most:
        raise UserError(f"--kv-cache-memory-bytes asks for {budget >> 20} MiB, but only {most >> 20} MiB are free.")
    total, longest, slabs = default if budget is None else budget, pages_for(max_length), layers * heads.kv
    if codes is None:
        block, tail, slot, staging = slabs * heads.slab_bytes, 0, 0, 0
    else:
        block, staging = record_block_bytes(heads, codes), step_tokens // PAGE
        tail, slot = -(-slabs // (block // heads.slab_bytes)), ops.scratch(1, heads, torch.device("meta")).nbytes
    fixed, staging_bytes = tail + bool(tail), staging * heads.kv * heads.slab_bytes

    spare = total - staging_bytes - fixed * block
    longest = min(longest, spare // (block + slot))
    if longest < 1:
        need = total - spare + block + slot
        raise UserError(
            f"The KV cache needs at least {need:,} bytes, and has {max(total, 0):,}. "
            + ("Free some memory." if budget is None else "Raise --kv-cache-memory-bytes.")
        )
    scratch = max(longest, min(AMPLE_SCRATCH, spare // 8 // slot, (spare - longest * block) // slot)) if slot else 0
    blocks = fixed + (spare - scratch * slot) // block
    if budget is None:  # no more than could ever be used
        blocks, scratch = min(blocks, max_seqs * (fixed + longest + 1)), min(scratch, max_seqs * longest)
    return Geometry(
        block, blocks, min(max_length, longest * PAGE), tail, scratch, staging, scratch * slot + staging_bytes
    )
