"""Builds the cache and its lower tiers from the engine's settings."""

import hashlib
from dataclasses import replace

from aquaserve.config.settings import DISK_CACHE_BYTES, EngineConfig
from aquaserve.kernels.backend import Backend
from aquaserve.kv_cache.budget import CacheRequirements, find_budget, plan_memory
from aquaserve.kv_cache.bundle import Bundle, bundle_digest
from aquaserve.kv_cache.cache import KVCache
from aquaserve.kv_cache.disk import DiskStore
from aquaserve.kv_cache.host import HostStore
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.kv_cache.tiers import TierManager
from aquaserve.models.spec import ModelSpec
from aquaserve.system.machine import available_memory

HOST_DEFAULT = 0.5  # of the memory available, on a GPU node
HOST_MOST = 0.8


class _Share:
    """One worker's part of a cache that is still to be sized."""

    def __init__(self, ops: Backend, spec: ModelSpec, mode: str, bundle: Bundle | None) -> None:
        self.ops, self.placement = ops, spec.place(mode, bundle, ops.peers.share)

    def budget(self, needs: CacheRequirements) -> int:
        return find_budget(self.ops.device, self.placement, needs)

    def allocate(self, layout: CacheLayout, tokens: int, seqs: int, via_records: bool) -> KVCache:
        return KVCache(self.ops, layout, self.placement, tokens, seqs, via_records)


def make_cache(
    ops: Backend,
    spec: ModelSpec,
    config: EngineConfig,
    bundle: Bundle | None,
    tokens: int,
    seqs: int,
    profiled: int = 0,
) -> KVCache:
    """Allocates each worker's cache, for steps of up to so many tokens and sequences, which need `profiled` bytes."""
    budget, spec = config.kv_cache_memory_bytes, spec.for_bundle(bundle, config.cache_mode)
    peers, length = ops.peers, spec.longest_sequence(config.max_model_len)
    limit = None if config.enable_prefix_caching else seqs
    holds_pages = ops.asynchronous and not config.via_records
    needs = CacheRequirements(
        budget, length, tokens, limit, config.gpu_memory_utilization, profiled, config.reserved_bytes, holds_pages
    )
    share = peers.make(_Share, ops, spec, config.cache_mode, bundle and replace(bundle, statistics=()))
    layout = plan_memory(ops, share.placement, needs, min(peers.ask(share.budget, needs)))
    return peers.make(share.allocate, layout, tokens, seqs, config.via_records)


def make_tiers(cache: KVCache, spec: ModelSpec, config: EngineConfig, bundle: Bundle | None) -> TierManager | None:
    """The lower tiers, if any. Only records are worth moving, and only a prefix index can find them again."""
    if not (bundle and cache.layout.page.record and config.enable_prefix_caching):
        return None
    device, available, wanted = cache.ops.device, available_memory(), config.kv_host_memory_bytes
    if wanted is None:
        wanted = 0 if device.type == "cpu" else int(HOST_DEFAULT * available)
    slot = sum(size for group in cache.placement.groups for size in group.record_sizes)
    host = HostStore(min(wanted, int(HOST_MOST * available)), slot) if wanted else None
    if not config.kv_cache_dir:
        return TierManager(cache, b"", host, None, config.max_num_seqs) if host else None
    disk = DiskStore(config.kv_cache_dir, config.kv_cache_dir_bytes or DISK_CACHE_BYTES, config.kv_cache_dir_max_age)
    namespace = disk_namespace(spec.for_bundle(bundle, config.cache_mode), bundle_digest(bundle))
    return TierManager(cache, namespace, host, disk, config.max_num_seqs)


def disk_namespace(spec: ModelSpec, bundle_identity: str) -> bytes:
    """A hash of all that a record depends on, beside its tokens and the salt.

    Stored pages are found by it, so it never changes: a new setting counts only when it is not at its default.
    """
    experts = spec.selector and (spec.selector.active, spec.selector.renormalize)
    words = [bundle_identity, spec.dtype, spec.layers[0].qk_norm, experts]
    for attention, _, unrotated in spec.cache_groups:
        numbers = attention.heads.scale, spec.eps, spec.embedding_scale, spec.residual_scale, *attention.frequencies
        words += (f"{number:.5g}" for number in numbers)
        words += sorted(unrotated)
        words += [f"softcap {attention.heads.softcap:.5g}"] if attention.heads.softcap else []
    words += [f"routed {spec.routed_scale:.5g}"] if spec.routed_scale != 1 else []
    return hashlib.sha256(" ".join(map(str, words)).encode()).digest()
