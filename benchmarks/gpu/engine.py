"""Holds the engine on Triton's kernels to the engine on the reference's, and times it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.check.result import relative_error, rounding_limit
from aquaserve.models.loading.model import load_model, open_bundle
from aquaserve.worker.request import Request, SamplingParams
from gpu.scale import BF16, Scale
from gpu.table import Row
from gpu.timer import without_waiting

ROUNDING = 4 * rounding_limit(BF16)  # what a few layers gather
EXCESS_LOSS = 0.1  # one flipped code changes its token's later ones, so two back ends agree only in how much they lose


def _requests(prompts: Sequence[Sequence[int]], new_tokens: int, hidden_states: bool = False) -> list[Request]:
    params = SamplingParams(new_tokens, temperature=0, ignore_eos=True, hidden_states=hidden_states)
    return [Request(i, tuple(prompt), params) for i, prompt in enumerate(prompts)]


def _run(engine: Engine, prompts: list[list[int]], new_tokens: int) -> tuple[list[list[int]], Tensor]:
    """The tokens that went through the model, and the last residual stream at each, sequence after sequence."""
    texts, states = [list(prompt) for prompt in prompts], [list[Tensor]() for _ in prompts]
    for output in engine.run(_requests(prompts, new_tokens, hidden_states=True)):
        if output.error:
            raise RuntimeError(output.error)
        states[output.id] += output.hidden_states
        if output.token is not None and not output.finish:
            texts[output.id].append(output.token)
    return texts, torch.cat([part for own in states for part in own])


def _check(scale: Scale, engine: Engine, model: ModelConfig, bundle: Path | None) -> Iterator[Row]:
    prompts = [torch.randint(scale.shape.vocab, (length,)).tolist() for length in scale.prompts]
    texts, got = _run(engine, prompts, scale.new_tokens)
    reference = load_model(replace(model, kernels="reference"))
    config = EngineConfig(kv_cache=engine.info.cache_mode, max_model_len=max(map(len, texts)), max_num_seqs=len(texts))
    exact = _run(Engine(reference, config), texts, 0)[1]
    coded = _run(Engine(reference, config, open_bundle(bundle, model)), texts, 0)[1] if bundle else exact

    position = torch.cat([torch.arange(len(text)) for text in texts])
    decoded = torch.cat([torch.arange(len(text)) >= len(prompt) for text, prompt in zip(texts, prompts, strict=True)])
    parts = {
        "first page": position < PAGE,
        "prefill": (position >= PAGE) & ~decoded,
        "decode": (position >= PAGE) & decoded,
    }
    for name, rows in parts.items():
        error, loss = (relative_error(x[rows], exact[rows]) for x in (got, coded))
        limit = (ROUNDING**2 + ((1 + EXCESS_LOSS) * loss) ** 2) ** 0.5
        note = f"the reference's kernels lose {loss:.3g}" if bundle else ""
        yield Row(f"engine, {engine.info.cache_mode}: {name}", error, limit, note=note)


def _time(scale: Scale, engine: Engine, sequences: int, context: int) -> Iterator[Row]:
    """The host is one step ahead of the device at most, so its clock covers the device's work."""
    name = f"engine, {engine.info.cache_mode}, {scale.depths[1]} layers, {sequences} × {context} tokens"
    most = min(scale.positions - context, PAGE)
    for request in _requests(torch.randint(scale.shape.vocab, (sequences, context)).tolist(), most):
        engine.add(request)

    def step() -> set[int]:
        outputs = engine.step()
        if errors := [output.error for output in outputs if output.error]:
            raise RuntimeError(errors[0])
        return {output.id for output in outputs}

    began, started = time.perf_counter(), set[int]()
    while len(started) < sequences:
        started |= step()
    seconds = time.perf_counter() - began
    yield Row(f"{name}: prefill", seconds=seconds, note=f"{sequences * context / seconds:,.0f} tokens/s")

    step()  # the first may compile
    began = time.perf_counter()
    tokens = sum(len(step()) for _ in range(scale.new_tokens))
    seconds = time.perf_counter() - began
    yield Row(f"{name}: decode step", seconds=seconds / scale.new_tokens, note=f"{tokens / seconds:,.0f} tokens/s")
    for i in range(sequences):
        engine.abort(i)


def _waits(scale: Scale, engine: Engine) -> Row:
    """Torch raises at any wait but the engine's own, which is for the event that follows a step's tokens."""
    params = SamplingParams(
        scale.new_tokens,
        top_k=40,
        top_p=0.9,
        min_tokens=1,
        repetition_penalty=1.1,
        logprobs=2,
        logit_bias={0: 1},
        ignore_eos=True,
    )
    requests = [Request(i, (i,) * length, params) for i, length in enumerate(scale.prompts)]
    tokens = without_waiting(lambda: torch.tensor([output.token for output in engine.run(requests)]))
    assert tokens is not None
    return Row(f"engine, {engine.info.cache_mode}: waits only for its tokens", note=f"{len(tokens)} tokens")


def measure(scale: Scale, model: ModelConfig, form: str, bundle: Path | None) -> Iterator[Row]:
    torch.manual_seed(0)
    engine = Engine.load(
        model,
        EngineConfig(
            kv_bundle=bundle,
            kv_cache=form,
            kv_cache_memory_bytes=scale.cache_bytes,
            kv_host_memory_bytes=0,
            max_num_seqs=32,
        ),
    )
    yield from _check(scale, engine, model, bundle)
    for sequences, context in scale.decodes:
        yield from _time(scale, engine, sequences, context)
    if scale.device == "cuda":
        yield _waits(scale, engine)
