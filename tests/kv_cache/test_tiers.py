import hashlib
import struct
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from aquaserve.calibration.fit_hot import fit_hot
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.layout import Code, Heads
from aquaserve.kernels.reference import quantize
from aquaserve.kv_cache import tiers
from aquaserve.kv_cache.block_pool import first_key, next_key
from aquaserve.kv_cache.bundle import load_bundle, save_bundle
from aquaserve.kv_cache.host import HostStore
from aquaserve.kv_cache.spec import AttentionSpec
from aquaserve.models.loading.model import load_model
from aquaserve.models.spec import LayerSpec, ModelSpec
from aquaserve.worker.cache_setup import disk_namespace
from aquaserve.worker.request import Request, SamplingParams

PROMPT = tuple(torch.randint(3, 301, (5 * PAGE + 9,), generator=torch.Generator().manual_seed(0)).tolist())


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(ModelConfig(tiny[0]))


@pytest.fixture(scope="module")
def tiny_bundle(tiny_bundle):
    """It sees nothing of the page before exactly, so pages that come back whole give the very same answer."""
    return replace(tiny_bundle, recent=0)


@pytest.fixture
def start(model, tiny_bundle, tmp_path):
    def start(model=model, bundle=tiny_bundle, **config):
        engine = Engine(
            model, EngineConfig(**{"kv_cache_memory_bytes": 2**23, "kv_cache_dir": tmp_path} | config), bundle
        )
        engine.runner.cache.arena.fill_(255)
        return engine

    return start


def ask(engine, prompt=PROMPT, **params):
    """How many tokens were cached, and the answer's log-probabilities."""
    outputs = list(engine.run([Request(0, prompt, SamplingParams(4, 0, logprobs=0, ignore_eos=True, **params))]))
    engine.runner.tiers.flush()
    return outputs[0].cached_tokens, [output.logprob.value for output in outputs]


def held(engine):
    return {(holding.form, holding.tier): holding.pages for holding in engine.stats().holdings}


def test_records_outlive_a_restart_bit_for_bit(start, tiny_bundle, model, tmp_path, monkeypatch):
    monkeypatch.setattr("aquaserve.scheduler.kv_cache_manager.FETCH_PAGES", 2)
    cached, answer = ask(start(kv_cache="aqua"))
    assert cached == 0
    save_bundle(tiny_bundle, tmp_path / "bundle")
    reopened = load_bundle(tmp_path / "bundle", tiny_bundle.fingerprint, [3], model.decoder.spec.heads)
    assert ask(start(bundle=reopened, kv_cache="aqua")) == (5 * PAGE, pytest.approx(answer, abs=1e-4))


@pytest.mark.parametrize(
    ("writer", "tolerance"), [({"kv_cache": "aqua"}, 0.03), ({"via_records": True}, 1e-4)], ids=["aqua", "adaptive"]
)
def test_hot_copies_are_rebuilt_from_records_that_another_engine_stored(start, model, tiny_bundle, writer, tolerance):
    """`aqua` attends to the same records, to which 8-bit hot copies add little. The other makes the same hot copies."""
    hot = fit_hot(tiny_bundle.codes, tiny_bundle.statistics, [model.decoder.spec.attention_of(0).frequencies] * 3, 8.5)
    bundle = replace(tiny_bundle, hot=hot) if writer == {"kv_cache": "aqua"} else tiny_bundle
    _, written = ask(start(bundle=bundle, **writer))
    engine = start(bundle=bundle, kv_cache="adaptive")
    cached, answer = ask(engine)
    assert (cached, engine.stats().rebuilds) == (5 * PAGE, 5)
    assert held(engine).items() >= {("record", "disk"): 5, ("record", "device"): 5, ("hot", "device"): 5}.items()
    assert answer == pytest.approx(written, abs=tolerance)


def test_another_salt_bundle_dtype_or_rope_is_a_miss(start, tiny, model, calibrate_tiny, tiny_bundle):
    ask(start())
    turned = load_model(ModelConfig(tiny[0]))
    spec = model.decoder.spec
    slower = replace(spec.attention_of(0), frequencies=tuple(f / 2 for f in spec.attention_of(0).frequencies))
    turned.decoder.spec = replace(spec, layers=(LayerSpec(slower),) * 3)
    assert ask(start(), cache_salt="other")[0] == 0
    assert ask(start(bundle=calibrate_tiny(tiny[0], bits=3.0)))[0] == 0
    assert ask(start(bundle=replace(tiny_bundle, fingerprint="another model")))[0] == 0
    assert ask(start(model=load_model(ModelConfig(tiny[0], "float16"))))[0] == 0
    assert ask(start(model=turned))[0] == 0
    assert ask(start())[0] == 5 * PAGE


def test_a_damaged_file_costs_a_miss_and_a_log_line_and_is_repaired(start, tmp_path, caplog):
    _, answer = ask(start(kv_cache="aqua"))
    for file in tmp_path.rglob("*.page"):
        file.write_bytes(file.read_bytes()[:-1] + b"?!")
    assert ask(start(kv_cache="aqua")) == (0, answer)
    assert caplog.records
    assert ask(start(kv_cache="aqua"))[0] == 5 * PAGE


def test_a_disk_that_hangs_stalls_nobody_for_long(start, monkeypatch, caplog):
    engine, release = start(), threading.Event()
    monkeypatch.setattr(engine.runner.tiers.disk, "get", lambda key: release.wait(60) and None)
    monkeypatch.setattr(tiers, "READ_TIMEOUT_SECONDS", 0.5)
    try:
        requests = [Request(id, prompt, SamplingParams(3, ignore_eos=True)) for id, prompt in enumerate([PROMPT, (5,)])]
        assert [output.id for output in engine.run(requests) if output.finish] == [1, 0]
        assert "slow" in caplog.text
        engine.runner.tiers.fetch(7, [b"key"], 0)
        assert engine.runner.tiers.finished_fetches() == {7: 0}
    finally:
        release.set()


def test_a_disk_that_stops_taking_writes_costs_the_host_tier_no_page(start, monkeypatch, caplog):
    monkeypatch.setattr(tiers, "DISK_BACKLOG_BYTES", 0)
    engine, release = start(kv_host_memory_bytes=2**24, max_num_seqs=1), threading.Event()
    monkeypatch.setattr(engine.runner.tiers.disk, "put", lambda key, data: release.wait(60))
    try:
        for first in range(4):
            list(engine.run([Request(0, (first, *PROMPT), SamplingParams(1))]))
            engine.runner.tiers._to_host.flush()
        assert held(engine)["record", "host"] == 4 * 5
        assert "disk tier can't keep up" in caplog.text and "host tier" not in caplog.text
    finally:
        release.set()


def test_records_evicted_from_the_arena_come_back_from_host_memory(start):
    engine = start(
        kv_cache="aqua",
        kv_cache_dir=None,
        kv_host_memory_bytes=2**22,
        kv_cache_memory_bytes=2_400_000,
        max_model_len=6 * PAGE,
    )
    _, answer = ask(engine)
    for other in range(3):
        ask(engine, (other, *PROMPT))
    assert held(engine)["record", "device"] < 15 < held(engine)["record", "host"]
    assert ask(engine) == (5 * PAGE, pytest.approx(answer, abs=1e-4))


def test_host_memory_stays_within_its_cap_and_drops_the_least_recently_used():
    store = HostStore(4200, 1000)
    data = {bytes([i]): np.full(1500 if i == 0 else 1000, i, np.uint8) for i in range(4)}
    for key in list(data)[:3]:
        store.put(key, data[key])
    store.touch([b"\0"])
    store.put(b"\3", data[b"\3"])
    assert store.usage() == (3, 4000)
    assert store.get(b"\1") is None
    assert all(np.array_equal(store.get(key), data[key]) for key in (b"\0", b"\2", b"\3"))


def test_stored_pages_of_format_version_1_are_found_by_the_same_key(start):
    """Spelled out, since every later release must find them."""

    def sha256(data):
        return hashlib.sha256(data).digest()

    layer = LayerSpec(AttentionSpec(Heads(1, 1, 64, 0.125, torch.bfloat16), (1.0, 1 / 3)))
    spec = ModelSpec("llama", (layer,), 64, 9, torch.bfloat16, 9, None, 1e-5, True)
    assert disk_namespace(spec, "id") == sha256(b"id torch.bfloat16 None None 0.125 1e-05 1 1 1 0.33333")
    key = next_key(first_key("é"), [1, 258])
    assert key == sha256(b"page " + sha256(b"salt \xc3\xa9") + struct.pack("<2i", 1, 258))
    lower = start().runner.tiers
    assert lower._disk_key(key) == sha256(lower._namespace + key)


def test_stored_records_of_format_version_1_mean_the_same(start, tiny_bundle, tiny):
    code = Code(*[torch.zeros(0)] * 4, widths=torch.tensor([3, 1]).int(), grids=torch.zeros(0), offset=0)
    scales = struct.pack(f"<{PAGE}e", *range(PAGE))
    threes = sum(t % 8 << 3 * t for t in range(PAGE)).to_bytes(48, "little")
    found = quantize.read(torch.frombuffer(bytearray(scales + threes + b"\1" * 16), dtype=torch.uint8), code)
    assert found[0].tolist() == list(range(PAGE))
    assert found[1].tolist() == [[t % 8, t % 8 == 0] for t in range(PAGE)]

    # Page 0 is each layer's keys and values in order, and then the sinks as [layer, keys or values, token, C].
    engine = start()
    ask(engine)
    lower, last = engine.runner.tiers, tiny_bundle.codes[-1].values
    stored = lower.disk.get(lower._disk_key(next_key(first_key(""), PROMPT[:PAGE])))
    sinks = torch.frombuffer(stored[last.offset + last.nbytes :], dtype=torch.float32).view(3, 2, 4, 128)
    cache = tiny[1](torch.tensor([PROMPT[:4]])).past_key_values.layers[2]
    assert torch.allclose(sinks[2], torch.cat([cache.keys, cache.values]).transpose(1, 2).flatten(2), atol=1e-4)


def test_a_reset_empties_the_device_and_the_host_and_only_if_asked_the_disk(start):
    engine = start(kv_host_memory_bytes=2**24)
    _, answer = ask(engine)
    engine.reset_prefix_cache(disk=False)
    assert {place for place, pages in held(engine).items() if pages} == {("record", "disk")}
    assert ask(engine)[0] == 5 * PAGE
    engine.reset_prefix_cache(disk=True)
    assert not any(held(engine).values())
    assert ask(engine) == (0, pytest.approx(answer, abs=1e-4))
