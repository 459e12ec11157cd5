"""Writes a randomly initialized Llama."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from gpu.scale import BF16, Scale


def random_tensors(scale: Scale, layers: int) -> dict[str, Tensor]:
    """Embeddings are small, so the residual stream is what attention makes it and an error there shows."""
    heads, hidden = scale.heads, scale.hidden
    matrices = {"model.embed_tokens": (scale.vocab, hidden), "lm_head": (scale.vocab, hidden)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{i}" for i in range(layers)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        matrices |= {f"{layer}.self_attn.{p}_proj": (hidden if p in "qo" else heads.width, hidden) for p in "qkvo"}
        matrices |= {f"{layer}.mlp.{p}_proj": (scale.ffn, hidden) for p in ("gate", "up")}
        matrices[f"{layer}.mlp.down_proj"] = hidden, scale.ffn
    torch.manual_seed(0)
    tensors = {name: scale.random(*shape, std=shape[1] ** -0.5) for name, shape in matrices.items()}
    tensors |= {name: torch.ones(hidden, dtype=BF16) for name in norms}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def write_config(scale: Scale, layers: int, folder: Path) -> None:
    heads, hidden = scale.heads, scale.hidden
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": scale.vocab,
        "hidden_size": hidden,
        "intermediate_size": scale.ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads.queries,
        "num_key_value_heads": heads.kv,
        "max_position_embeddings": scale.positions,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_llama(scale: Scale, layers: int, folder: Path) -> None:
    folder.mkdir()
    write_config(scale, layers, folder)
    save_file({name: x.cpu() for name, x in random_tensors(scale, layers).items()}, folder / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
