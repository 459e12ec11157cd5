"""What converting a model cost: perplexity, KL divergence from the source and speed, through the engine that serves.

python benchmarks/conversion.py SOURCE CONVERTED... --text FILE...
"""

import argparse
import math
from pathlib import Path
from statistics import mean, median

import torch
from torch import Tensor
from workload import timed, verdict

from aquaserve.calibration.text import file_rows
from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.evaluation.reader import EngineReader
from aquaserve.models.layers.early_stopping import EarlyStopping
from aquaserve.models.loading.hub import locate
from aquaserve.models.loading.model import Model, load_model
from aquaserve.tokenizer.tokenizer import Tokenizer

LOGIT_ROWS = 256


def final_streams(model: Model, rows: list[list[int]], tokenizer: Tokenizer) -> Tensor:
    """At every position that has a next token. The cache is exact."""
    reader = EngineReader(model, None, "exact", len(rows[0]), tokenizer)
    return torch.cat([reader.states(row)[:-1] for row in rows])


def score(models: list[Model], rows: list[list[int]], tokenizer: Tokenizer) -> list[list[float]]:
    """For each model, its mean surprise, its KL divergence from the first, and how often they favour the same token."""
    streams = [final_streams(model, rows, tokenizer).split(LOGIT_ROWS) for model in models]
    targets = torch.tensor([token for row in rows for token in row[1:]], device=models[0].decoder.ops.device)
    sums = torch.zeros(len(models), 3, dtype=torch.float64)
    for wanted, *parts in zip(targets[:, None].split(LOGIT_ROWS), *streams, strict=True):
        found = [model.decoder.logits(x).float().log_softmax(1) for model, x in zip(models, parts, strict=True)]
        for total, logprobs in zip(sums, found, strict=True):
            kl = (found[0].exp() * (found[0] - logprobs)).sum()
            same = (logprobs.argmax(1) == found[0].argmax(1)).sum()
            total += torch.stack([-logprobs.gather(1, wanted).sum(), kl, same]).cpu()
    return (sums / len(targets)).tolist()


def race(models: list[Model], names: list[str], row: list[int], rounds: int) -> None:
    """One stream's decode after a short prompt, and a long prompt's prefill. The models take turns."""
    config = EngineConfig(kv_cache_memory_bytes=2**28, enable_prefix_caching=False)
    engines, found = [Engine(model, config) for model in models], [[] for _ in models]
    for turn in range(rounds):
        for engine, rates in list(zip(engines, found, strict=True))[:: (-1) ** turn]:
            rates.append((timed(engine, row[:128], 128).decode_rate, len(row) / timed(engine, row, 1).first_token))
    speeds = [[median(column) for column in zip(*rates, strict=True)] for rates in found]
    for name, model, (decode, prefill) in zip(names, models, speeds, strict=True):
        print(f"{name}: {decode:.1f} tokens/s on one stream, {prefill:.0f} at prefill")
        if model is not models[0]:
            verdict("One stream", decode / speeds[0][0], 0.9)
            verdict("Prefill", prefill / speeds[0][1], 0.85)
            stages = [layer.w_down for layer in model.decoder.expert_layers()]
            if stopped := [stage.stopped_share() for stage in stages if isinstance(stage, EarlyStopping)]:
                print(f"In {len(stopped)} layers that stop early, {1 - mean(stopped):.1%} of experts go on.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a name on the hub, or a folder")
    parser.add_argument("converted", nargs="+")
    parser.add_argument("--text", type=Path, nargs="+", required=True, metavar="FILE")
    parser.add_argument("--tokens", type=int, default=8192, help="from the start of each file (default: 8192)")
    parser.add_argument("--context", type=int, default=2048, help="(default: 2048)")
    parser.add_argument("--rounds", type=int, default=5, help="of the speed's measurement (default: 5)")
    args = parser.parse_args()

    names = [args.source, *args.converted]
    folders = [locate(name) for name in names]
    models = [load_model(ModelConfig(folder)) for folder in folders]
    print("| text | tokens | model | perplexity | rise | KL | same top token |\n|---|---|---|---|---|---|---|")
    for text in args.text:
        rows, *others = (file_rows(text, folder, args.context, args.tokens) for folder in folders)
        if any(other != rows for other in others):
            parser.error(f"The models tokenize {text} differently.")
        scores = score(models, rows, Tokenizer.load(folders[0]))
        for name, (surprise, kl, same) in zip(names, scores, strict=True):
            figures = f"{math.exp(surprise):.3f} | {math.expm1(surprise - scores[0][0]):+.2%} | {kl:.4f} | {same:.1%}"
            print(f"| {text.name} | {sum(map(len, rows)):,} | {Path(name).name} | {figures} |", flush=True)
    race(models, names, rows[0], args.rounds)


if __name__ == "__main__":
    main()
