"""The engine of a first start, across the replacement of its cache."""

import weakref
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from aquaserve.calibration.interim import InterimEngine
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import CalibrationConfig, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kv_cache.bundle import save_bundle
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.worker.request import Request, SamplingParams
from tests.engine.test_engine import greedy, prompt, run, tokens

EXACT_PAGE = PAGE * 3 * 2 * 128 * 4
SMALL = {"kv_cache_memory_bytes": 7 * EXACT_PAGE}


class Driver:
    def __init__(self, folder, bundle, **settings):
        self.config = EngineConfig(kv_bundle=bundle, reserved_bytes=1 << 30, **settings)
        self.engine = InterimEngine(ModelConfig(folder), self.config, CalibrationConfig(kv_bits=4))
        self.outputs = defaultdict(list)

    def add(self, *work):
        for id, item in enumerate(work):
            self.engine.add(Request(id, *item))

    def take(self, outputs):
        for output in outputs:
            assert not any(earlier.finish for earlier in self.outputs[output.id])
            self.outputs[output.id].append(output)

    def run(self, steps=10_000):
        for _ in range(steps):
            if self.engine.busy:
                self.take(self.engine.step())

    def switch(self, **changes):
        self.take(self.engine.switch_cache(replace(self.config, **changes)))


@pytest.fixture
def start(tiny, tiny_bundle, tmp_path):
    save_bundle(tiny_bundle, tmp_path / "bundle")
    return lambda **settings: Driver(tiny[0], tmp_path / "bundle", **settings)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 2, 9])
def test_requests_go_on_through_the_switch_as_if_there_were_none(start, overlap, steps):
    """All stay within their first page, which is exact in both caches."""
    work = [
        (prompt(70), greedy(30)),
        (prompt(5, 1), SamplingParams(40, seed=7, ignore_eos=True)),
        (prompt(60, 2), greedy(20, frequency_penalty=1, prompt_logprobs=0) if not overlap else greedy(20)),
        (prompt(9, 3), greedy(3)),
    ]
    driver = start(**SMALL, max_num_seqs=3, max_num_batched_tokens=64)
    driver.engine.overlap = overlap
    driver.add(*work)
    driver.run(steps)
    driver.switch()
    driver.run()
    assert (driver.engine.info.cache_mode, driver.engine.stats().cache_usage) == ("adaptive", 0)
    for id, want in enumerate(run(Engine(driver.engine.model, EngineConfig(**SMALL)), *work)):
        assert tokens(driver.outputs[id]) == tokens(want)
        scores = [[p.value for p in outputs[0].prompt_logprobs or ()] for outputs in (driver.outputs[id], want)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_the_old_cache_is_freed_before_the_new_one_is_sized(start, monkeypatch):
    driver = start(**SMALL)
    driver.add((prompt(200), greedy(30)))
    driver.run(3)
    arena, allocate, alive = weakref.ref(driver.engine.runner.cache.arena.untyped_storage()), Engine._allocate, []
    assert arena() is not None
    monkeypatch.setattr(Engine, "_allocate", lambda *args: alive.append(arena() is not None) or allocate(*args))
    driver.switch()
    assert alive == [False]


@pytest.mark.parametrize("overlap", [False, True])
def test_what_only_fits_compressed_waits_for_that_and_holds_up_nobody(start, tiny, tiny_bundle, overlap):
    driver = start(**SMALL)
    driver.engine.overlap = overlap
    assert (driver.engine.runner.cache.layout.max_length, driver.engine.info.max_model_len) == (7 * PAGE, 1024)
    too_long, outgrows, short = (prompt(900), greedy(9)), (prompt(888, 1), greedy(30)), (prompt(9, 2), greedy(50))
    driver.add(too_long, outgrows, short, too_long)
    driver.run()
    stats = driver.engine.stats()
    assert [len(driver.outputs[id]) for id in range(3)] == [0, 9, 50]
    assert (stats.running, stats.waiting, stats.deferred, stats.cache_usage) == (0, 3, 3, 0)
    ids = [*outgrows[0], *tokens(driver.outputs[1])]
    assert ids[888:] == tiny[1](torch.tensor([ids])).logits[0, 887:-1].argmax(1).tolist()

    driver.engine.abort(3)
    driver.switch()
    driver.run()
    compressed = Engine(driver.engine.model, EngineConfig(**SMALL), tiny_bundle)
    assert tokens(driver.outputs[0]) == tokens(run(compressed, too_long)[0])
    assert (len(driver.outputs[1]), driver.outputs[1][-1].finish, driver.outputs[3]) == (30, "length", [])


@pytest.mark.parametrize("fault", ["no bundle", "damaged bundle"])
def test_without_a_bundle_the_cache_stays_exact_and_what_waited_is_told(start, tmp_path, caplog, fault):
    driver = start(**SMALL)
    driver.add((prompt(900), greedy(9)), (prompt(888, 1), greedy(30)), (prompt(9, 2), greedy(900)))
    driver.run(14)
    (tmp_path / "bundle").write_bytes(b"damaged")
    driver.switch(**{"kv_bundle": None} if fault == "no bundle" else {})
    assert ("damaged or cut short" in caplog.text) == (fault == "damaged bundle")
    assert (driver.engine.info.cache_mode, driver.engine.info.max_model_len) == ("exact", 7 * PAGE)
    driver.engine.add(Request(3, prompt(888), greedy(30)))  # the server checked it against the forecast
    with pytest.raises(InvalidRequest, match="maximum context length is 896"):
        driver.engine.add(Request(4, prompt(896), greedy(1)))
    driver.run()
    (refusal,) = driver.outputs[0]
    assert refusal.error_code == "context_length_exceeded" and "896 tokens, but the prompt has 900" in refusal.error
    assert [driver.outputs[id][-1].finish for id in (1, 2, 3)] == ["length"] * 3
    assert [len(driver.outputs[id]) for id in (2, 3)] == [896 - 9, 8]


def test_the_memory_that_was_set_aside_goes_to_the_next_cache(start, monkeypatch):
    monkeypatch.setattr("aquaserve.kv_cache.budget.available_memory", lambda: (1 << 30) + (64 << 20))
    driver = start()
    assert driver.engine.info.cache_bytes == pytest.approx(32 << 20, rel=0.02)
    driver.switch()
    assert driver.engine.info.cache_bytes == pytest.approx(544 << 20, rel=0.02)


def test_a_folder_that_cannot_hold_pages_is_refused_at_once(start, tmp_path):
    with pytest.raises(UserError, match="Cannot keep the KV cache in"):
        start(**SMALL, kv_cache_dir=tmp_path / "bundle")
