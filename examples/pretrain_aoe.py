"""Pre-trains a tiny Autonomy-of-Experts model and a routed twin of the same size on a text file, and compares them.

    python examples/pretrain_aoe.py corpus.txt --out tiny-aoe --seeds 3
    aquaserve serve tiny-aoe

The twins see the same batches, with the same optimizer and the same balance loss. The folder gets the first seed's
AoE model with its tokenizer, `training.png` and `results.json`. The plot needs matplotlib.
"""

import argparse
import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from tqdm import trange
from transformers import (
    MixtralConfig,
    MixtralForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    get_cosine_schedule_with_warmup,
)

from aquaserve.moe import AoEConfig, AoEForCausalLM

VOCAB, HIDDEN, LAYERS, EXPERTS, ACTIVE, D_FFN = 1024, 128, 2, 8, 2, 256
D_LOW = round(HIDDEN / 3)  # what did best in the paper
D_WIDE = round((3 * HIDDEN * D_FFN - D_LOW * HIDDEN) / (D_LOW + 2 * HIDDEN))  # as many parameters as a routed expert
LENGTH, BATCH, LEARNING_RATE, BALANCE = 128, 8, 3e-3, 0.01
HELD_OUT_ROWS, EVALUATIONS = 128, 8
END = "<|endoftext|>"
COLORS = {"AoE": "tab:blue", "routed": "tab:orange"}


@dataclass
class Run:
    kind: str
    seed: int
    parameters: int
    tokens: list[int] = field(default_factory=list)  # trained on, at each evaluation
    losses: list[float] = field(default_factory=list)  # held-out cross-entropy, in nats a token
    loads: list[list[float]] = field(default_factory=list)  # [layer][expert]: its share of the last held-out choices


def train_tokenizer(text: str) -> PreTrainedTokenizerFast:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(text.splitlines(keepends=True), VOCAB, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END)


def build(kind: str, tokenizer: PreTrainedTokenizerFast) -> PreTrainedModel:
    shared = {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HIDDEN // 64,  # aquaserve serves heads of 64 or 128
        "num_key_value_heads": HIDDEN // 64,
        "num_experts_per_tok": ACTIVE,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if kind == "AoE":
        config = AoEConfig(**shared, num_experts=EXPERTS, d_low=D_LOW, d_wide=D_WIDE, balance_loss_coef=BALANCE)
        return AoEForCausalLM(config)
    return MixtralForCausalLM(MixtralConfig(**shared, num_local_experts=EXPERTS, intermediate_size=D_FFN))


def cross_entropy(logits: Tensor, rows: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), rows[:, 1:].flatten())


def chosen(scores: Tensor) -> Tensor:
    """For each expert, the share of the tokens that chose it."""
    return torch.bincount(scores.topk(ACTIVE).indices.flatten(), minlength=EXPERTS) / len(scores)


def training_loss(model: PreTrainedModel, rows: Tensor) -> Tensor:
    if isinstance(model, AoEForCausalLM):
        return model(rows, labels=rows).loss  # the balance loss is in it
    # Mixtral's own balance loss pools the layers, so one layer's favourite can hide behind another's. This is AoE's.
    out = model(rows, output_router_logits=True, use_cache=False)
    balance = [EXPERTS * (chosen(scores) * scores.softmax(1).mean(0)).sum() for scores in out.router_logits]
    return cross_entropy(out.logits, rows) + BALANCE * torch.stack(balance).mean()


def train(model: PreTrainedModel, run: Run, rows: Tensor, held_out: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    rng = torch.Generator().manual_seed(run.seed)
    epochs = -(-steps * BATCH // len(rows))
    batches = torch.cat([torch.randperm(len(rows), generator=rng) for _ in range(epochs)]).split(BATCH)
    for step in trange(1, steps + 1, desc=f"{run.kind}, seed {run.seed}", leave=False, disable=None):
        training_loss(model.train(), rows[batches[step - 1]]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step * EVALUATIONS % steps < EVALUATIONS:
            with torch.no_grad():
                out = model.eval()(held_out, output_router_logits=True, use_cache=False)
            run.tokens.append(step * BATCH * LENGTH)
            run.losses.append(cross_entropy(out.logits, held_out).item())
            run.loads = [(chosen(scores) / ACTIVE).tolist() for scores in out.router_logits]


def plot(runs: list[Run], path: Path) -> None:
    figure = Figure((9, 3), layout="constrained")
    losses, *layers = figure.subplots(1, 1 + LAYERS, width_ratios=[1.6] + [1] * LAYERS)
    losses.set(xlabel="thousands of tokens trained on", ylabel="held-out loss, nats a token")
    for run in runs:
        style = {"color": COLORS[run.kind], "linewidth": 1, "marker": "."}
        losses.plot([n / 1000 for n in run.tokens], run.losses, label=None if run.seed else run.kind, **style)
        for axes, load in zip(layers, run.loads, strict=True):
            axes.plot(range(1, EXPERTS + 1), sorted(load, reverse=True), **style)
    losses.legend()
    for index, axes in enumerate(layers):
        axes.axhline(1 / EXPERTS, color="grey", linestyle=":")
        axes.set(xlabel=f"layer {index}'s experts, busiest first", ylabel="share of the load", ylim=(0, None))
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file; a few megabytes are enough")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    parser.add_argument("--seeds", type=int, default=1, help="how many times to train each twin (default: 1)")
    parser.add_argument("--steps", type=int, default=500, help=f"of {BATCH * LENGTH} tokens each (default: 500)")
    args = parser.parse_args(argv)
    if min(args.seeds, args.steps) < 1:
        parser.error("--seeds and --steps must be at least 1.")
    try:
        text = args.text.read_text(encoding="utf-8")
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))

    tokenizer = train_tokenizer(text)
    ids = torch.tensor(tokenizer(text).input_ids)
    count = len(ids) // LENGTH
    if count < 2 * BATCH:
        parser.error(f"{args.text} has {len(ids)} tokens, and training needs {2 * BATCH * LENGTH}.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    rows = ids[: count * LENGTH].view(count, LENGTH)[order].to(device)
    held_out, rows = rows.tensor_split([min(HELD_OUT_ROWS, count // 10)])

    runs = []
    for seed in range(args.seeds):
        for kind in COLORS:
            torch.manual_seed(seed)
            model = build(kind, tokenizer).to(device)
            run = Run(kind, seed, model.num_parameters())
            train(model, run, rows, held_out, args.steps)
            runs.append(run)
            print(
                f"{kind:6}  seed {seed}  {run.parameters:,} parameters  held-out loss {run.losses[-1]:.3f}  "
                f"busiest expert {EXPERTS * max(map(max, run.loads)):.2f}× an even load"
            )
            if kind == "AoE" and seed == 0:
                model.save_pretrained(args.out)
                tokenizer.save_pretrained(args.out)

    for kind in COLORS:
        print(f"{kind:6}  mean held-out loss {statistics.mean(r.losses[-1] for r in runs if r.kind == kind):.3f}")
    (args.out / "results.json").write_text(json.dumps([asdict(run) for run in runs], indent=1))
    plot(runs, args.out / "training.png")


if __name__ == "__main__":
    main()
