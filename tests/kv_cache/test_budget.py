import random

import pytest
import torch

from aquaserve.engine.config import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.engine.model import load_model
from aquaserve.errors import UserError
from aquaserve.paging import pages_for


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(ModelConfig(tiny[0]))


def test_what_is_allocated_is_within_the_budget_and_nearly_all_of_it(model, tiny_bundle):
    rng = random.Random(0)
    for _ in range(30):
        budget, bundle = rng.randint(2**21, 2**25), rng.choice([None, tiny_bundle])
        config = EngineConfig(None, budget, rng.randint(1, 1024), rng.randint(1, 700))
        engine = Engine(model, config, bundle)
        cache, geometry = engine.runner.cache, engine.scheduler.geometry
        held = [cache.arena, cache.records.scratch, cache.staging.arena] if bundle else [cache.arena]
        assert budget - geometry.block_bytes < sum(t.nbytes for t in held) == engine.info.cache_bytes <= budget
        assert geometry.blocks_for(engine.info.max_model_len) <= geometry.blocks
        assert not bundle or geometry.scratch_pages >= pages_for(engine.info.max_model_len)


def test_bits_a_value_count_the_whole_block(model, tiny_bundle):
    engine = Engine(model, EngineConfig(), tiny_bundle)
    assert engine.info.bits_per_value == 8 * engine.runner.cache.arena[0].nbytes / (128 * 3 * 2 * 128)
    assert Engine(model, EngineConfig()).info.bits_per_value == torch.finfo(torch.float32).bits


@pytest.mark.parametrize(("budget", "message"), [(1000, "needs at least"), (2**60, "are free")])
def test_an_impossible_budget_says_what_would_do(model, budget, message):
    with pytest.raises(UserError, match=message):
        Engine(model, EngineConfig(cache_bytes=budget))
