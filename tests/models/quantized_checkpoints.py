"""Rewrites a model's folder in each quantized format. Each writer returns the weights that the format stands for."""

import json
import re

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

LINEAR = re.compile(r".*\.(\w+_proj|in_proj_(qkvz?|z)|w[123])\.weight")


def rewrite(folder, config, write):
    """`write(name, weight)` gives the tensors that stand for a linear layer's weight, and what they mean."""
    stored, meant = {}, load_file(folder / "model.safetensors")
    for name, tensor in meant.items():
        own, meant[name] = write(name, tensor) if LINEAR.fullmatch(name) else ({name: tensor}, tensor)
        stored |= own
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))
    return meant


def by_compressed_tensors(folder, preset):
    """The library itself rounds, packs and describes each layer."""
    scheme, described = preset_name_to_scheme(preset, ["Linear"]), {}

    def write(name, weight):
        model = torch.nn.Sequential(layer := torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False))
        layer.weight.copy_(weight)
        apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}), show_progress=False)
        args, (rows, groups) = scheme.weights, layer.weight_scale.reshape(len(layer.weight_scale), -1).shape
        blocks = weight.view(rows, -1, groups, weight.shape[1] // groups)
        low, high = (found.view_as(layer.weight_scale) for found in (blocks.amin((1, 3)), blocks.amax((1, 3))))
        whole = generate_gparam(low.min(), high.max()) if hasattr(layer, "weight_global_scale") else None
        scale, zero = calculate_qparams(low, high, args, whole)
        for part, value in {"scale": scale, "zero_point": zero, "global_scale": whole}.items():
            if hasattr(layer, f"weight_{part}"):
                getattr(layer, f"weight_{part}").data.copy_(value)
        meant = fake_quantize(weight, scale, zero, args, global_scale=whole)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        described.update(compressor.quantization_config.model_dump(mode="json"))
        return {name.removesuffix("weight") + part: tensor for part, tensor in layer.state_dict().items()}, meant

    return rewrite(folder, described, write)


def in_fp8_blocks(folder):
    def write(name, weight):
        rows, columns = weight.shape
        scales = torch.rand(-(-rows // 128), -(-columns // 128), generator=torch.Generator().manual_seed(rows)) + 1
        scales *= weight.abs().max() / 448
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread

    return rewrite(folder, {"quant_method": "fp8", "weight_block_size": [128, 128]}, write)


def _words(fields, bits):
    """Packs runs of the last dimension, the first in the lowest bits."""
    return (fields.unflatten(-1, (-1, 32 // bits)).long() << torch.arange(0, 32, bits)).sum(-1).int()


def _rounded(weight, bits, groups):
    """Codes [inputs, outputs], and scales and zero points [groups, outputs]. Some zero points are 0."""
    count, top = int(groups.max()) + 1, 2**bits - 1
    scales = (torch.stack([weight[:, groups == g].abs().amax(1) for g in range(count)]) * 2 / top).half()
    zeros = top // 2 + torch.randint(-1, 3, scales.shape, generator=torch.Generator().manual_seed(0))
    zeros[0, ::13] = 0
    codes = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, top)
    return codes, scales, zeros, ((codes - zeros[groups]) * scales[groups]).T


def by_awq(folder):
    def packed(x):
        return _words(x.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def write(name, weight):
        codes, scales, zeros, meant = _rounded(weight, 4, torch.arange(weight.shape[1]) // 64)
        parts = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales}
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}, meant

    return rewrite(folder, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, write)


def by_gptq(folder, bits=4, form="gptq"):
    """With activation order, which layers share only if they have the same input, and biases of 0."""

    def write(name, weight):
        seed = sum(map(int, re.findall(r"\d+", name)))
        groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed)) // 32
        codes, scales, zeros, meant = _rounded(weight, bits, groups)
        zeros = _words(zeros - int(form == "gptq"), bits)
        parts = {"qweight": _words(codes.T, bits).T, "qzeros": zeros, "scales": scales, "g_idx": groups.int()}
        parts |= {"bias": torch.zeros(len(weight))} if "experts" in name else {}
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}, meant

    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": True, "checkpoint_format": form}
    return rewrite(folder, config, write)
