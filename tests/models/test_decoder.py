"""Each family's logits, through the engine that serves, against transformers'."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.choose import choose_backend
from aquaserve.models.decoder import Decoder
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_eos_ids, read_spec
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from aquaserve.worker.request import Request, SamplingParams

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.6,
    "attention_multiplier": 0.05,
}
GRANITE_4 = GRANITE | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 4}
MODELS = {
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"head_dim": 128, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "llama, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral, sharded": ("mistral", {"shard": "200KB", "num_key_value_heads": 1}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN | {"original_max_position_embeddings": 256}}),
    "qwen3": ("qwen3", {"head_dim": 128, "num_key_value_heads": 4}),
    "ministral": ("ministral", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 512}),
    "phi-4": ("phi3", {}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "olmo 2": ("olmo2", {}),
    "granite 3": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}),
    "granite 4, no RoPE": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}),
    "mixtral": ("mixtral", {"shard": "500KB"}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 44, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "olmoe": ("olmoe", EXPERTS | {"hidden_size": 256}),
    "granite-moe": ("granitemoe", GRANITE),
}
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
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "Quantized"),
        ({"head_dim": 80}, "head size of 80"),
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
        ({"model_type": "granitemoehybrid", **GRANITE_4, "num_local_experts": 4}, "beside a shared one"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0], "rope_parameters": YARN}, "some layers have no RoPE"),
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


@pytest.mark.parametrize("name", ["smollm3", "olmo 2", "phi-4", "granite 4"])
def test_a_family_calibrates_and_answers_through_a_prefix_hit_and_preemptions(make_model, calibrate_tiny, name):
    folder, peer = make_model(MODELS[name][0], **MODELS[name][1])
    bundle, model = calibrate_tiny(folder, bits=5.0), load_model(ModelConfig(folder))
    assert max(loss.kl for loss in bundle.losses.values()) < 0.003
    prompts = [tuple(IDS[start:end].tolist()) for start, end in ((0, 250), (9, 255), (2, 250), (1, 251))]
    params = SamplingParams(260, seed=0, logprobs=0, ignore_eos=True)
    for mode, budget, limit in (("exact", 1_900_000, 1e-4), ("adaptive", 1_900_000, 0.1)):
        config = EngineConfig(
            kv_cache=mode, kv_cache_memory_bytes=budget, max_num_batched_tokens=128, max_model_len=512
        )
        engine = Engine(model, config, bundle)
        outputs = list(engine.run(Request(id, prompt, params) for id, prompt in enumerate(prompts)))
        assert engine.stats().preemptions
        for id, prompt in enumerate(prompts):
            own = [output for output in outputs if output.id == id]
            ids = torch.tensor([*prompt, *(output.token for output in own)])
            want = peer(ids[None, :-1]).logits[0, -260:].log_softmax(1).gather(1, ids[-260:, None]).flatten()
            assert (torch.tensor([output.logprob.value for output in own]) - want).abs().mean() < limit
        hit = list(engine.run([Request(id, (*prompt, 5), replace(params, max_tokens=1)) for id in range(2)]))
        assert hit[-1].cached_tokens == 128


def test_a_sliding_window_limits_the_context(make_model):
    folder, _ = make_model("mistral", sliding_window=200)
    info = Engine.load(ModelConfig(folder), EngineConfig()).info
    assert info.max_model_len == 200
    assert "sliding window" in info.summary[-1]
    with pytest.raises(UserError, match="Sliding-window"):
        Engine.load(ModelConfig(folder), EngineConfig(max_model_len=201))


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
