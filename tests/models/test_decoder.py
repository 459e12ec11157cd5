"""Each family's logits, through the engine that serves, against transformers'."""

import json
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from aquaserve.calibration.bundles import locate_files
from aquaserve.config.settings import Config, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.choose import choose_backend
from aquaserve.models.decoder import Decoder
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_eos_ids, read_spec
from aquaserve.system.errors import UserError
from aquaserve.worker.request import Request, SamplingParams
from tests.models.families import DELTA, GLM, LLAMA3, MAMBA, MODELS, YARN, long_rope

IDS = torch.randint(301, (300,), generator=torch.Generator().manual_seed(0))


def served_logits(folder, ids, **model):
    """Prefill in uneven chunks, and then a single token."""
    config = EngineConfig(max_model_len=len(ids), max_num_batched_tokens=(len(ids) - 1) // 2, max_num_seqs=1)
    engine = Engine.load(ModelConfig(folder, **model), config)
    (output,) = engine.run([Request(0, tuple(ids.tolist()), SamplingParams(max_tokens=0, hidden_states=True))])
    return torch.cat([engine.decoder.logits(part).float().cpu() for part in output.hidden_states])


def error(got, want):
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_transformers_logits(make_model, name, kernels):
    family, fields = MODELS[name]
    folder, model = make_model(family, **fields)
    assert error(served_logits(folder, IDS[:299], kernels=kernels), model(IDS[None, :299]).logits[0]) < 2e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_are_no_further_from_the_truth_than_in_transformers(make_model, dtype):
    folder, model = make_model(dtype=dtype)
    assert read_spec(folder).heads.dtype == dtype
    truth = model(IDS[None]).logits[0]
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(IDS[None]).logits[0].detach().float()
    assert error(served_logits(folder, IDS), truth) < 1.2 * error(theirs, truth)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        (
            "llama",
            {"max_position_embeddings": 2**17, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}},
        ),
        (
            "qwen2",
            {"max_position_embeddings": 2**15, "rope_parameters": YARN | {"original_max_position_embeddings": 2**15}},
        ),
    ],
)
def test_scaled_rope_gives_transformers_logits_up_to_position_131071(make_model, family, fields):
    folder, model = make_model(family, head_dim=128, **fields)
    spec, ops = read_spec(folder), choose_backend()
    assert spec.max_length == 2**17
    positions = torch.tensor([0, 1, 127, 128, 8191, 8192, 40_000, 99_999, 131_070, 131_071], dtype=torch.int32)
    attention = CachelessAttention(spec, positions.to(ops.device))
    decoder, ids = Decoder(spec, Checkpoint(folder), ops), IDS[: len(positions)]
    got = decoder.logits(decoder.forward(ids.to(ops.device, torch.int32), attention)).cpu()
    want = model(ids[None], position_ids=positions[None].long(), attention_mask=torch.ones(1, len(ids))).logits[0]
    assert error(got, want) < 2e-5


@pytest.mark.real_model
def test_smollm2_gives_transformers_logits(smollm):
    ids = torch.tensor(AutoTokenizer.from_pretrained(smollm)(json.__doc__).input_ids[:301])
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)(ids[None]).logits[0]
    assert error(served_logits(smollm, ids, dtype="float32"), want) < 2e-5
    got = served_logits(smollm, ids).log_softmax(1)
    assert torch.nn.functional.kl_div(got, want.softmax(1), reduction="batchmean") < 1e-3


def edit(folder, name="config.json", **fields):
    old = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    (folder / name).write_text(json.dumps(old | fields))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"head_dim": 512}, "head size of 512"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"clip_qkv": 8.0}, "clip_qkv"),
        ({"is_causal": False}, "is_causal"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"kv_lora_rank": 512}, "Latent attention"),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}},
            "mrope_section",
        ),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "granitemoehybrid", **MAMBA, "mamba_n_groups": 3}, "mamba_n_groups"),
        ({"model_type": "granitemoehybrid", **MAMBA, "time_step_limit": [0.0, 1.0]}, "time_step_limit"),
        ({"model_type": "granitemoehybrid", **MAMBA, "layer_types": ["mamba"] * 3}, "no layer attends"),
        ({"model_type": "qwen3_next", **DELTA, "linear_conv_kernel_dim": 2}, "convolution of 2"),
        ({"model_type": "qwen3_next", **DELTA, "linear_value_head_dim": 48}, "head size of 48"),
        ({"model_type": "qwen3_next", **DELTA, "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "glm4_moe", **GLM, "n_group": 2}, "n_group"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5.0}, "swiglu_limit"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "not supported, such as model.layers.1"),
        ({"vocab_size": 400}, r"embed_tokens.weight has the shape \[301, 96\]"),
        ({"hidden_size": "wide"}, "not valid"),
    ],
)
def test_what_we_would_get_wrong_is_refused_by_name(make_model, fields, named):
    folder, _ = make_model()
    edit(folder, **fields)
    with pytest.raises(UserError, match=named):
        Engine.load(ModelConfig(folder), EngineConfig())


def test_a_mistral_config_with_layer_types_is_ministrals(make_model):
    folder, model = make_model(*MODELS["ministral"][:1], **MODELS["ministral"][1])
    edit(folder, model_type="mistral")
    assert error(served_logits(folder, IDS[:9]), model(IDS[None, :9]).logits[0]) < 2e-5


@pytest.mark.parametrize(("family", "window", "reason"), [("mistral", 100, "under 128"), ("llama", 200, "disagree")])
def test_a_window_that_cannot_slide_limits_the_context(make_model, family, window, reason):
    folder, _ = make_model(family, sliding_window=window)
    info = Engine.load(ModelConfig(folder), EngineConfig(kv_cache_memory_bytes=2**22)).info
    assert info.max_model_len == window
    assert "sliding window" in info.summary[-1]
    with pytest.raises(UserError, match=reason):
        Engine.load(ModelConfig(folder), EngineConfig(max_model_len=window + 1))


def test_long_rope_has_its_short_factors_if_no_context_will_be_long(make_model, tmp_path, monkeypatch):
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path))
    folder, model = make_model("phi3", **long_rope(64, 0.75))
    for length in (128, 129):
        located = locate_files(Config.from_settings({"model": folder, "max_model_len": length})).model
        assert error(served_logits(located.path, IDS[:length]), model(IDS[None, :length]).logits[0]) < 2e-5


@pytest.mark.parametrize(("name", "extra"), [("glm-4.5", "model.layers.2.enorm.weight"), ("qwen3.5", "mtp.fc.weight")])
def test_the_layers_that_draft_later_tokens_are_left_unread(make_model, name, extra):
    folder, model = make_model(MODELS[name][0], **MODELS[name][1])
    file = folder / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items()} | {extra: torch.ones(9)}, file)
    assert error(served_logits(folder, IDS[:9]), model(IDS[None, :9]).logits[0]) < 2e-5


def test_damaged_missing_and_quantized_weights_are_named(make_model):
    folder, _ = make_model()
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.float8_e4m3fn)}, file)
    with pytest.raises(UserError, match="float8"):
        Engine.load(ModelConfig(folder), EngineConfig())
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="cut short"):
        Checkpoint(folder)
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(UserError, match="Git LFS pointer"):
        Checkpoint(folder)
    file.unlink()
    with pytest.raises(UserError, match="missing"):
        Checkpoint(folder)


def test_a_fingerprint_follows_the_weights_and_not_their_files(make_model):
    prints = [Checkpoint(make_model(**fields)[0]).fingerprint() for fields in ({}, {"shard": "100KB"}, {"seed": 1})]
    assert prints[0] == prints[1] != prints[2]


def test_every_config_can_name_an_end_of_text(make_model):
    folder, _ = make_model()
    edit(folder, "generation_config.json", eos_token_id=[5, 6, 9999])
    edit(folder, "tokenizer_config.json", eos_token={"content": "<end>"})
    edit(folder, "tokenizer.json", added_tokens=[{"id": 7, "content": "<end>"}, {"id": 8, "content": "<other>"}])
    assert read_eos_ids(folder, 301) == {2, 5, 6, 7}


def test_a_head_that_differs_from_the_embedding_counts_though_the_config_ties_them(make_model):
    folder, model = make_model()
    edit(folder, tie_word_embeddings=True)
    assert error(served_logits(folder, IDS[:9]), model(IDS[None, :9]).logits[0]) < 2e-5


def test_a_shard_of_many_small_tensors_is_opened_once_for_all_of_them(make_model):
    checkpoint = Checkpoint(make_model("mixtral")[0])
    with mock.patch("aquaserve.models.loading.checkpoint.safe_open", wraps=safe_open) as opened:
        assert {name: list(tensor.shape) for name, tensor in checkpoint.items()} == checkpoint.shapes
    assert opened.call_count == 1 < len(checkpoint)
