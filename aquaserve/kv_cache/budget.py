"""Finds one byte budget, and spends it on blocks, scratch and staging."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, replace

import torch

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.kernels.backend import Backend
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.placement import Placement
from aquaserve.kv_cache.striped import coding_bytes
from aquaserve.system.errors import UserError
from aquaserve.system.machine import available_memory, default_cache_bytes

log = logging.getLogger("aquaserve")

GPU_RESERVE = 1 << 30  # for what a profile misses: the CUDA context, kernels, graphs, tables and split attention
AMPLE_SCRATCH = 512  # pages. Rebuilding more in one step no longer hides the cost of reading the weights.
HELD_SHARE = 0.04  # of the budget, at most, for pages that wait to be encoded
MOST_HELD = 32


@dataclass(frozen=True)
class CacheRequirements:
    """What the cache is sized for."""

    budget: int | None  # bytes, or None for what the machine can spare
    max_length: int
    step_tokens: int
    sequences: int | None  # the most that could be cached at once, if there is a limit
    utilization: float = 1.0  # with no budget on a GPU: the share of its memory that this process may have in all
    step_bytes: int = 0  # and how much of that a step needs
    reserved: int = 0  # with no budget: bytes to leave for another process
    holds_pages: bool = False  # records are encoded beside the steps


def _room(device: torch.device, placement: Placement, needs: CacheRequirements, unloaded: int) -> tuple[int, int]:
    """The most bytes that a worker's cache could have once its codes are loaded, and how many it gets by default."""
    code_bytes, workers = placement.code_bytes, placement.share.workers
    if device.type == "cpu":
        free = max(available_memory() - workers * (unloaded + 2 * code_bytes), 0)  # the codes in fp32
        return free // workers, default_cache_bytes(max(free - needs.reserved, 0)) // workers
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share = min(needs.utilization, torch.cuda.get_per_process_memory_fraction(device))  # calibration sets that
    allowed = int(share * total) - torch.cuda.memory_reserved(device)
    if needs.budget is None and allowed - GPU_RESERVE > free:
        log.warning(
            "Other processes hold much of the GPU, so this one gets %d MiB less than --gpu-memory-utilization allows.",
            (allowed - free) >> 20,
        )
    coming = unloaded + code_bytes
    return max(free - coming, 0), min(allowed, free) - coming - needs.step_bytes - needs.reserved - GPU_RESERVE


def find_budget(device: torch.device, placement: Placement, needs: CacheRequirements, unloaded: int = 0) -> int:
    """One worker's bytes of cache on this machine. `unloaded` are those of its weights that are not in memory yet."""
    (most, default), budget = _room(device, placement, needs, unloaded), needs.budget
    if budget is not None and budget > most:
        raise UserError(f"--kv-cache-memory-bytes asks for {budget >> 20} MiB, but only {most >> 20} MiB are free.")
    return default if budget is None else budget


def plan_memory(ops: Backend, placement: Placement, needs: CacheRequirements, total: int) -> CacheLayout:
    """Divides a worker's `total` bytes. If no sequence of the length wanted fits, it plans the longest that does."""

    def coding(taken: int) -> int:
        """What several workers need to code records, in the plan that has so many bytes less."""
        layout = _divide(ops, placement, needs, total, taken)
        return sum(coding_bytes(ops, layout, one, placement.share.workers) for one in placement.groups)

    def suffices(taken: int) -> bool:
        try:
            return coding(taken) <= taken
        except UserError:  # nothing fits, which the plan below will say
            return True

    taken = bisect_left(range(coding(0)), True, key=suffices)
    return replace(_divide(ops, placement, needs, total, taken), coding_bytes=taken)


def _divide(ops: Backend, placement: Placement, needs: CacheRequirements, total: int, taken: int) -> CacheLayout:
    budget, longest, block = needs.budget, pages_for(needs.max_length), placement.block_bytes
    page_blocks, shapes = zip(*((one.blocks, one.group.attention.heads) for one in placement.groups), strict=True)
    windows = tuple(heads.window if heads.window < needs.max_length else 0 for heads in shapes)
    shape = CacheLayout(placement.mode, block, 0, 0, page_blocks, recent=placement.recent, state=placement.state_blocks)
    if any(windows):  # a step may be planned while the one before it runs
        shape = replace(shape, windows=windows, lookahead=2 * pages_for(needs.step_tokens))
    page = shape.page
    staging = max(1, min(needs.step_tokens // PAGE, longest * (needs.sequences or 1 << 20))) if shape.seals else 0
    slot = sum(ops.scratch(1, heads, torch.device("meta")).nbytes for heads in shapes) if page.record else 0
    kept, staging_bytes = page.kept * block, staging * sum(heads.kv * heads.slab_bytes for heads in shapes)
    spare = total - taken - staging_bytes - shape.reserved * block
    if needs.holds_pages and page.hot:
        most = min(MOST_HELD, 2 * (needs.sequences or MOST_HELD))
        shape = replace(shape, held_pages=min(most, int(HELD_SHARE * max(total, 0)) // (page.tail * block)))
    holding = shape.held_pages * page.tail * block + shape.encoding_batch * slot

    if page.copy and staging * slot + holding + shape.blocks_for(longest, "running") * block <= spare:
        scratch = own = staging  # every sequence can be hot, so none ever attends to records
    else:
        longest = shape.longest_within(longest, spare, "kept", slot)
        own = min(staging, longest) if slot else 0
        longest = shape.longest_within(longest, spare - holding - own * slot, "kept")
        if len(shapes) > 1:  # whose scratch can't lie over the held pages
            longest = shape.longest_within(longest, spare - holding, "kept", slot)
        if longest < 1:
            on_cpu = ops.device.type == "cpu"
            advice = "Free some memory." if on_cpu else "Raise --gpu-memory-utilization, or free some memory."
            raise UserError(
                f"The KV cache needs at least {total - spare + holding + kept + slot:,} bytes, and has "
                f"{max(total, 0):,}. " + (advice if budget is None else "Raise --kv-cache-memory-bytes.")
            )
        left = spare - shape.blocks_for(longest, "kept") * block
        ample = min(AMPLE_SCRATCH, spare // 8 // slot, left // slot) if slot and not page.hot else 0
        scratch = max(longest, ample) if slot else 0
    scratch = max(scratch, own + shape.encoding_batch)
    if budget is None and needs.sequences:  # no more than could ever be used
        scratch = min(scratch, needs.sequences * longest + shape.encoding_batch)
    if not page.copy or len(shapes) > 1:
        own = scratch - shape.encoding_batch
    beyond = max(scratch * slot - holding - own * slot, 0)  # what attending to records needs, and no other step does
    side = own * slot + holding + beyond % block
    blocks = shape.reserved + (spare - side) // block
    if budget is None and needs.sequences:
        each = page.fixed + shape.state + shape.blocks_for(longest, "running") + page.running
        blocks = min(blocks, needs.sequences * each + shape.state + beyond // block)
    hot_pages = shape.longest_within(longest, (blocks - shape.reserved) * block, "running") if page.hot else 0
    return replace(
        shape,
        blocks=blocks,
        max_length=min(needs.max_length, longest * PAGE),
        hot_length=min(needs.max_length, hot_pages * PAGE),
        scratch_pages=scratch,
        staging_pages=staging,
        side_bytes=side + staging_bytes,
        shared_slots=scratch - own,
        shared_blocks=beyond // block,
    )
