"""The engine. A step is scheduled, launched and landed.

On a GPU each step is launched before the one before it lands, so the host's work overlaps the device's. Its inputs are
then the tokens that are still on the device. A request that turns out to have ended has cost one row of one step.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from aquaserve.config.paging import PAGE
from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.startup import check_kernels, describe, longest_sequence
from aquaserve.kernels.optional import Capturing
from aquaserve.kernels.transfer import Download
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.kv_cache.layout import CacheLayout
from aquaserve.models.loading.model import Model, load_model, open_bundle
from aquaserve.scheduler.kv_cache_manager import KVCacheManager
from aquaserve.scheduler.scheduler import Plan, Scheduler
from aquaserve.scheduler.sequence import Sequence
from aquaserve.worker.cache_setup import holdings, make_cache, make_tiers
from aquaserve.worker.graphs import DecodeGraphs, longest_decode, trial
from aquaserve.worker.model_runner import ModelRunner
from aquaserve.worker.pending_step import PendingStep, Result
from aquaserve.worker.request import (
    EngineOutput,
    EngineStats,
    FinishReason,
    InvalidRequest,
    Request,
    SamplingParams,
    validate,
)

log = logging.getLogger("aquaserve")

IDLE_SECONDS = 0.005  # the longest that a step waits for a lower tier
_OVERFLOW = "The model's activations are not finite. If it runs in float16, try --dtype bfloat16."


class Engine:
    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        bundle: Bundle | None = None,
        *,
        warm: bool = False,
        overlap: bool | None = None,
    ) -> None:
        """Engines may share a model. `warm` runs requests first, so that no user's waits for kernels to compile, and
        captures graphs if the back end can. By default steps `overlap` only on a GPU."""
        self.decoder = decoder = model.decoder
        tokens = config.step_tokens(decoder.ops.device.type)
        length, seqs = longest_sequence(decoder.spec, config.max_model_len), min(config.max_num_seqs, tokens)
        cache = make_cache(decoder, config, bundle, length, tokens, seqs)
        tiers = make_tiers(cache, decoder.spec, config, bundle)
        self.info = describe(model, config, cache.geometry, bundle, tiers)
        overlap = decoder.ops.device.type != "cpu" if overlap is None else overlap
        self.runner = ModelRunner(decoder, cache, tokens, overlap=overlap)
        self._flight: PendingStep | None = None  # launched, and not landed
        self._loads: Download | None = None
        if warm:
            self._warm()
            if isinstance(decoder.ops, Capturing):
                how = "launched eagerly" if config.enforce_eager else self._capture(decoder.ops, seqs)
                self.info = replace(self.info, summary=(*self.info.summary, f"Decode steps: {how}"))
            for layer in decoder.expert_layers():
                layer.load.zero_()
        self.runner.tiers = tiers  # after warming, which must not touch them
        self.roster = KVCacheManager(cache.geometry, seqs, config.prefix_caching, tiers.fetch if tiers else None)
        self.scheduler = Scheduler(self.roster, tokens)

    @classmethod
    def load(cls, model: ModelConfig, config: EngineConfig) -> "Engine":
        """An engine that is ready to serve: on a GPU, its kernels are checked and compiled."""
        bundle = open_bundle(config.bundle, model) if config.bundle else None
        loaded = load_model(model)
        on_gpu = loaded.decoder.ops.device.type != "cpu"
        if on_gpu:
            check_kernels(loaded.decoder.ops, loaded.decoder.spec, bundle)
        return cls(loaded, config, bundle, warm=on_gpu)

    def _rehearse(self, geometry: CacheLayout, requests: list[Request]) -> None:
        """On a roster of its own, so that it leaves no trace."""
        self.roster = KVCacheManager(geometry, len(requests), caching=False)
        self.scheduler = Scheduler(self.roster, len(self.runner.ids))
        try:
            list(self.run(requests))
        finally:
            self._flight = None

    def _long_request(self, longest: int) -> Request:
        """Its decode fills a page, and then has enough of them for attention to be split."""
        prompt = tuple(i % self.info.vocab_size for i in range(max(1, min(5 * PAGE - 1, longest - 3))))
        return Request(0, prompt, SamplingParams(min(3, longest - len(prompt)), top_p=0.9, ignore_eos=True))

    def _warm(self) -> None:
        """Takes each path once."""
        geometry, request = self.runner.cache.geometry, self._long_request(self.info.max_model_len)
        slow = geometry.copy_blocks and geometry.hot_length < geometry.max_length
        for limits in (geometry, replace(geometry, hot_length=0)) if slow else (geometry,):
            self._rehearse(limits, [request])
        if geometry.copy_blocks and geometry.hot_pages:
            any_one = Sequence(request, frozenset())
            self.roster.pool.extend(any_one.lease, [], 1, hot=True)  # any bytes are a record
            self.runner.launch(Plan(slow=False, rebuilds={any_one.lease.pages[0]: (0, any_one)}))

    def _capture(self, ops: Capturing, seqs: int) -> str:
        """Captures decode steps and holds them to eager ones. Returns what to tell the operator."""
        runner, geometry = self.runner, self.runner.cache.geometry
        if not (longest := longest_decode(geometry)):
            return "launched eagerly, since they attend to records"
        try:
            runner.graphs = graphs = DecodeGraphs(ops, runner.forward, runner.cache, seqs)
            graphs.checking = True
            self._rehearse(geometry, [self._long_request(longest)])
            self._rehearse(geometry, trial(graphs.sizes, self.info.vocab_size, longest))
            graphs.checking = False
        except Exception as error:
            runner.graphs = None
            log.warning(
                "CUDA graphs failed their check, so steps are launched eagerly, which is slower for small batches. "
                "Please report it. --enforce-eager skips the attempt.",
                exc_info=True,
            )
            return f"launched eagerly, since CUDA graphs failed their check ({type(error).__name__})"
        return f"{len(graphs.sizes)} CUDA graphs, for batches of up to {graphs.sizes[-1]}"

    @property
    def busy(self) -> bool:
        return bool(self.roster.running or self.roster.waiting)

    def add(self, request: Request) -> None:
        validate(request.prompt, request.params, self.info)
        if request.id in self.roster.running or request.id in self.roster.waiting:
            raise InvalidRequest(f"Request {request.id} is already in the engine.")
        self.roster.add(Sequence(request, self.info.eos_token_ids))

    def abort(self, id: int) -> None:
        if (sequence := self.roster.remove(id)) and self.runner.tiers:
            self.runner.tiers.touch([sequence.key(page) for page in range(sequence.computed // PAGE)])

    def step(self) -> list[EngineOutput]:
        """If the step fails, so do its requests. This raises only if the device no longer works at all."""
        plan, before = self.scheduler.schedule(), self._flight
        outputs: list[EngineOutput] = []
        try:
            self._execute(plan, outputs)
            return outputs
        except Exception:
            log.exception("A step failed, and its requests with it.")
        plans = (plan, before.plan) if before else (plan,)
        failed = {sequence.id for p in plans for sequence in p.sequences() if self.roster.holds(sequence)}
        for id in failed:
            self.abort(id)
        self.roster.sealed.clear()
        self.decoder.logits(self.decoder.embed(self.runner.ids[:1].zero_())).sum().item()
        return outputs + [EngineOutput(id, finish="error", error="The engine failed on this request.") for id in failed]

    def run(self, requests: Iterable[Request]) -> Iterator[EngineOutput]:
        """Runs these to their ends. Unlike `step`, it lets a failure through."""
        for request in requests:
            self.add(request)
        while self.busy:
            outputs: list[EngineOutput] = []
            self._execute(self.scheduler.schedule(), outputs)
            yield from outputs

    def _execute(self, plan: Plan, outputs: list[EngineOutput]) -> None:
        """Adds to `outputs`, so that those before a failure are not lost."""
        tiers, start, before, self._flight = self.runner.tiers, time.perf_counter(), self._flight, None
        if tiers and not (before or plan.chunks or plan.rebuilds or plan.arrivals):
            tiers.wait(IDLE_SECONDS)
        with torch.no_grad(), self.decoder.ops.exclusive():
            flight = self.runner.launch(plan, before)
            self.scheduler.commit(plan)
            if before:
                self._land(before, outputs)
            if self.runner.overlap and flight.can_wait:
                self._flight = flight
            else:
                self._land(flight, outputs)
        self.scheduler.charge(plan, time.perf_counter() - start)

    def _land(self, flight: PendingStep, outputs: list[EngineOutput]) -> None:
        results = zip(flight.plan.chunks, flight.results(), strict=True)
        sound = []
        for (sequence, _, completes), result in results:
            if not self.roster.holds(sequence):  # it ended while this was in flight
                continue
            if result.finite:
                sequence.prompt_logprobs += result.prompt_logprobs
                sound += [(sequence, result)] * completes
            else:
                self.abort(sequence.id)
                outputs.append(EngineOutput(sequence.id, finish="error", error=_OVERFLOW))
        for key, page in self.scheduler.publish(flight.plan):
            if self.runner.tiers:
                self.runner.tiers.save(key, page)
        for sequence, result in sound:
            outputs.append(self._advance(sequence, result))

    def _advance(self, sequence: Sequence, result: Result) -> EngineOutput:
        first = not sequence.generated
        scored = tuple(sequence.prompt_logprobs) if first and sequence.params.prompt_logprobs is not None else None
        finish: FinishReason | None = "length" if result.token is None else sequence.append(result.token)
        if finish:
            self.abort(sequence.id)
        cached = first * (sequence.cached or 0)
        return EngineOutput(sequence.id, result.token, result.logprob, scored, finish, cached_tokens=cached)

    def _expert_load(self) -> tuple[tuple[int, ...], ...]:
        """While a step is in flight, as of the last call, since the present counts would mean waiting for it."""
        if not (loads := [layer.load for layer in self.decoder.expert_layers()]):
            return ()
        earlier, self._loads = self._loads, Download(torch.stack(loads))
        return tuple(map(tuple, (earlier if earlier and self._flight and self.busy else self._loads).wait()))

    def stats(self) -> EngineStats:
        roster, scheduler = self.roster, self.scheduler
        return EngineStats(
            running=len(roster.running),
            waiting=len(roster.waiting),
            cache_usage=1 - roster.pool.available / roster.geometry.blocks,
            holdings=holdings(roster, self.runner.tiers),
            preemptions=roster.preemptions,
            prefix_queries=scheduler.prefix_queries,
            prefix_hits=scheduler.prefix_hits,
            rebuilds=scheduler.rebuilds,
            expert_load=self._expert_load(),
        )
