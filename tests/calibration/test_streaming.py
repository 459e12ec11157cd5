"""Calibration with one layer of the model in memory, and with wide layers cut into slices."""

import weakref

import pytest
import torch
import transformers

from aquaserve.calibration import sizes
from aquaserve.calibration.forecast import shape_only_bundle
from aquaserve.calibration.guard import Widths
from aquaserve.calibration.streamed_reader import streamed_readers
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.evaluation.reader import EngineReader
from aquaserve.kv_cache.bundle import save_bundle
from aquaserve.kv_cache.placement import place
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import load_model, open_bundle
from aquaserve.models.streamed import StreamedDecoder
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import Request, SamplingParams

IDS = torch.randint(3, 301, (3 * PAGE + 70,), generator=torch.Generator().manual_seed(1)).tolist()


def test_a_streamed_reader_finds_what_the_engine_does(tiny, tiny_bundle):
    config = ModelConfig(tiny[0])
    model, tokenizer = load_model(config), Tokenizer.load(tiny[0])
    for path, reader in streamed_readers(config, tiny_bundle).items():
        served = EngineReader(model, tiny_bundle, path, len(IDS), tokenizer).states(IDS)
        assert torch.allclose(reader.states(IDS), served, atol=1e-5), path


def test_no_more_than_two_layers_are_ever_loaded(make_model, calibrate_tiny, monkeypatch):
    loaded, counts, load = weakref.WeakSet(), [], StreamedDecoder.layer

    def counted(self, index):
        loaded.add(layer := load(self, index))
        counts.append(len(loaded))
        return layer

    monkeypatch.setattr(StreamedDecoder, "layer", counted)
    calibrate_tiny(make_model(num_hidden_layers=4)[0])
    assert max(counts) == 2


@pytest.mark.parametrize(
    ("heads", "size", "slices"), [(8, 128, 1), (32, 64, 4), (40, 128, 4), (10, 128, 5), (9, 128, 9)]
)
def test_only_wide_layers_are_sliced(heads, size, slices):
    assert sizes.slices_for(heads, size) == slices


def test_the_codes_of_a_model_without_grouped_heads_stay_small_beside_its_weights(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)  # Llama-2-7B, whose weights take 13.5 GB
    spec = read_spec(tmp_path)
    assert place("aqua", spec.cache_groups, shape_only_bundle(spec, Widths(1.5, 3.5))).code_bytes < 2.2e9


@pytest.fixture(scope="module")
def sliced(make_model, calibrate_tiny, tmp_path_factory):
    folder, reference = make_model(num_attention_heads=8, num_key_value_heads=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizes, "WIDEST_WHOLE", 64)
        save_bundle(calibrate_tiny(folder), path := tmp_path_factory.mktemp("sliced") / "bundle")
    return folder, reference, open_bundle(path, ModelConfig(folder))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("mode", ["adaptive", "aqua", "direct"])
def test_a_sliced_bundle_serves_and_its_pages_come_back_from_disk(sliced, mode, kernels, tmp_path):
    folder, reference, bundle = sliced
    assert (bundle.slices, len(bundle.codes)) == (4, 8)
    want = reference(torch.tensor([IDS])).logits[0].log_softmax(1)
    config = EngineConfig(kv_cache=mode, kv_cache_memory_bytes=2**24, kv_cache_dir=tmp_path, max_num_batched_tokens=200)
    first, second = (Engine(load_model(ModelConfig(folder, kernels=kernels)), config, bundle) for _ in range(2))
    (output,) = first.run([Request(0, tuple(IDS), SamplingParams(0, prompt_logprobs=0))])
    errors = torch.tensor([p.value for p in output.prompt_logprobs]) - want[range(len(IDS) - 1), IDS[1:]]
    assert errors[:PAGE].abs().max() < 1e-4 < errors[PAGE:].std() < 0.1  # scrambled heads would give about 1
    if mode != "direct":
        first.runner.tiers.flush()
        (output,) = second.run([Request(0, tuple(IDS), SamplingParams(1, logprobs=0))])
        assert output.cached_tokens == 3 * PAGE
        assert output.logprob.value == pytest.approx(float(want[-1, output.token]), abs=0.1)
