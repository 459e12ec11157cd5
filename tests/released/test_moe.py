"""`aquaserve.moe` exports the release's two classes, which take its arguments."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import aquaserve.moe
from aquaserve.moe import AoEConfig, AoEForCausalLM
from tests.released.aoe_fields import FIELDS

DEFAULTS = {
    "model_type": "aquaserve_aoe",
    "vocab_size": 32000,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "sliding_window": None,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
    "qk_norm": None,
    "attention_bias": False,
    "attention_multiplier": None,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "d_low": 256,
    "d_wide": 3840,
    "norm_topk_prob": True,
    "balance_loss_coef": 0.01,
    "mlp_only_layers": [],
    "intermediate_size": None,
}
IDS = torch.arange(3, 23).view(2, 10)


@pytest.fixture
def aoe():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AoEForCausalLM(config=AoEConfig(**FIELDS)).eval()


def test_the_package_exports_its_two_names():
    assert {"AoEConfig", "AoEForCausalLM"} <= set(aquaserve.moe.__all__)


@pytest.mark.parametrize(("given", "expected"), [({}, DEFAULTS), (FIELDS, FIELDS), ({"eos_token_id": 5},) * 2])
def test_a_config_has_the_fields_that_it_was_given_or_their_defaults(given, expected):
    config = AoEConfig(**given)
    assert {name: getattr(config, name) for name in expected} == expected


def test_the_auto_classes_know_the_model(aoe, tmp_path):
    aoe.save_pretrained(tmp_path)
    assert type(AutoConfig.from_pretrained(tmp_path)) is AoEConfig
    assert type(AutoModelForCausalLM.from_config(aoe.config)) is AoEForCausalLM
    for loader in (AutoModelForCausalLM, AoEForCausalLM):
        torch.testing.assert_close(loader.from_pretrained(tmp_path)(IDS).logits, aoe(IDS).logits)


def test_the_parameters_have_the_names_and_shapes_of_a_checkpoint(aoe):
    shapes = {name: tuple(weight.shape) for name, weight in aoe.model.layers[1].mlp.named_parameters()}
    assert shapes == {"w_down": (4, 8, 96), "w_up": (4, 40, 8), "w_p": (4, 40, 96), "w_o": (4, 96, 40)}
    assert aoe.get_parameter("model.layers.1.mlp.w_down") is aoe.model.layers[1].mlp.w_down
    assert aoe.get_input_embeddings().weight is aoe.get_output_embeddings().weight
    aoe.set_input_embeddings(other := torch.nn.Embedding(301, 96))
    assert aoe.get_input_embeddings() is other


def test_forward_takes_its_arguments_by_name_and_in_order(aoe):
    arguments = {
        "input_ids": None,
        "attention_mask": torch.ones_like(IDS),
        "position_ids": torch.arange(10).expand(2, 10),
        "cache": None,
        "inputs_embeds": aoe.get_input_embeddings()(IDS),
        "labels": IDS,
        "use_cache": False,
        "output_hidden_states": True,
        "output_router_logits": True,
        "logits_to_keep": torch.arange(10),
        "past_key_values": None,
    }
    for output in (aoe(**arguments), aoe(*arguments.values())):
        torch.testing.assert_close(output.logits, aoe(input_ids=IDS).logits)
        assert [state.shape for state in output.hidden_states] == [(2, 10, 96)] * 4
        assert [norms.shape for norms in output.router_logits] == [(20, 4)] * 2
        assert output.loss > 0 and output.aux_loss > 0
    (logits,) = aoe(IDS, logits_to_keep=1, use_cache=False, return_dict=False)
    torch.testing.assert_close(logits, output.logits[:, -1:])


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_forward_continues_from_a_cache_under_either_name(aoe, name):
    cache = {name: DynamicCache()}
    aoe(IDS[:, :6], **cache)
    torch.testing.assert_close(aoe(IDS[:, 6:], **cache).logits, aoe(IDS).logits[:, 6:])


def test_forward_without_inputs_is_a_value_error(aoe):
    with pytest.raises(ValueError):
        aoe()


def test_generate_ignores_padding(aoe):
    padded = torch.nn.functional.pad(IDS, (3, 0))
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    plain, masked = aoe.generate(IDS, **options), aoe.generate(padded, attention_mask=padded != 0, **options)
    assert plain.sequences.shape == (2, 14)
    torch.testing.assert_close(masked.logits, plain.logits, atol=1e-4, rtol=0)


def test_training_adds_the_balance_loss_and_reaches_every_parameter(aoe):
    plain = aoe(IDS, labels=IDS).loss
    aoe.train().gradient_checkpointing_enable()
    output = aoe(IDS, labels=IDS)
    torch.testing.assert_close(output.loss, plain + FIELDS["balance_loss_coef"] * output.aux_loss)
    torch.testing.assert_close(aoe(IDS, labels=IDS, num_items_in_batch=36).loss, output.loss / 2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = aoe(IDS, labels=IDS).loss
    loss.backward()
    assert [name for name, weight in aoe.named_parameters() if not weight.grad.any()] == []
