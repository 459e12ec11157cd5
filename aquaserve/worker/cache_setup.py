"""Builds the cache and its lower tiers from the engine's settings."""

import hashlib

from aquaserve.engine.config import EngineConfig
from aquaserve.kv_cache.budget import CacheRequirements, find_budget, plan_memory
from aquaserve.kv_cache.bundle import Bundle, identity
from aquaserve.kv_cache.cache import Cache, ExactCache
from aquaserve.kv_cache.disk import DiskStore
from aquaserve.kv_cache.host import HostStore
from aquaserve.kv_cache.placement import place
from aquaserve.kv_cache.sealed import SealedCache
from aquaserve.kv_cache.tiers import TierManager
from aquaserve.models.decoder import Decoder
from aquaserve.models.spec import ModelSpec
from aquaserve.scheduler.kv_cache_manager import KVCacheManager
from aquaserve.system.machine import available_memory
from aquaserve.worker.profile import step_bytes
from aquaserve.worker.request import CacheUsage

HOST_DEFAULT = 0.5  # of the memory available, on a GPU node
HOST_MOST = 0.8


def make_cache(
    decoder: Decoder, config: EngineConfig, bundle: Bundle | None, length: int, tokens: int, seqs: int
) -> Cache:
    ops, spec, form = decoder.ops, decoder.spec, config.form if bundle else "exact"
    placement = place(form, spec.heads, spec.layers, bundle)
    profiled = step_bytes(decoder, tokens, seqs) if config.cache_bytes is None and ops.device.type == "cuda" else 0
    limit = None if config.prefix_caching else seqs
    demand = CacheRequirements(config.cache_bytes, length, tokens, limit, config.gpu_memory_utilization, profiled)
    total = find_budget(ops.device, placement, demand)
    geometry = plan_memory(form, ops, spec.heads, spec.layers, placement, demand, total)
    parts = ops, spec.heads, geometry, spec.rope(geometry.max_length, ops.device), tokens, seqs
    if form == "exact":
        return ExactCache(*parts)
    return SealedCache(*parts, placement=placement, via_records=config.via_records)


def make_tiers(cache: Cache, spec: ModelSpec, config: EngineConfig, bundle: Bundle | None) -> TierManager | None:
    """Only records are worth moving, and only a prefix index can find them again."""
    if not (bundle and isinstance(cache, SealedCache) and cache.codes and config.prefix_caching):
        return None
    device, available = cache.ops.device, available_memory()
    wanted = (device.type != "cpu") * int(HOST_DEFAULT * available) if config.host_bytes is None else config.host_bytes
    host = HostStore(min(wanted, int(HOST_MOST * available)), cache.stored_sizes()[0], device) if wanted else None
    if not config.cache_dir:
        return TierManager(cache, b"", host, None) if host else None
    disk = DiskStore(config.cache_dir, config.cache_dir_bytes)
    return TierManager(cache, disk_namespace(spec, identity(bundle)), host, disk)


def disk_namespace(spec: ModelSpec, bundle_identity: str) -> bytes:
    """Stored pages are found by this, so it never changes: a new setting counts only when not at its default."""
    numbers = spec.heads.scale, spec.eps, spec.embedding_scale, spec.residual_scale, *spec.frequencies
    experts = spec.selector and (spec.selector.active, spec.selector.renormalize)
    words = bundle_identity, spec.heads.dtype, spec.qk_norm, experts, *(f"{number:.5g}" for number in numbers)
    return hashlib.sha256(" ".join(map(str, words)).encode()).digest()


def holdings(roster: KVCacheManager, tiers: TierManager | None) -> tuple[CacheUsage, ...]:
    geometry, pool = roster.geometry, roster.pool
    found = {
        "record" if geometry.record_blocks else "hot" if geometry.seals else "exact": (pool.pages, geometry.kept_blocks)
    }
    if geometry.copy_blocks:
        found["hot"] = pool.copies, geometry.copy_blocks
    if geometry.seals:
        found["exact"] = len(roster.running), geometry.tail_blocks
    device = [CacheUsage(form, "device", n, n * blocks * geometry.block_bytes) for form, (n, blocks) in found.items()]
    stores = {"host": tiers.host, "disk": tiers.disk} if tiers else {}
    return (*device, *(CacheUsage("record", tier, *store.usage()) for tier, store in stores.items() if store))
