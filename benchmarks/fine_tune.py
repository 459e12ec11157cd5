"""Fine-tunes a routed model and its conversion alike with transformers' Trainer, and compares their held-out losses.

python benchmarks/fine_tune.py SOURCE CONVERTED --text FILE
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from workload import verdict

import aquaserve.moe  # noqa: F401 (it teaches transformers the model)
from aquaserve.calibration.text import file_rows
from aquaserve.models.loading.hub import locate

LENGTH, BATCH, HELD_OUT = 128, 8, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a name on the hub, or a folder")
    parser.add_argument("converted")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()
    folders = locate(args.source), locate(args.converted)
    found = file_rows(args.text, folders[0], LENGTH, (HELD_OUT + args.steps * BATCH) * LENGTH)
    rows = [{"input_ids": row, "labels": row} for row in found if len(row) == LENGTH]
    losses = []
    for name, folder in zip((args.source, args.converted), folders, strict=True):
        with tempfile.TemporaryDirectory() as scratch:
            options = {"learning_rate": args.learning_rate, "max_steps": args.steps, "save_strategy": "no"}
            settings = TrainingArguments(scratch, per_device_train_batch_size=BATCH, disable_tqdm=True, **options)
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            trainer = Trainer(model, settings, train_dataset=rows[HELD_OUT:], eval_dataset=rows[:HELD_OUT])
            before = trainer.evaluate()["eval_loss"]
            trainer.train()
            losses.append(trainer.evaluate()["eval_loss"])
        print(f"{name}: held-out loss {before:.4f} before, {losses[-1]:.4f} after")
    verdict("The source's loss over the converted model's", losses[0] / losses[1], 0.99)


if __name__ == "__main__":
    main()
