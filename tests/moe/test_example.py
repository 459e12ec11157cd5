import json
import math
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.model import load_model
from aquaserve.tokenizer.loading import load_tokenizer
from aquaserve.worker.request import Request, SamplingParams

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain_aoe.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    pytest.importorskip("matplotlib")
    out = tmp_path_factory.mktemp("example")
    runpy.run_path(str(EXAMPLE))["main"]([json.decoder.__file__, "--out", str(out), "--steps", "8"])
    return out


def test_the_example_trains_twins_of_equal_size_and_plots_them(trained):
    aoe, routed = json.loads((trained / "results.json").read_text())
    assert aoe["parameters"] == pytest.approx(routed["parameters"], rel=0.005)
    for run in (aoe, routed):
        assert run["losses"][-1] < run["losses"][0] < math.log(1024) + 0.1
        assert [sum(load) for load in run["loads"]] == pytest.approx([1, 1])
    assert (trained / "training.png").read_bytes().startswith(b"\x89PNG")


def test_the_engine_continues_a_text_from_the_examples_checkpoint_as_transformers_does(trained):
    prompt = load_tokenizer(trained)("def decode(self").input_ids
    engine = Engine(load_model(ModelConfig(trained)), EngineConfig(max_model_len=128, max_num_seqs=1))
    outputs = list(engine.run([Request(0, tuple(prompt), SamplingParams(4, temperature=0, logprobs=0))]))
    ids = torch.tensor([prompt + [output.token for output in outputs]])
    expected = AutoModelForCausalLM.from_pretrained(trained)(ids).logits[0, -5:-1].log_softmax(1).amax(1)
    assert [output.logprob.value for output in outputs] == pytest.approx(expected.tolist(), abs=1e-3)
