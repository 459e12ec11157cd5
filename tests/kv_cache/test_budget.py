import random
from types import SimpleNamespace

import pytest
import torch

from aquaserve.calibration.forecast import forecast, shape_only_bundle
from aquaserve.calibration.guard import first_widths
from aquaserve.config.gpus import GPU_MEMORY
from aquaserve.config.paging import PAGE, pages_for
from aquaserve.config.settings import CACHE_MODES, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.choose import choose_backend
from aquaserve.kernels.layout import Heads
from aquaserve.kv_cache.budget import GPU_RESERVE, CacheRequirements, find_budget, plan_memory
from aquaserve.kv_cache.placement import place
from aquaserve.kv_cache.spec import AttentionSpec, group_layers
from aquaserve.models.loading.model import load_model
from aquaserve.models.spec import LayerSpec, ModelSpec
from aquaserve.system.errors import UserError


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(ModelConfig(tiny[0]))


def test_what_is_allocated_is_within_the_budget_and_nearly_all_of_it(model, tiny_bundle):
    rng = random.Random(0)
    for _ in range(60):
        budget, form = int(2 ** rng.uniform(21, 25)), rng.choice(CACHE_MODES)
        sizes = {"max_model_len": rng.randint(1, 1024), "max_num_batched_tokens": rng.randint(1, 700)}
        engine = Engine(model, EngineConfig(kv_cache=form, kv_cache_memory_bytes=budget, **sizes), tiny_bundle)
        cache, layout, longest = (
            engine.runner.cache,
            engine.scheduler.cache.layout,
            pages_for(engine.info.max_model_len),
        )
        held = cache.arena.nbytes
        for group in cache.sealed:  # its scratch begins within the arena, or at its end
            scratch = group.records[0].scratch
            held = max(held, scratch.data_ptr() + scratch.nbytes - cache.arena.data_ptr()) + group.staging.arena.nbytes
        assert budget - layout.block_bytes < held == engine.info.cache_bytes <= budget
        assert longest <= layout.pages
        if form != "exact" and layout.hot_length < layout.max_length:
            assert layout.scratch_pages >= longest


def test_bits_a_value_count_whole_blocks(model, tiny_bundle):
    for form in CACHE_MODES:
        engine = Engine(model, EngineConfig(kv_cache=form), tiny_bundle)
        page = engine.runner.cache.arena[: engine.scheduler.cache.layout.page.kept]
        assert engine.info.bits_per_value == 8 * page.nbytes / (128 * 3 * 2 * 128)
    assert engine.info.bits_per_value == torch.finfo(torch.float32).bits


@pytest.mark.parametrize(("budget", "message"), [(1000, "needs at least"), (2**60, "are free")])
def test_an_impossible_budget_says_what_would_do(model, budget, message):
    with pytest.raises(UserError, match=message):
        Engine(model, EngineConfig(kv_cache_memory_bytes=budget))


def on_a_gpu(monkeypatch, free, budget=None, utilization=0.9):
    """The cache's GiB on a pretend GPU of 80, of which this process holds 16, for a step that needs 3."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 << 30)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
    ops, heads = SimpleNamespace(device=torch.device("cuda")), Heads(32, 8, 128, 0.1, torch.bfloat16)
    demand = CacheRequirements(budget and budget << 30, 8192, 8192, None, utilization, 3 << 30)
    placement = place("exact", group_layers([AttentionSpec(heads, ())] * 32), None)
    total = find_budget(ops.device, placement, demand)
    return plan_memory(ops, placement, demand, total).nbytes / 2**30


def test_on_a_gpu_the_cache_gets_what_the_weights_and_a_step_leave_of_the_share(monkeypatch, caplog):
    reserve = GPU_RESERVE / 2**30
    assert on_a_gpu(monkeypatch, 63) == 72 - 16 - 3 - reserve
    assert on_a_gpu(monkeypatch, 30, utilization=0.5) == 40 - 16 - 3 - reserve  # beside another server
    assert on_a_gpu(monkeypatch, 63, budget=60, utilization=0.3) == 60
    assert not caplog.text
    assert on_a_gpu(monkeypatch, 30) == 30 - 3 - reserve
    assert "Other processes" in caplog.text
    with pytest.raises(UserError, match="Raise --gpu-memory-utilization"):
        on_a_gpu(monkeypatch, 63, utilization=0.2)


@pytest.mark.parametrize("gib", [1.2, 1.5, 3.5])
def test_on_a_24_gb_card_scratch_takes_under_a_tenth_and_costs_no_context(gib):
    heads, budget = Heads(32, 8, 128, 0.1, torch.bfloat16), int(gib * 2**30)
    layers = (LayerSpec(AttentionSpec(heads, ())),) * 32
    spec = ModelSpec("llama", layers, 4096, 128256, heads.dtype, 131072, None, 1e-5, False)
    bundle, config = shape_only_bundle(spec, first_widths("fisher", None)), EngineConfig(kv_cache_memory_bytes=budget)
    layout = forecast(choose_backend("cpu"), spec, config, bundle, 15 << 30, GPU_MEMORY["L4"] << 20)
    assert layout.staging_pages * PAGE == 2048 and layout.held_pages >= 2
    assert layout.side_bytes < 0.1 * layout.nbytes <= 0.1 * budget

    # The longest context is what fits as records, with a slot of scratch for each page.
    fixed = layout.staging_pages * heads.kv * heads.slab_bytes + layout.page.fixed * layout.block_bytes
    pages = (budget - fixed) // (layout.page.record * layout.block_bytes + 8 * heads.width * PAGE)
    assert layout.hot_length < layout.max_length == min(pages * PAGE, 131072) <= layout.scratch_pages * PAGE
    assert layout.max_length // PAGE * layout.page.record + layout.page.fixed + layout.shared_blocks <= layout.blocks
