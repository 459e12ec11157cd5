import random

import pytest
import torch

from aquaserve.engine.config import CACHE_FORMS, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.engine.model import load_model
from aquaserve.errors import UserError
from aquaserve.paging import pages_for


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(ModelConfig(tiny[0]))


def test_what_is_allocated_is_within_the_budget_and_nearly_all_of_it(model, tiny_bundle):
    rng = random.Random(0)
    for _ in range(60):
        budget, form = int(2 ** rng.uniform(21, 25)), rng.choice(CACHE_FORMS)
        sizes = {"max_model_len": rng.randint(1, 1024), "max_num_batched_tokens": rng.randint(1, 700)}
        engine = Engine(model, EngineConfig(form=form, cache_bytes=budget, **sizes), tiny_bundle)
        cache, geometry, longest = engine.runner.cache, engine.roster.geometry, pages_for(engine.info.max_model_len)
        held = [cache.arena] if form == "exact" else [cache.arena, cache.records.scratch, cache.staging.arena]
        assert budget - geometry.block_bytes < sum(t.nbytes for t in held) == engine.info.cache_bytes <= budget
        assert longest <= geometry.pages
        if form != "exact" and geometry.hot_length < geometry.max_length:
            assert geometry.scratch_pages >= longest


def test_bits_a_value_count_whole_blocks(model, tiny_bundle):
    for form in CACHE_FORMS:
        engine = Engine(model, EngineConfig(form=form), tiny_bundle)
        page = engine.runner.cache.arena[: engine.roster.geometry.kept_blocks]
        assert engine.info.bits_per_value == 8 * page.nbytes / (128 * 3 * 2 * 128)
    assert engine.info.bits_per_value == torch.finfo(torch.float32).bits


@pytest.mark.parametrize(("budget", "message"), [(1000, "needs at least"), (2**60, "are free")])
def test_an_impossible_budget_says_what_would_do(model, budget, message):
    with pytest.raises(UserError, match=message):
        Engine(model, EngineConfig(cache_bytes=budget))
