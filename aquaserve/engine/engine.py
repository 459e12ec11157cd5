"""The engine: a scheduler and a model runner, and the step that goes from one to the other and back.

On a GPU each step is launched before the results of the one before it are read, so the host's work overlaps the
device's. Its inputs are then the tokens that are still on the device, and only its draws wait for the host to have
seen them. A request that turns out to have ended has cost one row of one step. A step with drafts needs the tokens
before it, so it overlaps no other.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Self

import torch

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.info import CacheUsage, EngineStats, validate
from aquaserve.engine.speculation import Speculator, make_drafter
from aquaserve.engine.startup import check_kernels, describe
from aquaserve.engine.warmup import warm_up
from aquaserve.kernels.choose import gpu_bytes
from aquaserve.kernels.transfer import Download
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.model import Model, load_model, open_bundle
from aquaserve.scheduler.kv_cache_manager import KVCacheManager
from aquaserve.scheduler.scheduler import Scheduler
from aquaserve.scheduler.sequence import Sequence
from aquaserve.system.errors import InvalidRequest
from aquaserve.worker.cache_setup import make_cache, make_tiers
from aquaserve.worker.model_runner import ModelRunner
from aquaserve.worker.pending_step import PendingStep
from aquaserve.worker.plan import SchedulerOutput
from aquaserve.worker.profile import step_bytes
from aquaserve.worker.request import EngineOutput, Request

log = logging.getLogger("aquaserve")

IDLE_SECONDS = 0.005  # the longest that a step waits for a lower tier


def _tune(decoder: Decoder) -> None:
    decoder.ops.tune(decoder.products())


class Engine:
    """Turns requests into tokens, in the caller's thread. Several engines may share one model."""

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        bundle: Bundle | None = None,
        *,
        warm: bool = False,
        overlap: bool | None = None,
    ) -> None:
        """With no bundle the cache is exact. `warm` runs `warm_up` first. By default steps `overlap` only on a GPU."""
        self.model, self.decoder = model, model.decoder
        self.overlap = self.on_gpu if overlap is None else overlap
        self._pending: PendingStep | None = None
        self._loads: Download | None = None
        self._began, self._batch = 0.0, 0  # of the latest step: when, and with how many running
        tokens = config.step_tokens(gpu_bytes(self.decoder.ops.device))
        self._step_limits = tokens, min(config.max_num_seqs, tokens)
        self.speculator, self._draft_bytes = None, 0
        if config.speculative_config:
            drafter, self._draft_bytes = make_drafter(self.decoder, config, *self._step_limits)
            self.speculator = Speculator(config.speculative_config, drafter)
        self.scheduler = Scheduler(self._allocate(config, bundle, warm), *self._step_limits)

    def _allocate(self, config: EngineConfig, bundle: Bundle | None, warm: bool) -> KVCacheManager:
        """Makes the cache and the runner that uses it, and returns the cache's manager."""
        (tokens, seqs), peers = self._step_limits, self.decoder.ops.peers
        if config.kv_cache_memory_bytes:
            config = replace(config, kv_cache_memory_bytes=config.kv_cache_memory_bytes - self._draft_bytes)
        takes_the_rest = config.kv_cache_memory_bytes is None and self.decoder.ops.device.type == "cuda"
        if warm and not config.enforce_eager:  # it times graphs
            _tune(self.decoder)
            peers.ask(_tune, self.decoder)  # the others find the leader's tiles, so that all routers round alike
        profiled = step_bytes(self.model, tokens, seqs) if takes_the_rest else 0
        cache = make_cache(self.decoder.ops, self.decoder.spec, config, bundle, tokens, seqs, profiled)
        runner = peers.make(ModelRunner, self.model, cache, tokens, seqs)
        runner.tiers = make_tiers(cache, self.decoder.spec, config, bundle)
        decoding = warm_up(runner, seqs, config.enforce_eager) if warm else None
        self.runner, self.info = runner, describe(runner, config, bundle, decoding)
        return self._empty_cache(config.enable_prefix_caching)

    def _empty_cache(self, prefix_caching: bool) -> KVCacheManager:
        tiers = self.runner.tiers
        return KVCacheManager(self.runner.cache.layout, prefix_caching, bool(tiers), bool(tiers and tiers.host))

    @classmethod
    def load(cls, model: ModelConfig, config: EngineConfig) -> Self:
        """An engine that is ready to serve: on a GPU, its kernels are checked and compiled."""
        bundle = open_bundle(config.kv_bundle, model) if config.kv_bundle else None
        loaded = load_model(model)
        on_gpu = loaded.decoder.ops.device.type != "cpu"
        if on_gpu:
            check_kernels(loaded.decoder.ops, loaded.decoder.spec, bundle)
        return cls(loaded, config, bundle, warm=on_gpu)

    @property
    def on_gpu(self) -> bool:
        return self.decoder.ops.device.type != "cpu"

    @property
    def busy(self) -> bool:
        return self.scheduler.has_work

    def add(self, request: Request) -> None:
        validate(request.prompt, request.params, self.info)
        if self.scheduler.find(request.id):
            raise InvalidRequest(f"Request {request.id} is already in the engine.")
        self.scheduler.add(Sequence(request, self.info.eos_token_ids))

    def abort(self, id: int) -> None:
        self.scheduler.remove(id)

    def step(self) -> list[EngineOutput]:
        """Runs one step. If that fails, so do its requests: this raises only if a worker no longer works at all."""
        plan = self._schedule()
        outputs: list[EngineOutput] = []
        try:
            self._execute(plan, outputs)
            return outputs
        except Exception:
            log.exception("A step failed, and its requests with it.")
        failed, self._pending = self.scheduler.fail_open_steps(), None
        self.decoder.logits(self.decoder.final_gain[None]).sum().item()
        return outputs + [EngineOutput(id, finish="error", error="The engine failed on this request.") for id in failed]

    def finish_pending(self) -> list[EngineOutput]:
        """Runs one step without overlap, if that is what it takes to leave none open."""
        overlap, self.overlap = self.overlap, False
        outputs = self.step() if self._pending else []
        self.overlap = overlap
        return outputs

    def reset_prefix_cache(self, disk: bool) -> list[EngineOutput]:
        """Forgets every cached page, those on `disk` only if asked. Unfinished requests compute theirs again."""
        outputs, old = self.finish_pending(), self.scheduler.cache
        with self.decoder.ops.exclusive():
            self.runner.peers.run(self.runner.cache.settle)
        if self.runner.tiers:
            self.runner.tiers.clear(disk)
        empty = self._empty_cache(old.enable_prefix_caching)
        empty.num_rebuilds = old.num_rebuilds
        return outputs + self.scheduler.replace_cache(empty)

    def run(self, requests: Iterable[Request]) -> Iterator[EngineOutput]:
        """Runs these requests to their ends. Unlike `step`, it lets a failure through."""
        for request in requests:
            self.add(request)
        while self.busy:
            outputs: list[EngineOutput] = []
            self._execute(self._schedule(), outputs)
            yield from outputs

    def _schedule(self) -> SchedulerOutput:
        self._began, self._batch, drafts = time.perf_counter(), len(self.scheduler.running), {}
        if self.speculator and not self._pending:
            try:
                with torch.no_grad(), self.decoder.ops.exclusive():
                    drafts = self.speculator.propose(self.scheduler)
            except Exception:
                log.exception("Drafting failed, so the engine goes on without speculation.")
                self.speculator = None
        return self.scheduler.schedule(self.runner.tiers.finished_fetches() if self.runner.tiers else {}, drafts)

    def _execute(self, plan: SchedulerOutput, outputs: list[EngineOutput]) -> None:
        """Launches a plan, and adds to `outputs` as results are read, so that a failure loses none."""
        scheduler, tiers, speculator = self.scheduler, self.runner.tiers, self.speculator
        start, previous, self._pending = time.perf_counter(), self._pending, None
        with torch.no_grad(), self.decoder.ops.exclusive():
            step = self.runner.launch(plan, previous)
            scheduler.mark_launched(plan)
            if previous:
                results = previous.results()  # while this step's layers run. Its grammars need those tokens.
            self.runner.sample(step)
            if previous:
                outputs += scheduler.update(previous.plan, results)
            scheduler.postpone(plan, step.postponed)
            if self.overlap and step.allows_overlap and not (speculator and speculator.wants_next_step):
                self._pending = step
            elif speculator and step.drafted:
                speculator.count(scheduler, plan, results := self.runner.verify(step, step.results()))
                outputs += scheduler.update(plan, results)
            else:
                outputs += scheduler.update(plan, step.results())
        if tiers and not (previous or step.states or plan.cache_operations.rebuilds or plan.cache_operations.installs):
            tiers.wait(IDLE_SECONDS)
        scheduler.charge(plan, time.perf_counter() - start)
        if speculator:
            timed = bool(previous) == bool(self._pending)  # or it waited for two steps, or for none
            speculator.time(plan, self._batch, time.perf_counter() - self._began if timed else None)

    def stats(self) -> EngineStats:
        scheduler, manager = self.scheduler, self.scheduler.cache
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.deferred),
            deferred=len(scheduler.deferred),
            cache_usage=1 - manager.pool.available / manager.layout.blocks,
            holdings=self._holdings(),
            preemptions=scheduler.preemptions,
            prefix_queries=scheduler.prefix_queries,
            prefix_hits=scheduler.prefix_hits,
            rebuilds=manager.num_rebuilds,
            expert_load=self._expert_load(),
            speculation=self.speculator.counts if self.speculator else None,
        )

    def _holdings(self) -> tuple[CacheUsage, ...]:
        layout, pool, tiers = self.scheduler.cache.layout, self.scheduler.cache.pool, self.runner.tiers
        block = layout.block_bytes * self.runner.peers.workers
        kept = "record" if layout.page.record else "hot" if layout.seals else "exact"
        tails, found = [len(self.scheduler.running)] * len(layout.groups), []
        for form, part, counts in ((kept, "kept", pool.pages), ("hot", "copy", pool.copies), ("exact", "tail", tails)):
            if getattr(layout.page, part):
                counts = counts[: len(layout.groups)]
                blocks = sum(count * getattr(group, part) for count, group in zip(counts, layout.groups, strict=True))
                found.append(CacheUsage(form, "device", max(counts), blocks * block))
        if layout.state:
            states = pool.pages[-1] + len(self.scheduler.running)
            found.append(CacheUsage("state", "device", states, states * layout.state * block))
        stores = {"host": tiers.host, "disk": tiers.disk} if tiers else {}
        return (*found, *(CacheUsage("record", tier, *store.usage()) for tier, store in stores.items() if store))

    def _expert_load(self) -> tuple[tuple[int, ...], ...]:
        """Each expert's tokens. While a step is pending they are as of the last call, so as not to wait for it."""
        if not (loads := [layer.load for layer in self.decoder.expert_layers()]):
            return ()
        earlier, self._loads = self._loads, Download(torch.stack(loads))
        return tuple(map(tuple, (earlier if earlier and self._pending and self.busy else self._loads).wait()))
