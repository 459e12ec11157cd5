import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from aquaserve.config.settings import ModelConfig
from aquaserve.kernels.choose import choose_backend
from aquaserve.kernels.quantized import QuantizedMatrix
from aquaserve.models.decoder import Decoder
from aquaserve.models.layers import weights
from aquaserve.models.layers.attention import CachelessAttention
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.hub import locate_model
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from tests.models.families import MODELS
from tests.models.quantized_checkpoints import by_awq, by_compressed_tensors, by_gptq, in_fp8_blocks

IDS = torch.randint(3, 301, (140,), generator=torch.Generator().manual_seed(0))
WIDTHS = {"hidden_size": 256, "intermediate_size": 384}
PRESETS = "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4", "MXFP4A16", "MXFP8A16"
WRITERS = {preset: partial(by_compressed_tensors, preset=preset) for preset in PRESETS} | {
    "fp8 blocks": in_fp8_blocks,
    "awq": by_awq,
    "gptq": by_gptq,
    "gptq, 8 bits": partial(by_gptq, bits=8),
    "gptq v2": partial(by_gptq, form="gptq_v2"),
}


def logits(folder, kernels):
    """Also returns the decoder."""
    spec, ops = read_spec(folder), choose_backend(kernels)
    decoder, ids = Decoder(spec, Checkpoint(folder), ops), IDS.to(ops.device, torch.int32)
    context = CachelessAttention(spec, torch.arange(len(IDS), device=ops.device))

    class Contiguous:
        def __getattr__(self, name):
            return lambda *arguments: getattr(context, name)(*arguments).contiguous()

    return decoder.logits(decoder.forward(ids, Contiguous())).cpu(), decoder


def error(got, want):
    return float((got - want).norm() / want.norm())


def holds_to_transformers(folder, write, tmp_path):
    shutil.copytree(folder, plain := tmp_path / "plain")
    save_file({name: w.contiguous() for name, w in write(folder).items()}, plain / "model.safetensors")
    want = transformers.AutoModelForCausalLM.from_pretrained(plain)(IDS[None]).logits[0].detach()
    got, decoder = logits(folder, "reference")
    assert error(got, want) < 2e-3
    layer = decoder.layers[0]
    ends = layer.mixer.products()[0].matrix, layer.mixer.out, layer.products()[-1].matrix
    assert all(isinstance(matrix, QuantizedMatrix) for matrix in ends)
    # Where a near tie goes to another expert, a whole row differs.
    rows = (logits(folder, "cpu")[0] - want).norm(dim=1) / want.norm(dim=1)
    assert rows.median() < 0.04


@pytest.mark.parametrize("form", WRITERS)
def test_each_format_gives_the_logits_of_the_weights_that_it_stands_for(make_model, tmp_path, form):
    holds_to_transformers(make_model(**WIDTHS, attention_bias=True)[0], WRITERS[form], tmp_path)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("mixtral", "gptq"),
        ("qwen3-moe", "awq"),
        ("olmoe", "fp8 blocks"),
        ("qwen3-next", "gptq, 8 bits"),
        ("glm-4.5", "gptq"),
        ("phi-4-mini", "W4A16_ASYM"),
        ("qwen3, heads of 80", "gptq"),
        ("smollm3, yarn", "FP8"),
    ],
)
def test_experts_and_rearranged_heads_stay_quantized(make_model, tmp_path, name, form):
    family, fields = MODELS[name]
    wider = {key: 128 for key in ("moe_intermediate_size", "shared_expert_intermediate_size") if key in fields}
    folder, _ = make_model(family, **WIDTHS | fields | wider | {"shard": "1GB"})
    holds_to_transformers(folder, WRITERS[form], tmp_path)


def test_gpt_oss_in_mxfp4_is_what_transformers_makes_of_it(make_model):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    family, fields = MODELS["gpt-oss"]
    (folder, peer), rng = make_model(family, **fields | {"intermediate_size": 64}), torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=rng, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], generator=rng, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        peer.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(tensors, folder / "model.safetensors")
    describe(folder, {"quant_method": "mxfp4"})
    assert error(logits(folder, "reference")[0], peer(IDS[None]).logits[0]) < 1e-4


def describe(folder, config):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))


def test_layers_of_one_product_that_differ_in_form_are_still_right(make_model, tmp_path, caplog):
    weights._warn_of_mixture.cache_clear()
    caplog.set_level("WARNING", "aquaserve")
    folder, peer = make_model(**WIDTHS)
    name, before = "model.layers.0.self_attn.v_proj.weight", load_file(folder / "model.safetensors")
    peer.load_state_dict(in_fp8_blocks(folder) | {name: before[name]})
    tensors = load_file(folder / "model.safetensors") | {name: before[name]}
    del tensors[f"{name}_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    assert error(logits(folder, "reference")[0], peer(IDS[None]).logits[0]) < 2e-3
    assert "held unquantized" in caplog.text


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights or {"num_bits": 4}}}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "bits": 3}, "int3"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 2}}}, "int2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "group_size": 24}, "groups of 24"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "can't be read"),
        (group(type="float", num_bits=6), "float6"),
        (group() | {"format": "marlin-24"}, "marlin-24"),
        (group() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_any_other_format_is_refused_by_name_from_the_config_alone(tiny, tmp_path, config, named):
    shutil.copy(tiny[0] / "config.json", tmp_path)
    describe(tmp_path, config)
    with pytest.raises(UserError, match=named):
        locate_model(ModelConfig(tmp_path), weights=False)


def test_modelopts_file_gguf_and_a_flag_that_contradicts_the_checkpoint_are_named(tiny, tmp_path):
    def refused(named, name=tmp_path, **settings):
        with pytest.raises(UserError, match=named):
            load_model(locate_model(ModelConfig(name, **settings)))

    shutil.copy(tiny[0] / "config.json", tmp_path)
    (tmp_path / "model.gguf").touch()
    refused("GGUF")
    refused("GGUF", tmp_path / "model.gguf")
    refused("GGUF", "acme/Model-GGUF:Q4_K_M")
    refused("not quantized", quantization="awq")
    describe(tmp_path, {"quant_method": "awq"})
    refused("already quantized: int4 from awq", quantization="fp8")
    assert locate_model(ModelConfig(tmp_path, quantization="awq"))
    (tmp_path / "hf_quant_config.json").write_text("{}")
    refused("hf_quant_config.json")


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("scales", lambda x: x[:3], "is not stored as gptq"),
        ("scales", lambda x: x / 0, "not finite"),
        ("qweight", lambda x: x.float(), "is not stored as gptq"),
        ("g_idx", lambda x: x // 2, "unequal sizes"),
        ("qzeros", None, "lacks the tensor"),
    ],
)
def test_a_damaged_tensor_is_named(make_model, part, change, named):
    folder, _ = make_model(**WIDTHS)
    by_gptq(folder)
    tensors, name = load_file(folder / "model.safetensors"), f"model.layers.1.mlp.up_proj.{part}"
    old = tensors.pop(name)
    save_file(tensors | ({name: change(old).clone()} if change else {}), folder / "model.safetensors")
    with pytest.raises(UserError, match=named) as caught:
        load_model(ModelConfig(folder))
    assert "layers.1.mlp.up_proj" in str(caught.value)
