import json
import math
import runpy
import subprocess
import sys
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


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.long)], ids=["alone", "torchrun"])
def processes(request):
    return request.param


@pytest.fixture(scope="module")
def trained(processes, tmp_path_factory):
    pytest.importorskip("matplotlib")
    out = tmp_path_factory.mktemp("example")
    words = [json.decoder.__file__, "--out", str(out), "--steps", "8", "--seeds", "2", "--hidden", "64"]
    words += ["--learning-rates", "1e-6", "3e-3"]
    if processes == 1:
        runpy.run_path(str(EXAMPLE))["main"](words)
    else:
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        subprocess.run([sys.executable, *launch, EXAMPLE, *words], check=True, timeout=300)
    return out


def test_the_example_trains_twins_of_equal_size_at_their_best_rates_and_plots_them(trained, processes):
    runs = json.loads((trained / "results.json").read_text())
    assert [(run["kind"], run["seed"]) for run in runs] == [
        (kind, seed) for kind in ("AoE", "AoE, narrow", "routed") for seed in (0, 1)
    ]
    for run in runs:
        assert run["parameters"] == pytest.approx(runs[-1]["parameters"], rel=0.005)
        assert (run["learning_rate"], run["tokens"][-1]) == (3e-3, processes * 8 * 1024)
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
