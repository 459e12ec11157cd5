"""A Llama of random weights, and a bundle of random codes, which cost what real ones of their sizes do."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from aquaserve.kernels.check.cache import random_codes
from aquaserve.kernels.check.hot import random_hot_code
from aquaserve.kernels.layout import Heads, LayerCode
from aquaserve.kv_cache.bundle import Bundle

HOT_WIDTHS = (4, 2, 2, 8, 2, 4, 2, 2, 2, 2, 4, 2)  # of bands in turn: 3 bits, the size that calibration tries first


@dataclass(frozen=True)
class Shape:
    heads: Heads
    ffn: int
    vocab: int
    layers: int
    positions: int

    @property
    def hidden(self) -> int:
        return self.heads.queries * self.heads.size


LLAMA_8B = Shape(Heads(32, 8, 128, 128**-0.5, torch.bfloat16), 14336, 128256, 32, 131072)


def random_tensors(shape: Shape, device: str) -> dict[str, Tensor]:
    """Embeddings are small, so the residual stream is what attention makes it and an error there shows."""
    heads, hidden = shape.heads, shape.hidden
    matrices = {"model.embed_tokens": (shape.vocab, hidden), "lm_head": (shape.vocab, hidden)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{i}" for i in range(shape.layers)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        matrices |= {f"{layer}.self_attn.{p}_proj": (hidden if p in "qo" else heads.width, hidden) for p in "qkvo"}
        matrices |= {f"{layer}.mlp.{p}_proj": (shape.ffn, hidden) for p in ("gate", "up")}
        matrices[f"{layer}.mlp.down_proj"] = hidden, shape.ffn
    torch.manual_seed(0)
    tensors = {
        name: torch.empty(size, dtype=heads.dtype, device=device).normal_(std=size[1] ** -0.5)
        for name, size in matrices.items()
    }
    tensors |= {name: torch.ones(hidden, dtype=heads.dtype) for name in norms}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def write_config(shape: Shape, folder: Path) -> None:
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": str(shape.heads.dtype).removeprefix("torch."),
        "vocab_size": shape.vocab,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.ffn,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads.queries,
        "num_key_value_heads": shape.heads.kv,
        "max_position_embeddings": shape.positions,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))


def random_bundle(shape: Shape, hot_widths: tuple[int, ...] = HOT_WIDTHS) -> Bundle:
    """Records of 1.5 bits a value and by default hot copies of 3.3, scales included."""
    rng = torch.Generator().manual_seed(0)
    first, later = (
        [replace(half, widths=1 + (torch.arange(len(half.widths)) < len(half.widths) // 2).int()) for half in halves]
        for halves in ((code.keys, code.values) for code in random_codes(2, shape.heads.width, 1, rng))
    )
    codes = tuple(LayerCode(layer, *(later if layer else first)) for layer in range(shape.layers))
    hot = random_hot_code(shape.heads, 0, hot_widths, rng)
    return Bundle("random", "", "fisher", 1.5, codes, tuple(replace(hot, layer=i) for i in range(shape.layers)), ())
