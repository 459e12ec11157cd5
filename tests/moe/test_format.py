"""The checkpoint's versions, spelled out. Every release must open them, so add later versions and leave these."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import aquaserve.moe
from aquaserve.kernels.reference.backend import ReferenceBackend
from aquaserve.models.decoder import Decoder
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.system.errors import UserError

CONFIG = {
    "model_type": "aquaserve_aoe",
    "architectures": ["AoEForCausalLM"],
    "format_version": 1,
    "dtype": "float32",
    "vocab_size": 6,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "sliding_window": None,
    "rms_norm_eps": 0.01,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "qk_norm": "head",
    "attention_bias": True,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.5,
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "d_low": 5,
    "d_wide": 9,
    "norm_topk_prob": False,
    "balance_loss_coef": 0.01,
    "mlp_only_layers": [0],
    "intermediate_size": 7,
}
IN_EVERY_LAYER = {
    "input_layernorm.weight": [16],
    "self_attn.q_proj.weight": [128, 16],
    "self_attn.q_proj.bias": [128],
    "self_attn.k_proj.weight": [64, 16],
    "self_attn.k_proj.bias": [64],
    "self_attn.v_proj.weight": [64, 16],
    "self_attn.v_proj.bias": [64],
    "self_attn.o_proj.weight": [16, 128],
    "self_attn.o_proj.bias": [16],
    "self_attn.q_norm.weight": [64],
    "self_attn.k_norm.weight": [64],
    "post_attention_layernorm.weight": [16],
}
SHAPES = {
    "model.embed_tokens.weight": [6, 16],
    **{f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in IN_EVERY_LAYER.items()},
    "model.layers.0.mlp.gate_proj.weight": [7, 16],
    "model.layers.0.mlp.up_proj.weight": [7, 16],
    "model.layers.0.mlp.down_proj.weight": [16, 7],
    "model.layers.1.mlp.w_down": [4, 5, 16],
    "model.layers.1.mlp.w_up": [4, 9, 5],
    "model.layers.1.mlp.w_p": [4, 9, 16],
    "model.layers.1.mlp.w_o": [4, 16, 9],
    "model.norm.weight": [16],
    "lm_head.weight": [6, 16],
}
IDS = [3, 1, 4, 1, 5, 0, 2]
LAST_LOGITS = [-4.28685, 0.90384, 2.90464, -3.88896, 0.38951, -0.27592]  # as first released


def write(folder, **changes):
    def values(seed, name, shape):
        """Irregular, and independent of any random generator's future."""
        n = torch.arange(torch.Size(shape).numel()) + 100 * seed
        return ((n * n * 37 + n * 11) % 1009 / 1009 - 0.5 + ("norm" in name)).view(shape)

    tensors = {name: values(seed, name, shape) for seed, (name, shape) in enumerate(SHAPES.items())}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def test_a_version_1_checkpoint_is_served_with_the_logits_it_always_had(tmp_path):
    spec, cpu = read_spec(write(tmp_path)), torch.device("cpu")
    decoder = Decoder(spec, Checkpoint(tmp_path), ReferenceBackend(cpu))
    logits = decoder.logits(decoder.forward(torch.tensor(IDS), CachelessAttention(spec, torch.arange(len(IDS)))))
    assert logits[-1].tolist() == pytest.approx(LAST_LOGITS, abs=1e-4)


def test_a_version_1_checkpoint_opens_for_training_with_the_logits_it_always_had(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write(tmp_path))
    assert isinstance(model, aquaserve.moe.AoEForCausalLM)
    assert model(torch.tensor([IDS])).logits[0, -1].tolist() == pytest.approx(LAST_LOGITS, abs=1e-4)


def test_in_version_2_rest_scale_stands_for_smaller_columns_of_w_down_and_larger_ones_of_w_up(tmp_path):
    tensors = load_file(write(tmp_path, format_version=2, rest_scale=0.25) / "model.safetensors")
    tensors["model.layers.1.mlp.w_down"][:, 1:] *= 4
    tensors["model.layers.1.mlp.w_up"][..., 1:] /= 4
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model(torch.tensor([IDS])).logits[0, -1].tolist() == pytest.approx(LAST_LOGITS, abs=1e-4)


def test_in_version_2_a_parent_type_says_how_the_other_fields_are_read(tmp_path):
    plain = {
        "attention_multiplier": None,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }
    ids = torch.tensor([IDS])
    expected = AutoModelForCausalLM.from_pretrained(write(tmp_path, **plain))(ids).logits
    # Qwen3 normalizes each head's query and key, and has no multipliers.
    child = AutoModelForCausalLM.from_pretrained(
        write(tmp_path, format_version=2, parent_type="qwen3_moe", qk_norm=None)
    )
    torch.testing.assert_close(child(ids).logits, expected)


def test_a_config_is_version_2_only_if_it_uses_what_that_added():
    versions = [
        aquaserve.moe.AoEConfig(**fields).format_version
        for fields in ({}, {"rest_scale": 0.5}, {"parent_type": "olmoe"})
    ]
    assert versions == [1, 2, 2]


def test_a_checkpoint_from_a_later_release_asks_for_an_upgrade(tmp_path):
    with pytest.raises(UserError, match=r"format version 999.*Upgrade"):
        read_spec(write(tmp_path, format_version=999))
