"""Families through calibration and every cache mode, with chunks, preemptions, prefix hits and the disk tier."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from aquaserve.calibration.guard import Widths
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import CACHE_MODES, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.choose import choose_backend
from aquaserve.kv_cache.bundle import save_bundle
from aquaserve.models.decoder import Decoder
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import load_model, open_bundle
from aquaserve.system.errors import UserError
from aquaserve.worker.request import Request, SamplingParams
from tests.models.families import MODELS

NAMES = [
    *("smollm3", "olmo 2", "phi-4-mini", "granite 4", "ministral", "phi-3, heads of 96", "glm-4.5", "mistral small 3"),
    *("mistral, windowed", "olmo 3", "gemma 2", "gemma 3", "gpt-oss", "qwen3-next", "qwen3.5", "granite 4 h, moe"),
]
IDS = torch.randint(3, 301, (900,), generator=torch.Generator().manual_seed(0)).tolist()
PARAMS = SamplingParams(140, seed=0, logprobs=0, ignore_eos=True)
LIMITS = {"exact": 1e-4, "adaptive": 0.03, "direct": 0.03, "aqua": 0.03}  # on the mean error of a log-probability


class Served:
    def __init__(self, folder, peer, bundle):
        save_bundle(bundle, folder / "bundle")
        self.folder, self.peer, self.model = folder, peer, load_model(ModelConfig(folder))
        self.bundle = open_bundle(folder / "bundle", ModelConfig(folder))

    def engine(self, mode, budget=2**25, **settings):
        config = EngineConfig(kv_cache=mode, kv_cache_memory_bytes=budget, max_num_batched_tokens=200, **settings)
        return Engine(self.model, config, self.bundle)

    def answer(self, engine, prompts, params=PARAMS):
        """Holds each reply to transformers. Returns the texts, and how many tokens each found cached."""
        outputs, texts, cached = list(engine.run(Request(i, tuple(p), params) for i, p in enumerate(prompts))), [], []
        for id, prompt in enumerate(prompts):
            own = [output for output in outputs if output.id == id]
            ids, count = torch.tensor([*prompt, *(output.token for output in own)]), len(own)
            want = self.peer(ids[None, :-1]).logits[0, -count:].log_softmax(1).gather(1, ids[-count:, None]).flatten()
            got = torch.tensor([output.logprob.value for output in own])
            assert float((got - want).abs().mean()) < LIMITS[engine.info.cache_mode]
            texts.append(ids.tolist())
            cached.append(own[0].cached_tokens)
        return texts, cached


@pytest.fixture(scope="module")
def finely(calibrate_tiny):
    """Calibrates to 8 bits in both forms, so that a key seen wrongly stands out from the rounding."""

    def calibrate(folder):
        with mock.patch("aquaserve.calibration.calibrate.first_widths", return_value=Widths(8.0, 8.5)):
            return calibrate_tiny(folder)

    return calibrate


@pytest.fixture(scope="module", params=NAMES)
def served(request, make_model, finely):
    family, fields = MODELS[request.param]
    folder, peer = make_model(family, **fields)
    return Served(folder, peer, finely(folder))


def test_calibration_measures_a_small_loss_on_every_path(served):
    assert served.bundle.losses.keys() == {"record", "hot", "rebuilt"}
    assert 0 < max(loss.kl for loss in served.bundle.losses.values()) < 0.002


def test_the_model_that_calibration_runs_is_transformers(served):
    spec, ops, ids = read_spec(served.folder), choose_backend("reference"), torch.tensor(IDS[:300])
    decoder = Decoder(spec, Checkpoint(served.folder), ops)
    got = decoder.logits(
        decoder.forward(ids.to(ops.device), CachelessAttention(spec, torch.arange(300).to(ops.device)))
    )
    assert torch.allclose(got.cpu(), served.peer(ids[None]).logits[0], atol=1e-3)


@pytest.mark.parametrize("mode", CACHE_MODES)
def test_a_conversation_goes_on_from_its_prompt_and_from_its_reply(served, mode):
    engine, brief = served.engine(mode), replace(PARAMS, max_tokens=20)
    engine.runner.cache.arena.fill_(255)
    (text,), _ = served.answer(engine, [IDS[:540]])
    assert served.answer(engine, [text + IDS[:5], IDS[:540]], brief)[1] == [5 * PAGE, 4 * PAGE]


@pytest.mark.parametrize("mode", ["exact", "adaptive"])
def test_preempted_requests_go_on_as_they_would_have(served, mode):
    layout = served.engine(mode, max_model_len=520).scheduler.cache.layout
    each = layout.page.fixed + layout.state + 3 * layout.page.running  # three start, and can't all open two more pages
    engine = served.engine(mode, 3 * each * layout.block_bytes + layout.side_bytes, max_model_len=520)
    served.answer(engine, [IDS[start : start + 120] for start in range(6)], replace(PARAMS, max_tokens=280))
    assert engine.stats().preemptions


def test_a_new_engine_goes_on_from_the_disk(served, tmp_path):
    first, brief = served.engine("adaptive", kv_cache_dir=tmp_path), replace(PARAMS, max_tokens=20)
    (text,), _ = served.answer(first, [IDS[:760]], brief)
    first.runner.tiers.flush()
    for mode, prompt, pages in (("adaptive", text + IDS[:90], 6), ("aqua", IDS[:760], 5)):
        assert served.answer(served.engine(mode, kv_cache_dir=tmp_path), [prompt], brief)[1] == [pages * PAGE]


def test_a_bundle_from_before_windows_slid_still_serves_within_the_window(make_model, finely):
    family, fields = MODELS["ministral"]
    folder, peer = make_model(family, **fields | {"sliding_window": 400})
    unwindowed, _ = make_model(family, **fields | {"layer_types": ["full_attention"] * 2})  # the same weights
    served = Served(folder, peer, finely(unwindowed))
    engine = served.engine("adaptive")
    assert (engine.info.max_model_len, served.engine("exact").info.max_model_len) == (400, 1024)
    served.answer(engine, [IDS[:250]])
    with pytest.raises(UserError, match="calibrate"):
        served.engine("adaptive", max_model_len=401)


def test_pages_on_disk_are_shared_with_another_window_only_as_far_as_both_reach(make_model, finely, tmp_path):
    models = [make_model("mistral", sliding_window=window) for window in (None, 300)]
    bundle, cached = finely(models[0][0]), []
    for served in (Served(*model, bundle) for model in models):
        engine = served.engine("adaptive", kv_cache_dir=tmp_path)
        cached += served.answer(engine, [IDS[:600]], replace(PARAMS, max_tokens=20))[1]
        engine.runner.tiers.flush()
    assert cached == [0, 2 * PAGE]
