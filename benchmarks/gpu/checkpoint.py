"""Writes a randomly initialized Llama."""

from dataclasses import replace
from pathlib import Path

from random_model import random_tensors, write_config
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gpu.scale import Scale


def write_llama(scale: Scale, layers: int, folder: Path) -> None:
    shape = replace(scale.shape, layers=layers, positions=scale.positions)
    folder.mkdir()
    write_config(shape, folder)
    save_file({name: x.cpu() for name, x in random_tensors(shape, scale.device).items()}, folder / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
