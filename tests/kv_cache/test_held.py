"""The GPU's way through the cache, on the reference kernels: fused decodes, short steps and held pages."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.kv_cache import budget
from aquaserve.kv_cache.held import HeldPages
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.model import load_model
from aquaserve.worker.request import Request, SamplingParams


class Lagging(ReferenceBackend):
    """Work beside a step is done at the last moment, so whatever fails to wait for it gets the wrong bytes."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.asynchronous, self.batches = True, 0

    def run_beside(self, work):
        self.batches += 1
        return work


@pytest.fixture(scope="module")
def plain(tiny):
    return load_model(ModelConfig(tiny[0], kernels="reference"))


@pytest.fixture
def start(tiny, plain, tiny_bundle):
    def start(held=None, bundle=tiny_bundle, **settings):
        """With no `held` pages it is a CPU's engine."""
        model = (
            replace(plain, decoder=Decoder(plain.decoder.spec, Checkpoint(tiny[0]), Lagging()))
            if held is not None
            else plain
        )
        with mock.patch.multiple(budget, HELD_SHARE=1, MOST_HELD=held or 0):
            config = EngineConfig(**{"kv_cache_memory_bytes": 2**24, "max_num_batched_tokens": 600} | settings)
            engine = Engine(model, config, bundle, overlap=held is not None)
        engine.runner.cache.arena.fill_(255)
        return engine

    return start


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(3, 301), k=length))


def answer(engine, prompts, count):
    """Each prompt's cached tokens, and the log-probabilities of all the tokens that they are made to write."""
    params = SamplingParams(count, 0, logit_bias={7: 100}, logprobs=0)
    outputs = sorted(engine.run(Request(id, prompt, params) for id, prompt in enumerate(prompts)), key=lambda o: o.id)
    assert len(outputs) == count * len(prompts) and not any(output.error for output in outputs)
    return [output.cached_tokens for output in outputs[::count]], torch.tensor([o.logprob.value for o in outputs])


@pytest.mark.parametrize(
    ("mode", "held"), [("adaptive", 4), ("adaptive", 1), ("adaptive", 0), ("direct", 4), ("exact", 0)]
)
def test_short_prompts_and_decodes_that_fill_pages_score_as_on_a_cpu(start, mode, held):
    batches = [[text(PAGE - 2, i) for i in range(3)], [text(PAGE + 64), text(2 * PAGE)], [text(2 * PAGE + 65), (5,)]]
    engines = start(held, kv_cache=mode), start(kv_cache=mode), start(kv_cache="exact")
    got, want, exact = (torch.cat([answer(engine, batch, 4)[1] for batch in batches]) for engine in engines)
    assert (got - want).norm() <= 0.05 * (want - exact).norm() + 1e-4
    assert bool(engines[0].decoder.ops.batches) == (mode == "adaptive" and held > 0)


def stored(folder):
    """Each page's record, without the header before it or the sinks after it."""
    return {file.name: file.read_bytes()[200:40_000] for file in folder.rglob("*.page")}


def traffic(engine):
    """Requests end a few steps after they seal a page, in so small a cache that their blocks are wanted at once."""
    for seed in range(3):
        answer(
            engine, [text(length, 10 * seed + length) for length in (PAGE - 2, PAGE + 9, 2 * PAGE - 1, 9, PAGE - 1)], 4
        )
    engine.runner.tiers.flush()


SMALL = {"kv_host_memory_bytes": 2**22, "max_model_len": 3 * PAGE}


def differing(ours, theirs):
    assert ours.keys() == theirs.keys() and len(ours) == 15
    return max(sum(a != b for a, b in zip(ours[name], theirs[name], strict=True)) / len(ours[name]) for name in ours)


def test_every_record_reaches_the_disk_as_a_cpu_would_have_written_it(start, tmp_path):
    traffic(start(kv_cache_dir=tmp_path / "cpu", **SMALL))
    traffic(start(4, kv_cache_dir=tmp_path / "gpu", kv_cache_memory_bytes=3_600_000, **SMALL))
    assert differing(stored(tmp_path / "gpu"), stored(tmp_path / "cpu")) < 0.2  # rounding flips some codes

    with mock.patch.object(HeldPages, "coming_blocks", lambda _: set()):
        traffic(start(4, kv_cache_dir=tmp_path / "hasty", kv_cache_memory_bytes=3_600_000, **SMALL))
    assert differing(stored(tmp_path / "hasty"), stored(tmp_path / "cpu")) > 0.9


def errors_through_evictions(start, seed):
    rng = random.Random(seed)
    tight = start(1, kv_cache_memory_bytes=1_950_000, max_num_batched_tokens=PAGE, max_num_seqs=3)
    layout = tight.scheduler.cache.layout
    assert layout.shared_blocks and layout.hot_length < 7 * PAGE
    lengths = [rng.randint(1, 3) * PAGE - rng.randint(1, 5) for _ in range(6)] + [layout.hot_length - 3]
    prompts = [text(length, rng.randrange(4)) for length in rng.sample(lengths, len(lengths))] * 2
    got, records, exact = (
        answer(engine, prompts, 8)[1] for engine in (tight, start(via_records=True), start(kv_cache="exact"))
    )
    return torch.stack([got - exact, records - exact])


def test_through_evictions_and_contexts_too_long_to_be_hot_no_page_is_spoiled(start):
    """The two are rounded differently, and one seed's seven prompts are too few to compare their errors on."""
    got, records = torch.cat([errors_through_evictions(start, seed) for seed in range(2)], 1).norm(dim=1)
    assert got < 1.5 * records
