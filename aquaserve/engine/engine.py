"""The engine. A step is three calls: schedule, run, commit."""

import logging
from collections.abc import Iterable, Iterator

import torch

from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.model import Model, load_model, open_bundle
from aquaserve.engine.request import (
    EngineInfo,
    EngineStats,
    FinishReason,
    InvalidRequest,
    Output,
    Request,
    SamplingParams,
    validate,
)
from aquaserve.engine.runner import Result, Runner
from aquaserve.engine.scheduler import Chunk, Scheduler
from aquaserve.engine.sequence import Sequence
from aquaserve.engine.startup import check_kernels, longest_sequence, summarize
from aquaserve.kv_cache.budget import bits_per_value, plan_memory
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.kv_cache.forms import ExactCache, RecordCache
from aquaserve.paging import PAGE

log = logging.getLogger("aquaserve")

STEP_TOKENS = {"cpu": 512, "cuda": 8192}  # by default. On a CPU more is no faster, and holds up running streams.


class Engine:
    def __init__(self, model: Model, config: EngineConfig, bundle: Bundle | None = None) -> None:
        """Engines may share a model. The cache's form is aqua with a bundle, and exact without."""
        self.decoder = decoder = model.decoder
        ops, spec = decoder.ops, decoder.spec
        tokens = config.max_num_batched_tokens or STEP_TOKENS[ops.device.type]
        length = longest_sequence(spec, config.max_model_len)
        geometry = plan_memory(
            ops,
            spec.heads,
            spec.layers,
            bundle.codes if bundle else None,
            budget=config.cache_bytes,
            max_length=length,
            max_seqs=config.max_num_seqs,
            step_tokens=tokens,
        )
        parts = ops, spec.heads, geometry, spec.rope(geometry.max_length, ops.device), tokens
        self.runner = Runner(decoder, RecordCache(*parts, bundle.codes) if bundle else ExactCache(*parts), tokens)
        self.scheduler = Scheduler(geometry, tokens, config.max_num_seqs)
        self.info = EngineInfo(
            vocab_size=spec.vocab,
            max_model_len=geometry.max_length,
            eos_token_ids=model.eos_token_ids,
            cache_form="aqua" if bundle else "exact",
            block_size=PAGE,
            num_blocks=geometry.pages,
            cache_bytes=geometry.nbytes,
            bits_per_value=bits_per_value(geometry.block_bytes, spec.heads, spec.layers),
            summary=summarize(decoder, geometry, bundle, length),
        )

    @classmethod
    def load(cls, model: ModelConfig, config: EngineConfig) -> "Engine":
        """An engine that is ready to serve: on a GPU, its kernels are checked and compiled."""
        bundle = open_bundle(config.bundle, model) if config.bundle else None
        loaded = load_model(model)
        ops = loaded.decoder.ops
        if ops.device.type != "cpu":
            check_kernels(ops, loaded.decoder.spec, bundle)
        engine = cls(loaded, config, bundle)
        engine._warm(1 if ops.device.type == "cpu" else 5 * PAGE - 1)
        return engine

    def _warm(self, tokens: int) -> None:
        prompt = (0,) * max(1, min(tokens, self.info.max_model_len - 3))
        params = SamplingParams(min(3, self.info.max_model_len - len(prompt)), top_p=0.9, ignore_eos=True)
        self.add(Request(0, prompt, params))
        while self.busy:
            self._step(self.scheduler.schedule())
        for layer in self.decoder.expert_layers():
            layer.load.zero_()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        validate(request.prompt, request.params, self.info)
        if request.id in self.scheduler.running or request.id in self.scheduler.waiting:
            raise InvalidRequest(f"Request {request.id} is already in the engine.")
        self.scheduler.add(Sequence(request, self.info.eos_token_ids))

    def abort(self, id: int) -> None:
        self.scheduler.remove(id)

    def step(self) -> list[Output]:
        """If the step fails, so do its requests. This raises only if the device no longer works at all."""
        plan = self.scheduler.schedule()
        try:
            return self._step(plan) if plan else []
        except Exception:
            log.exception("A step failed, and its %d requests with it.", len(plan))
        for chunk in plan:
            self.abort(chunk.sequence.id)
        self.decoder.logits(self.decoder.embed(self.runner.ids[:1].zero_())).sum().item()
        return [Output(chunk.sequence.id, finish="error", error="The engine failed on this request.") for chunk in plan]

    def run(self, requests: Iterable[Request]) -> Iterator[Output]:
        """Runs these to their ends. Unlike `step`, it lets a failure through."""
        for request in requests:
            self.add(request)
        while self.busy:
            yield from self._step(self.scheduler.schedule())

    def _step(self, plan: tuple[Chunk, ...]) -> list[Output]:
        with torch.no_grad(), self.decoder.ops.exclusive():
            results = self.runner.run(plan)
        self.scheduler.commit(plan)
        outputs = []
        for chunk, result in zip(plan, results, strict=True):
            chunk.sequence.prompt_logprobs += result.prompt_logprobs
            if chunk.completes:
                outputs.append(self._advance(chunk.sequence, result))
        return outputs

    def _advance(self, sequence: Sequence, result: Result) -> Output:
        first = sequence.params.prompt_logprobs is not None and not sequence.generated
        prompt_logprobs = tuple(sequence.prompt_logprobs) if first else None
        finish: FinishReason | None = "length"
        if result.token is not None:
            finish = sequence.append(result.token)
        elif sequence.params.max_tokens:
            self.abort(sequence.id)
            error = "The model's logits are not finite. If it runs in float16, try --dtype bfloat16."
            return Output(sequence.id, finish="error", error=error)
        if finish:
            self.abort(sequence.id)
        return Output(sequence.id, result.token, result.logprob, prompt_logprobs, finish)

    def stats(self) -> EngineStats:
        scheduler, loads = self.scheduler, [layer.load for layer in self.decoder.expert_layers()]
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_usage=1 - len(scheduler.pool) / scheduler.geometry.blocks,
            preemptions=scheduler.preemptions,
            expert_load=tuple(map(tuple, torch.stack(loads).tolist())) if loads else (),
        )
