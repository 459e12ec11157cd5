"""Times the engine on long contexts and random weights: `adaptive` beside `exact`, and torch's best attention."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from random_model import random_bundle, random_tensors, write_config
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from aquaserve.config.paging import pages_for
from aquaserve.config.settings import EngineConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.choose import choose_backend
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import Model
from aquaserve.models.quantization.scheme import at_load
from aquaserve.worker.request import Request, SamplingParams
from gpu.dense import rotate
from gpu.scale import Scale
from gpu.table import Row
from gpu.timer import fastest_attention

FORMS = ("exact", "adaptive")
PREFILL_TARGET = 1.25  # times the time with torch's best attention and no cache, at most


class _Run(NamedTuple):
    streams: int
    first_token: float  # seconds until every stream had one
    step: float  # seconds
    gib: float  # the most in use: weights, activations and the blocks that requests hold


def random_model(scale: Scale, folder: Path) -> Model:
    write_config(scale.shape, folder)
    tensors = random_tensors(scale.shape, scale.device)
    spec = replace(read_spec(folder), quantization=at_load(scale.quantization) if scale.quantization else None)
    return Model(Decoder(spec, tensors, choose_backend(scale.kernels)), frozenset())


def default_engine(scale: Scale, model: Model, form: str) -> Engine:
    """With the server's defaults. An earlier engine must have been dropped."""
    gc.unfreeze()
    gc.collect()
    config = EngineConfig(kv_cache=form, kv_cache_memory_bytes=scale.pool_bytes)
    engine = Engine(model, config, random_bundle(scale.shape) if form != "exact" else None, warm=scale.device == "cuda")
    gc.freeze()  # as the server does
    return engine


def _serve(scale: Scale, engine: Engine, streams: int, context: int) -> _Run:
    """The prompts arrive together. They leave room for the tokens that the first streams give while the last wait."""
    params, gpu = SamplingParams(scale.reply, temperature=0, ignore_eos=True), scale.device == "cuda"
    for id, prompt in enumerate(torch.randint(scale.shape.vocab, (streams, context - scale.reply)).tolist()):
        engine.add(Request(id, tuple(prompt), params))
    if gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()

    def step() -> set[int]:
        outputs = engine.step()
        if ended := [output.error or "A stream ended before it was timed." for output in outputs if output.finish]:
            raise RuntimeError(ended[0])
        return {output.id for output in outputs}

    began, started = time.perf_counter(), set[int]()
    while len(started) < streams:
        started |= step()
    first_token, began = time.perf_counter() - began, time.perf_counter()
    tokens = sum(len(step()) for _ in range(scale.timed_steps))
    seconds = (time.perf_counter() - began) * streams / tokens
    unused = engine.scheduler.cache.pool.available * engine.scheduler.cache.layout.block_bytes
    peak = torch.cuda.max_memory_allocated() if gpu else engine.info.cache_bytes
    for id in range(streams):
        engine.abort(id)
    return _Run(streams, first_token, seconds, (peak - unused) / 2**30)


def _rows(scale: Scale, form: str, context: int, run: _Run, exact: _Run) -> Iterator[Row]:
    name, prompt = f"serving, {form}, {run.streams} × {context} tokens", context - scale.reply

    def rate(tokens: int, seconds: float, exact_seconds: float) -> str:
        ours, theirs = run.streams * tokens / seconds, exact.streams * tokens / exact_seconds
        return f"{ours:,.0f} tokens/s" + (f", {ours / theirs:.2f}× exact's" if run is not exact else "")

    yield Row(f"{name}: first token", seconds=run.first_token, note=rate(prompt, run.first_token, exact.first_token))
    yield Row(f"{name}: decode step", seconds=run.step, note=rate(1, run.step, exact.step))
    yield Row(f"{name}: peak GiB in use", run.gib, note=f"{run.gib / exact.gib:.2f}× exact's" * (run is not exact))


def start_up(scale: Scale, engine: Engine) -> Iterator[Row]:
    """What start-up promised."""
    if scale.device == "cuda":
        name, (free, total) = f"serving, {engine.info.cache_mode}", torch.cuda.mem_get_info()
        yield Row(f"{name}: share of the GPU's memory", 1 - free / total, EngineConfig.gpu_memory_utilization)
        yield Row(f"{name}: graphs", note=engine.info.summary[-1], crashed=engine.runner.graphs is None)


def _cacheless_prefill(decoder: Decoder, length: int) -> float:
    """Seconds to the first token on the same kernels, but for attention: in one pass, and storing nothing."""
    ops, heads = decoder.ops, decoder.spec.heads
    rope, positions = (
        decoder.spec.attention_of(0).rope(length, ops.device),
        torch.arange(length, dtype=torch.int32, device=ops.device),
    )
    ids = torch.randint(decoder.spec.vocab, (length,), dtype=torch.int32, device=ops.device)

    def attention(layer: int, q: Tensor, k: Tensor, v: Tensor, sink_bias: None = None) -> Tensor:
        q, k = (rotate(x, positions, rope) for x in (q, k))
        q, k, v = (x.unflatten(1, (-1, heads.size))[None].transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=heads.scale, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)

    context = SimpleNamespace(attention=attention)
    qkv = [decoder.embed(ids)[:, :width] for width in (heads.queries * heads.size, heads.width, heads.width)]
    with torch.no_grad(), sdpa_kernel(fastest_attention(lambda: attention(0, *qkv), repeats=1)):
        decoder.logits(decoder.layers[0](decoder.embed(ids), context)[-1:]).argmax().item()  # compiles and allocates
        began = time.perf_counter()
        decoder.logits(decoder.forward(ids, context)[-1:]).argmax().item()
    return time.perf_counter() - began


def one_stream(scale: Scale, folder: Path) -> Iterator[Row]:
    model, exact = random_model(scale, folder), dict[int, _Run]()
    flash = {context: _cacheless_prefill(model.decoder, context - scale.reply) for context in scale.contexts}
    for form in FORMS:
        engine = default_engine(scale, model, form)
        for context in scale.contexts:
            run = _serve(scale, engine, 1, context)
            yield from _rows(scale, form, context, run, exact.setdefault(context, run))
            if form == "adaptive":
                name, ratio = (
                    f"target: prefill of {context}, times torch's with no cache",
                    run.first_token / flash[context],
                )
                yield Row(name, ratio, scale.target(PREFILL_TARGET), run.first_token, flash[context], "at most")
        yield from start_up(scale, engine)
        del engine


def full_pool(scale: Scale, folder: Path) -> Iterator[Row]:
    """As many streams as can run at once with none preempted, and in `adaptive` all hot."""
    model, exact, context = random_model(scale, folder), None, scale.contexts[0]
    for form in FORMS:
        engine = default_engine(scale, model, form)
        layout = engine.scheduler.cache.layout
        each = layout.page.fixed + (pages_for(context) + 1) * layout.page.running
        run = _serve(scale, engine, max(layout.blocks // each, 1), context)
        exact = exact or run
        yield from _rows(scale, form, context, run, exact)
        yield from start_up(scale, engine)
        del engine
