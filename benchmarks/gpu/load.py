"""Times the engine's steps on random weights of the whole model, with streams that sample and began at different times.

A step can't be faster than the GPU can read the weights and the cache, so each is also given as a share of that speed.
For a server with an FP8 cache the same bound is worked out, since it is the most that such a server could reach.
"""

import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from unittest import mock

import torch
import triton

from aquaserve.config.paging import PAGE
from aquaserve.engine.engine import Engine
from aquaserve.kernels.transfer import Download
from aquaserve.worker.request import Request, SamplingParams
from gpu.scale import Load, Scale
from gpu.serving import default_engine, random_model, start_up
from gpu.table import Row
from gpu.timer import copy_bandwidth

BANDWIDTH_TARGET = 0.8
PROFILED_STEPS = 32


class _Streams:
    """Keeps a load on an engine."""

    def __init__(self, scale: Scale, engine: Engine, load: Load) -> None:
        self.scale, self.engine, self.load = scale, engine, load
        self._rng, self._ids = random.Random(str(load)), count()
        for _ in range(load.streams):
            self._add(first=True)
        started: set[int] = set()
        while len(started) < load.streams:
            started |= self.step()

    def _add(self, *, first: bool) -> None:
        load, rng = self.load, self._rng
        length = (
            load.context if load.arriving or load.streams == 1 else load.context + rng.randrange(-PAGE // 2, PAGE // 2)
        )
        reply = (
            rng.randint(1 if first else self.scale.reply // 4, self.scale.reply * 3 // 4)
            if load.arriving
            else self.scale.reply
        )
        params = SamplingParams(reply, temperature=0.7, top_p=0.9, repetition_penalty=1.05, ignore_eos=True)
        prompt = torch.randint(self.scale.shape.vocab, (length,)).tolist()
        self.engine.add(Request(next(self._ids), tuple(prompt), params))

    def step(self) -> set[int]:
        outputs = self.engine.step()
        for output in outputs:
            if output.error or (output.finish and not self.load.arriving):
                raise RuntimeError(output.error or "A stream ended before it was timed.")
            if output.finish:
                self._add(first=False)
        return {output.id for output in outputs}

    def end(self) -> None:
        for id in range(next(self._ids)):
            self.engine.abort(id)
        while self.engine.busy:
            self.engine.step()


def _time(streams: _Streams, steps: int) -> tuple[list[float], int, float]:
    """Each step's seconds, the tokens of all, and the seconds that the host spent waiting for the device."""
    waited, wait = 0.0, Download.wait

    def timed_wait(download: Download) -> list:
        nonlocal waited
        began, found = time.perf_counter(), wait(download)
        waited += time.perf_counter() - began
        return found

    for _ in range(2):  # past the last prompt
        streams.step()
    seconds, tokens = [], 0
    with mock.patch.object(Download, "wait", timed_wait):
        for _ in range(steps):
            began = time.perf_counter()
            tokens += len(streams.step())
            seconds.append(time.perf_counter() - began)
    return seconds, tokens, waited


def _profile(name: str, streams: _Streams) -> Iterator[Row]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_STEPS):
            streams.step()
        torch.cuda.synchronize()
    spent, calls = Counter[str](), Counter[str]()
    for event in profile.key_averages():
        spent[event.key], calls[event.key] = event.self_device_time_total, event.count
    launches = sum(n for call, n in calls.items() if call.startswith("cu") and ("Launch" in call or "Memcpy" in call))
    yield Row(f"{name}: launches a step, in all threads", launches / PROFILED_STEPS)
    for kernel, microseconds in spent.most_common(14):
        note = f"{calls[kernel] / PROFILED_STEPS:.1f} a step"
        yield Row(f"    {kernel[:60]}", seconds=microseconds / PROFILED_STEPS / 1e6, note=note)


def _rated_bandwidth() -> float:
    card = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    return 2 * card["mem_clock_rate"] * 1e3 * card["mem_bus_width"] / 8


def measure(scale: Scale, folder: Path) -> Iterator[Row]:
    gpu, copying, model = scale.device == "cuda", copy_bandwidth(), random_model(scale, folder)
    rated = _rated_bandwidth() if gpu else copying
    yield Row("memory bandwidth: a copy's share of the rated", copying / rated, note=f"{rated / 1e9:,.0f} GB/s rated")
    weights = sum(product.matrix.data.nbytes for product in model.decoder.products())
    for form in ("adaptive", "exact"):
        began = time.perf_counter()
        engine = default_engine(scale, model, form)
        yield Row(f"{form}: seconds to start, once loaded", time.perf_counter() - began, note=engine.info.summary[2])
        pinned = torch.cuda.host_memory_stats()["num_host_alloc"] if gpu else 0
        placement = engine.runner.cache.placement
        for load in scale.loads:
            name = f"{form}, {load.streams} × {load.context} tokens{', arriving' * load.arriving}"
            streams = _Streams(scale, engine, load)
            seconds, tokens, waited = _time(streams, scale.timed_steps * (1 + load.arriving))
            step, running = statistics.mean(seconds), engine.scheduler.running.values()
            values = sum(sequence.length for sequence in running) * placement.values_per_token
            note = (
                f"{tokens / sum(seconds):,.0f} tokens/s, slowest step {max(seconds) * 1e3:.1f} ms, "
                f"host {(step - waited / len(seconds)) * 1e3:.2f} ms, {len(running)} running"
            )
            bound = "" if load.arriving else f"; an FP8 cache's bound is {(weights + values) / copying * 1e3:.1f} ms"
            yield Row(f"{name}: step", seconds=step, note=note + bound)
            if load.streams == 1:
                read = weights + values * placement.bits_per_value("hot" if form == "adaptive" else "kept") / 8
                limit, note = scale.target(BANDWIDTH_TARGET), f"{read / step / copying:.1%} of a copy's"
                yield Row(f"{name}: share of the rated bandwidth", read / step / rated, limit, note=note, at_least=True)
            if scale.profile and gpu and form == "adaptive":
                yield from _profile(name, streams)
            streams.end()
        if gpu:
            yield Row(
                f"{form}: pinned allocations while serving",
                torch.cuda.host_memory_stats()["num_host_alloc"] - pinned,
                0,
            )
        yield from start_up(scale, engine)
        del engine, streams
