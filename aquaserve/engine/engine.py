"""The engine. A step is three calls: schedule, run, commit."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.model import Model, load_model, open_bundle
from aquaserve.engine.request import (
    EngineStats,
    FinishReason,
    InvalidRequest,
    Output,
    Request,
    SamplingParams,
    validate,
)
from aquaserve.engine.roster import Roster
from aquaserve.engine.runner import Result, Runner
from aquaserve.engine.scheduler import Plan, Scheduler
from aquaserve.engine.sequence import Sequence
from aquaserve.engine.startup import check_kernels, describe, longest_sequence
from aquaserve.engine.storage import holdings, make_cache, make_tiers
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.paging import PAGE

log = logging.getLogger("aquaserve")

STEP_TOKENS = {"cpu": 512, "cuda": 8192}  # by default. On a CPU more is no faster, and holds up running streams.
IDLE_SECONDS = 0.005  # the longest that a step waits for a lower tier
_OVERFLOW = "The model's activations are not finite. If it runs in float16, try --dtype bfloat16."


class Engine:
    def __init__(self, model: Model, config: EngineConfig, bundle: Bundle | None = None, *, warm: bool = False) -> None:
        """Engines may share a model. `warm` runs a request first, so that no user's waits for kernels to compile."""
        self.decoder = decoder = model.decoder
        tokens = config.max_num_batched_tokens or STEP_TOKENS[decoder.ops.device.type]
        length, seqs = longest_sequence(decoder.spec, config.max_model_len), min(config.max_num_seqs, tokens)
        cache = make_cache(decoder, config, bundle, length, tokens, seqs)
        tiers = make_tiers(cache, decoder.spec, config, bundle)
        self.info = describe(model, config, cache.geometry, bundle, tiers)
        self.runner = Runner(decoder, cache, tokens)
        if warm:
            self._warm(tokens)
        self.runner.tiers = tiers  # after warming, which must not touch them
        self.roster = Roster(cache.geometry, seqs, config.prefix_caching, tiers.fetch if tiers else None)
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

    def _warm(self, tokens: int) -> None:
        """Takes each path once. On rosters of its own, so that it leaves no trace."""
        geometry = self.runner.cache.geometry
        prompt = (0,) * max(1, min(5 * PAGE - 1, self.info.max_model_len - 3))
        params = SamplingParams(min(3, self.info.max_model_len - len(prompt)), top_p=0.9, ignore_eos=True)
        slow = geometry.copy_blocks and geometry.hot_length < geometry.max_length
        for limits in (geometry, replace(geometry, hot_length=0)) if slow else (geometry,):
            self.roster = Roster(limits, 1, caching=False)
            self.scheduler = Scheduler(self.roster, tokens)
            list(self.run([Request(0, prompt, params)]))
        if geometry.copy_blocks and geometry.hot_pages:
            any_one = Sequence(Request(0, prompt, params), frozenset())
            self.roster.pool.extend(any_one.lease, [], 1, hot=True)  # any bytes are a record
            self.runner.run(Plan(slow=False, rebuilds={any_one.lease.pages[0]: (0, any_one)}))
        for layer in self.decoder.expert_layers():
            layer.load.zero_()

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

    def step(self) -> list[Output]:
        """If the step fails, so do its requests. This raises only if the device no longer works at all."""
        plan = self.scheduler.schedule()
        try:
            return self._execute(plan)
        except Exception:
            log.exception("A step failed, and its requests with it.")
        failed = [sequence.id for sequence in plan.sequences()]
        for id in failed:
            self.abort(id)
        self.decoder.logits(self.decoder.embed(self.runner.ids[:1].zero_())).sum().item()
        return [Output(id, finish="error", error="The engine failed on this request.") for id in failed]

    def run(self, requests: Iterable[Request]) -> Iterator[Output]:
        """Runs these to their ends. Unlike `step`, it lets a failure through."""
        for request in requests:
            self.add(request)
        while self.busy:
            yield from self._execute(self.scheduler.schedule())

    def _execute(self, plan: Plan) -> list[Output]:
        tiers, start = self.runner.tiers, time.perf_counter()
        if tiers and not (plan.chunks or plan.rebuilds or plan.arrivals):
            tiers.wait(IDLE_SECONDS)
        with torch.no_grad(), self.decoder.ops.exclusive():
            results = list(zip(plan.chunks, self.runner.run(plan), strict=True))
            sound = replace(plan, chunks=[chunk for chunk, result in results if result.finite])
            for key, page in self.scheduler.commit(sound, time.perf_counter() - start):
                if tiers:
                    tiers.save(key, page)
        outputs = []
        for (sequence, _, completes), result in results:
            sequence.prompt_logprobs += result.prompt_logprobs
            if not result.finite:
                self.abort(sequence.id)
                outputs.append(Output(sequence.id, finish="error", error=_OVERFLOW))
            elif completes:
                outputs.append(self._advance(sequence, result))
        return outputs

    def _advance(self, sequence: Sequence, result: Result) -> Output:
        first = not sequence.generated
        scored = tuple(sequence.prompt_logprobs) if first and sequence.params.prompt_logprobs is not None else None
        finish: FinishReason | None = "length" if result.token is None else sequence.append(result.token)
        if finish:
            self.abort(sequence.id)
        cached = first * (sequence.cached or 0)
        return Output(sequence.id, result.token, result.logprob, scored, finish, cached_tokens=cached)

    def stats(self) -> EngineStats:
        roster, scheduler, loads = self.roster, self.scheduler, [layer.load for layer in self.decoder.expert_layers()]
        return EngineStats(
            running=len(roster.running),
            waiting=len(roster.waiting),
            cache_usage=1 - roster.pool.available / roster.geometry.blocks,
            holdings=holdings(roster, self.runner.tiers),
            preemptions=roster.preemptions,
            prefix_queries=scheduler.prefix_queries,
            prefix_hits=scheduler.prefix_hits,
            rebuilds=scheduler.rebuilds,
            expert_load=tuple(map(tuple, torch.stack(loads).tolist())) if loads else (),
        )
