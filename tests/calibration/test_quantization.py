import logging
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

from aquaserve import LLM
from aquaserve.calibration.bundles import with_quantization
from aquaserve.calibration.quantization.fill import weights_loss
from aquaserve.calibration.quantization.gptq import InputStatistics, gptq
from aquaserve.calibration.quantization.int4 import write_int4
from aquaserve.calibration.quantization.store import quantized_folder
from aquaserve.cli.main import main
from aquaserve.config.settings import CACHE_MODES, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.quantized import Grid, nearest
from aquaserve.kv_cache.bundle import save_bundle
from aquaserve.models.loading.model import load_model, open_bundle, weight_bytes
from aquaserve.system.errors import UserError
from aquaserve.worker.request import Request, SamplingParams
from tests.models.families import MODELS

ROWS = torch.randint(3, 301, (5, 256), generator=torch.Generator().manual_seed(0), dtype=torch.int32)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def quantized(folder, method, store=None):
    return ModelConfig(quantized_folder(folder, method, store))


def test_gptq_beats_rounding_on_correlated_inputs_and_copes_with_none():
    rng = torch.Generator().manual_seed(0)
    weight, mixing = torch.randn(2, 50, 200, generator=rng), torch.randn(20, 200, generator=rng)
    weight[:, 0] = 0
    x, unseen = (torch.randn(2, 4000, 20, generator=rng) @ mixing + torch.randn(2, 4000, 200, generator=rng)).unbind()
    inputs = InputStatistics(torch.stack([x.T @ x, torch.zeros(200, 200)]), torch.tensor([len(x), 0]))
    ours, plain = (
        (found.dense() - weight) @ unseen.T for found in (gptq(weight, inputs, 32), nearest(weight, Grid.INT4, 32))
    )
    assert ours[0].norm() < 0.5 * plain[0].norm()
    assert ours[1].norm() < 1.05 * plain[1].norm()
    assert ours[:, 0].abs().max() < 1e-9


@pytest.mark.parametrize(
    "name",
    [
        *("llama, tied, with biases", "phi-3, heads of 96", "mixtral", "granite-moe", "glm-4.5", "gemma 3", "gpt-oss"),
        *("qwen3-next", "qwen3.5-moe", "granite 4 h, moe"),
    ],
)
def test_each_kind_of_layer_is_quantized_at_load_and_loses_as_its_bits_suggest(make_model, tmp_path, monkeypatch, name):
    mixtures = mock.Mock()
    monkeypatch.setattr("aquaserve.models.layers.weights._warn_of_mixture", mixtures)
    family, fields = MODELS[name]
    folder, _ = make_model(family, **fields)
    write_int4(folder, ROWS[:4], tmp_path)
    models = quantized(folder, "int8"), quantized(folder, "fp8"), quantized(folder, "int4", tmp_path)
    int8, fp8, int4 = (weights_loss(ModelConfig(folder), model, ROWS[4:].tolist()).kl for model in models)
    rounded = weights_loss(ModelConfig(folder), quantized(folder, "int4"), ROWS[4:].tolist()).kl
    assert 0 < int8 < int4 < rounded < 0.3 and 0 < fp8 < int4
    assert not mixtures.called
    whole = weight_bytes(ModelConfig(folder))  # in fp32
    assert weight_bytes(models[2]) < weight_bytes(models[0]) < 0.31 * whole


def test_a_bundle_is_for_one_quantization_and_serves_in_every_mode(tiny, tiny_bundle, calibrate_tiny, tmp_path):
    model = quantized(tiny[0], "int4")
    save_bundle(tiny_bundle, tmp_path / "16 bits")
    save_bundle(calibrate_tiny(model.path), tmp_path / "int4")
    for name, other in (("16 bits", model), ("int4", quantized(tiny[0], "int8")), ("int4", ModelConfig(tiny[0]))):
        with pytest.raises(UserError, match="weights"):
            open_bundle(tmp_path / name, other)
    bundle, found = open_bundle(tmp_path / "int4", model), {}
    for mode in CACHE_MODES:
        engine = Engine(load_model(model), EngineConfig(kv_cache=mode, kv_cache_memory_bytes=2**25), bundle)
        request = Request(0, tuple(ROWS.flatten()[:500].tolist()), SamplingParams(1, temperature=0, logprobs=0))
        found[mode] = next(iter(engine.run([request]))).logprob.value
    assert list(found.values()) == pytest.approx([found["exact"]] * 4, abs=0.3)


def test_int4_is_made_once_and_start_up_states_its_loss(tiny, cache, tmp_path, caplog):
    caplog.set_level(logging.INFO, "aquaserve")
    with LLM(tiny[0], quantization="int4", kv_cache="exact", kv_cache_memory_bytes=2**25) as llm:
        assert llm.generate("Hello", max_tokens=3, ignore_eos=True)[0].completion_tokens == 3
    assert "Weights: int4, in groups of 32" in caplog.text and "Measured loss, weights: KL 0.0" in caplog.text
    caplog.clear()
    moved = with_quantization(ModelConfig(shutil.copytree(tiny[0], tmp_path / "copy"), quantization="int4"))
    assert not caplog.text and len(list(cache.glob("quantized/*/loss.json"))) == 1
    assert with_quantization(moved) == moved
    assert load_model(replace(moved, quantization=None)).decoder.spec.quantization.loss.tokens == 1023


def test_doctor_sizes_the_weights_as_they_will_be_held(tmp_path, capsys):
    import transformers

    transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, dtype="bfloat16"
    ).save_pretrained(tmp_path)
    assert main(["doctor", str(tmp_path), "--gpu", "h100", "-q", "fp8"]) == 0
    printed = capsys.readouterr().out
    assert "8,661 MiB of fp8 weights" in printed  # 6.98 billion of 8 bits, and the embedding and head of 16
    assert "quantized     ok" in printed
