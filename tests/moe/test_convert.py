import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Trainer, TrainingArguments

from aquaserve.calibration.text import sample_tokens
from aquaserve.cli.main import main
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.layers.early_stopping import EarlyStopping
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import load_model
from aquaserve.moe import AoEForCausalLM, convert, streamed
from aquaserve.system.errors import UserError
from aquaserve.worker.request import Request, SamplingParams

TEXT = Path(json.decoder.__file__)
ROUTED = {"num_experts_per_tok": 2, "intermediate_size": 40}
DELTA_RULE = {
    "num_experts": 6,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "granitemoe": {
        "num_local_experts": 6,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.05,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.7,
    },
    "mixtral": {"num_local_experts": 6, "sliding_window": 300, "intermediate_size": 136},
    "qwen3_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [0],
        "attention_bias": True,
        "norm_topk_prob": True,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 2.0},
    },
    "olmoe": {"num_experts": 6, "norm_topk_prob": False, "hidden_size": 128, "num_attention_heads": 2},
    "qwen3_next": DELTA_RULE,
    "qwen3_5_moe_text": DELTA_RULE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
    "granitemoehybrid": {
        "num_local_experts": 6,
        "shared_intermediate_size": 48,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 6,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
    },
}


@pytest.fixture(scope="module")
def make_source(make_model):
    bpe = ByteLevelBPETokenizer()
    bpe.train([str(TEXT)], 301, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"

    def make(family="granitemoe", dtype=torch.float32, **fields):
        folder, model = make_model(family, dtype, **{**ROUTED, **FAMILIES.get(family, {}), **fields})
        # Training gives activations a large component in common, which the seed relies on. Random weights don't.
        model.get_input_embeddings().weight.data[:, 0] = 12.0
        model.to(dtype).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="module")
def source(make_source):
    return make_source()


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted")
    assert run(source, out) == 0
    return out


@pytest.fixture
def out(tmp_path):
    return tmp_path / "aoe"


@pytest.fixture
def in_fp32(monkeypatch):
    monkeypatch.setattr(streamed, "fastest_dtype", lambda device: torch.float32)


def command(source, out, *flags):
    return [str(word) for word in ("convert", source, "--out", out, "--data", TEXT, "--tokens", 4096, *flags)]


def run(source, out, *flags):
    return main(command(source, out, *flags))


def refusal(capsys, source, out, *flags):
    assert run(source, out, *flags) == 1
    return capsys.readouterr().err.splitlines()[-1]


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def report(folder):
    return json.loads((folder / "conversion.json").read_text())["held_out"]


def fill_disk(patch, after):
    """Lets `after` files be written."""
    allowed = iter(range(after))

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", fsync)


def assert_looks_unfinished(folder):
    with pytest.raises(UserError, match=r"config\.json"):
        read_spec(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_by_default_a_converted_model_predicts_as_its_source_does(family, make_source, out, in_fp32):
    source = make_source(family)
    assert run(source, out) == 0
    routed, aoe = map(AutoModelForCausalLM.from_pretrained, (source, out))
    assert isinstance(aoe, AoEForCausalLM)
    ids = torch.arange(3, 259)[None]
    expected = routed(ids).logits[0].log_softmax(1)
    assert (aoe(ids).logits[0].log_softmax(1) - expected).abs().amax(1).quantile(0.95) < 1e-3
    assert report(out)["agreement"] > 0.999

    engine = Engine(load_model(ModelConfig(out)), EngineConfig(max_model_len=128, max_num_seqs=1))
    outputs = list(engine.run([Request(0, tuple(range(3, 40)), SamplingParams(4, temperature=0, logprobs=0))]))
    ids = torch.tensor([[*range(3, 40), *(output.token for output in outputs)]])
    expected = routed(ids).logits[0, 36:-1].log_softmax(1).amax(1)
    assert [output.logprob.value for output in outputs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert all(isinstance(layer.w_down, EarlyStopping) for layer in engine.decoder.expert_layers())
    assert all((layer.w_up is None) == (family != "mixtral") for layer in engine.decoder.expert_layers())

    aoe.train()(ids, labels=ids).loss.backward()
    assert [name for name, weight in aoe.named_parameters() if not weight.grad.any()] == []


def test_a_wider_w_down_loses_less_and_one_width_keeps_the_number_of_parameters(source, out, tmp_path):
    wider = tmp_path / "wider"
    assert run(source, out, "--d-low", 4) == run(source, wider, "--d-low", 28) == 0
    assert 0 < report(wider)["kl"] < 0.9 * report(out)["kl"]
    assert report(out)["kl"] < 0.02  # 0.035 if W_p makes up for nothing
    sides = report(wider)
    assert sides["converted"]["parameters"] == pytest.approx(sides["source"]["parameters"], rel=0.005)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_a_converted_model_fine_tunes_as_its_source_does_at_the_same_learning_rate(source, converted, tmp_path):
    rows = [
        {"input_ids": row, "labels": row} for row in sample_tokens(ModelConfig(source), 4096, TEXT).long().view(-1, 64)
    ]
    settings = TrainingArguments(
        tmp_path, learning_rate=1e-3, max_steps=24, save_strategy="no", report_to=[], use_cpu=True
    )
    losses = []
    for folder in (source, converted):
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(folder), settings, train_dataset=rows[8:])
        before = trainer.evaluate(rows[:8])["eval_loss"]
        trainer.train()
        losses.append(trainer.evaluate(rows[:8])["eval_loss"])
    assert losses[0] < 0.95 * before
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


def test_a_recurrent_model_trains_on_rows_padded_on_the_right_and_refuses_what_it_would_get_wrong(make_source, out):
    assert run(make_source("qwen3_next"), out) == 0
    aoe, ids = AutoModelForCausalLM.from_pretrained(out), torch.arange(3, 12)[None]
    padded = F.pad(ids, (0, 3))
    torch.testing.assert_close(aoe(padded, padded != 0).logits[:, :9], aoe(ids).logits, atol=1e-4, rtol=0)
    assert aoe.generate(ids, max_new_tokens=1, use_cache=False)[0, -1] == aoe(ids).logits[0, -1].argmax()
    for arguments in ({"attention_mask": ids > 4}, {"position_ids": ids % 5}):
        with pytest.raises(ValueError, match="one text a row"):
            aoe(ids, **arguments)
    with pytest.raises(ValueError, match="use_cache=False"):
        aoe.generate(ids, max_new_tokens=2)


def test_the_report_says_what_transformers_measures_on_the_held_out_text(source, out, in_fp32, capsys):
    assert run(source, out, "--d-low", 8) == 0
    found, ids = report(out), sample_tokens(ModelConfig(source), 4096, TEXT)[:: convert.HELD_OUT].long()
    routed, aoe = map(AutoModelForCausalLM.from_pretrained, (source, out))
    old, new = (model(ids).logits[:, :-1].flatten(0, 1).detach().log_softmax(1) for model in (routed, aoe))
    assert found["kl"] == pytest.approx(F.kl_div(new, old, reduction="batchmean", log_target=True).item(), rel=0.01)
    for side, model, logprobs in (("source", routed, old), ("converted", aoe, new)):
        perplexity = F.nll_loss(logprobs, ids[:, 1:].flatten()).exp().item()
        assert found[side]["perplexity"] == pytest.approx(perplexity, rel=1e-4)
        assert found[side]["parameters"] == model.num_parameters()

    norms = aoe(ids, output_router_logits=True).router_logits
    loads = torch.stack([layer.topk(2).indices.flatten().bincount(minlength=6) for layer in norms]).float()
    assert found["converted"]["busiest_load"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean().item(), rel=0.01)
    assert found["source"]["expert_multiply_adds"] == 2 * (6 * 96 + 2 * 3 * 96 * 40)
    assert found["converted"]["expert_multiply_adds"] == pytest.approx(
        2 * (6 * 96 + 2 * (96 * 8 + (8 + 2 * 96) * 40)), rel=0.01
    )  # only the two chosen experts read W_down
    assert found["converted"]["multiply_adds"] - found["converted"]["expert_multiply_adds"] == 96 * (2 * 768 + 301)
    assert 0.99 < found["seed_share"] <= 1
    printed = capsys.readouterr().out
    assert f"{found['kl']:.4f}" in printed
    assert "neither faster nor better" in printed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_stay_16_bit_and_still_choose_as_the_router_did(dtype, make_source, out):
    assert run(make_source(dtype=dtype), out) == 0
    assert AutoModelForCausalLM.from_pretrained(out).dtype == read_spec(out).heads.dtype == dtype
    assert report(out)["agreement"] > 0.98


def test_the_tokenizer_and_its_chat_template_come_along(source, converted):
    chat = [{"role": "user", "content": "def decode(self, s): 12345"}]
    old, new = (AutoTokenizer.from_pretrained(folder).apply_chat_template(chat) for folder in (source, converted))
    assert old == new


def test_without_data_the_model_writes_its_own_text(source, out):
    assert main(["convert", str(source), "--out", str(out), "--tokens", "256"]) == 0
    assert json.loads((out / "conversion.json").read_text())["text"] == "written by the source"
    assert report(out)["tokens"] == 128


def test_a_model_too_large_to_write_its_own_text_asks_for_data(source, out, monkeypatch, capsys):
    monkeypatch.setattr(convert, "best_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(convert, "available_memory", lambda: 1000)
    assert main(["convert", str(source), "--out", str(out)]) == 1
    assert "--data" in capsys.readouterr().err


def test_a_conversion_that_is_killed_resumes_and_ends_in_the_same_files(source, converted, out, monkeypatch):
    dies_in_the_second_layers_write = (
        "import os, signal, sys\n"
        "from aquaserve.cli.main import main\n"
        "writes = iter(range(3))\n"
        "os.fsync = lambda _: next(writes, None) is None and os.kill(os.getpid(), signal.SIGKILL)\n"
        "main(sys.argv[1:])"
    )
    script = [sys.executable, "-c", dies_in_the_second_layers_write, *command(source, out)]
    assert subprocess.run(script, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert_looks_unfinished(out)

    distilled, distil = [], convert.distil
    monkeypatch.setattr(convert, "distil", lambda *args: distilled.append(args) or distil(*args))
    assert run(source, out) == 0
    assert len(distilled) == 1
    assert files(out) == files(converted)


@pytest.mark.parametrize("written", [0, 1, 3, 5, 8])
def test_a_disk_that_fills_leaves_no_model_and_the_command_resumes(written, source, converted, out, capsys):
    with pytest.MonkeyPatch.context() as patch:
        fill_disk(patch, written)
        assert "No space left on device" in refusal(capsys, source, out)
    assert_looks_unfinished(out)
    assert run(source, out) == 0
    assert files(out) == files(converted)


def test_a_disk_without_room_is_refused_before_any_work(source, out, monkeypatch, capsys):
    usage = shutil.disk_usage(out.parent)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    assert "1 MiB free" in refusal(capsys, source, out)
    assert not out.exists()


def test_resuming_with_other_settings_is_refused_and_loses_nothing(source, make_source, out, monkeypatch, capsys):
    fill_disk(monkeypatch, 3)
    refusal(capsys, source, out)
    before = files(out)
    assert "--d-low was 41, not 9" in refusal(capsys, source, out, "--d-low", 9)
    assert "--tokens was 4096, not 2048" in refusal(capsys, source, out, "--tokens", 2048)
    assert "whose --data was" in refusal(capsys, source, out, "--data", __file__)
    assert "whose model was" in refusal(capsys, make_source(seed=1), out)
    assert files(out) == before


def test_two_conversions_do_not_share_a_folder(source, out, capsys):
    (out / ".unfinished").mkdir(parents=True)
    with FileLock(out / ".unfinished" / "lock"):
        assert "Another conversion" in refusal(capsys, source, out)


def test_an_occupied_destination_is_left_alone(source, converted, capsys):
    for folder, out in ((converted, converted), (source, source), (source, source / "config.json")):
        before = files(folder)
        assert "is occupied" in refusal(capsys, source, out)
        assert files(folder) == before


def test_only_routed_models_are_converted(make_source, converted, out, capsys):
    assert "is a dense model" in refusal(capsys, make_source("llama"), out)
    assert "is a dense model" in refusal(capsys, make_source("qwen3_moe", mlp_only_layers=[0, 1]), out)
    assert "already an Autonomy-of-Experts model" in refusal(capsys, converted, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("glm4_moe", {"n_routed_experts": 6, "moe_intermediate_size": 24}, "biased sigmoids"),
        ("gpt_oss", {"num_local_experts": 6}, "clamped gate"),
    ],
)
def test_experts_that_aoe_cannot_express_are_refused_by_name(family, fields, cause, make_source, out, capsys):
    message = refusal(capsys, make_source(family, **fields), out)
    assert family in message and cause in message


@pytest.mark.parametrize("d_low", [-3, 0, 1, 42])
def test_a_d_low_out_of_range_is_refused_with_the_range(d_low, source, out, capsys):
    assert "from 2 to 41" in refusal(capsys, source, out, "--d-low", d_low)
    assert not out.exists()


def test_too_little_text_is_refused_and_leaves_nothing_behind(source, out, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("Too short.")
    assert "short.txt has" in refusal(capsys, source, out, "--data", tmp_path / "short.txt")
    assert not out.exists()


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_a_stored_head_is_kept_if_it_differs_from_the_embedding_that_it_is_tied_to(factor, make_source, out):
    source = make_source()
    tensors = load_file(source / "model.safetensors")
    head = tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert run(source, out) == 0
    aoe = AutoModelForCausalLM.from_pretrained(out)
    assert torch.equal(aoe.lm_head.weight, head)
    assert aoe.config.tie_word_embeddings == (factor == 1)
