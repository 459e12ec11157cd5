"""Writes a tiny random Llama with a tokenizer of bytes, and its bundle: for checks where the text doesn't matter.

python benchmarks/tiny_model.py FOLDER
"""

import sys
from pathlib import Path

import tokenizers
import torch
import transformers

from aquaserve.calibration.calibrate import calibrate_on
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.kv_cache.bundle import save_bundle

TEMPLATE = "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}<s>assistant: "


def write(folder: Path) -> list[str]:
    """Returns the arguments that serve it."""
    tokens = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 136, "num_hidden_layers": 3, "max_position_embeddings": 2048}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.LlamaConfig(
        vocab_size=len(tokens), bos_token_id=0, eos_token_id=1, initializer_range=0.1, **sizes, **heads
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    rows, bundle = torch.randint(len(tokens), (7, 512)).int(), folder / "tiny.bundle"
    save_bundle(calibrate_on(ModelConfig(folder), rows, CalibrationConfig("fisher", 4.0)), bundle)
    return [str(folder), "--kv-bundle", str(bundle)]


if __name__ == "__main__":
    print("aquaserve serve", *write(Path(sys.argv[1])))
