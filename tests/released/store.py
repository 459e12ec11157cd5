"""A script that the release runs, to store things and to record what it makes of them.

Its argument is a JSON file: `commands` to run, and `configs` of AoE models to save, each under its folder. To `out` it
writes what each command printed, and the logits for `ids` of each of the `checkpoints`.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import torch

from aquaserve.cli.main import main
from aquaserve.moe import AoEConfig, AoEForCausalLM


def printed_by(words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(words) == 0, words
    return out.getvalue()


def save_random_model(folder, fields):
    model = AoEForCausalLM(AoEConfig(**fields))
    for weight in model.parameters():
        if weight.dim() == 1:  # norms and biases start as ones and zeros, which would hide their loss
            weight.add_(0.3 * torch.randn_like(weight))
    model.save_pretrained(folder, max_shard_size="1MB")


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    printed = {name: printed_by(words) for name, words in job["commands"].items()}
    torch.manual_seed(0)
    with torch.no_grad():
        for folder, fields in job["configs"].items():
            save_random_model(folder, fields)
        ids = torch.tensor([job["ids"]])
        logits = {
            name: AoEForCausalLM.from_pretrained(path)(ids).logits[0] for name, path in job["checkpoints"].items()
        }
    torch.save({"printed": printed, "logits": logits}, job["out"])
