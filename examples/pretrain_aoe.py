"""Pre-trains small Autonomy-of-Experts models and a routed twin of the same size on a text file, and compares them.

    python examples/pretrain_aoe.py corpus.txt --out tiny-aoe
    torchrun --standalone --nproc-per-node 8 examples/pretrain_aoe.py corpus.txt --out aoe --hidden 768 --layers 12
    aquaserve serve tiny-aoe

The twins see the same batches, with the same optimizer and the same balance loss. Each tries the same learning rates
on the first seed, and runs the other seeds at the one that did best on text that the comparison doesn't use. The folder
gets the first seed's AoE model with its tokenizer, `training.png` and `results.json`. The plot needs matplotlib.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from transformers import (
    MixtralConfig,
    MixtralForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    get_cosine_schedule_with_warmup,
)

from aquaserve.moe import AoEConfig, AoEForCausalLM

VOCAB, EXPERTS, ACTIVE = 1024, 8, 2
LENGTH, BATCH, BALANCE = 128, 8, 0.01  # the batch is each process's
HELD_OUT_ROWS, EVALUATIONS, TIMED_STEPS = 128, 8, 12
END = "<|endoftext|>"
# By name: the hidden size over d_low, and a colour. A third did best in the paper.
TWINS = {"AoE": (3, "tab:blue"), "AoE, narrow": (16, "tab:green"), "routed": (0, "tab:orange")}


@dataclass
class Run:
    kind: str
    seed: int
    learning_rate: float
    parameters: int = 0
    tokens: list[int] = field(default_factory=list)  # trained on, at each evaluation
    losses: list[float] = field(default_factory=list)  # held-out cross-entropy, in nats a token
    loads: list[list[float]] = field(default_factory=list)  # [layer][expert]: its share of the last held-out choices
    search: dict[float, float] = field(default_factory=dict)  # of the first seed: each rate's loss on the search's text
    step_seconds: float = 0.0


def train_tokenizer(text: str) -> PreTrainedTokenizerFast:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(text.splitlines(keepends=True), VOCAB, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END)


def build(kind: str, tokenizer: PreTrainedTokenizerFast, hidden: int, layers: int) -> PreTrainedModel:
    shared = {
        "vocab_size": len(tokenizer),
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": hidden // 64,
        "num_experts_per_tok": ACTIVE,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    ffn, (ratio, _) = 2 * hidden, TWINS[kind]
    if not ratio:
        return MixtralForCausalLM(MixtralConfig(**shared, num_local_experts=EXPERTS, intermediate_size=ffn))
    low = round(hidden / ratio)
    wide = round((3 * hidden * ffn - low * hidden) / (low + 2 * hidden))  # as many parameters as a routed expert
    return AoEForCausalLM(AoEConfig(**shared, num_experts=EXPERTS, d_low=low, d_wide=wide, balance_loss_coef=BALANCE))


def cross_entropy(logits: Tensor, rows: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), rows[:, 1:].flatten())


def chosen(scores: Tensor) -> Tensor:
    """For each expert, the share of the tokens that chose it."""
    return torch.bincount(scores.topk(ACTIVE).indices.flatten(), minlength=EXPERTS) / len(scores)


def training_loss(kind: str, model: torch.nn.Module, rows: Tensor) -> Tensor:
    if kind != "routed":
        return model(rows, labels=rows).loss  # the balance loss is in it
    # Mixtral's own balance loss pools the layers, so one layer's favourite can hide behind another's. This is AoE's.
    out = model(rows, output_router_logits=True, use_cache=False)
    balance = [EXPERTS * (chosen(scores) * scores.softmax(1).mean(0)).sum() for scores in out.router_logits]
    return cross_entropy(out.logits, rows) + BALANCE * torch.stack(balance).mean()


@torch.no_grad()
def evaluate(model: PreTrainedModel, rows: Tensor) -> tuple[float, list[list[float]]]:
    out = model.eval()(rows, output_router_logits=True, use_cache=False)
    return cross_entropy(out.logits, rows).item(), [(chosen(scores) / ACTIVE).tolist() for scores in out.router_logits]


def agreed(value: Any) -> Any:
    """The first process's value."""
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box)
    return box[0]


class Trial:
    """What all runs share: the text, the models' size, and the processes that split each batch."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, rows: Tensor, hidden: int, layers: int) -> None:
        self.tokenizer, self.hidden, self.layers = tokenizer, hidden, layers
        self.rank, self.processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        count = min(HELD_OUT_ROWS, len(rows) // 10)
        self.held_out, self.search_rows, self.rows = rows.tensor_split([count, 2 * count])

    def steps(self, run: Run, count: int) -> Iterator[PreTrainedModel]:
        """Trains a new model, and yields it after each step."""
        torch.manual_seed(run.seed)
        device = self.rows.device
        model = build(run.kind, self.tokenizer, self.hidden, self.layers).to(device)
        shared = DistributedDataParallel(model) if dist.is_initialized() else model
        optimizer = torch.optim.AdamW(model.parameters(), run.learning_rate, (0.9, 0.95), weight_decay=0.1, fused=True)
        schedule = get_cosine_schedule_with_warmup(optimizer, count // 10, count)
        rng, needed = torch.Generator().manual_seed(run.seed), count * self.processes * BATCH
        order = torch.cat([torch.randperm(len(self.rows), generator=rng) for _ in range(0, needed, len(self.rows))])
        for batch in order[:needed].view(count, self.processes, BATCH)[:, self.rank]:
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = training_loss(run.kind, shared.train(), self.rows[batch])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()  # waits for the device
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            yield model

    def time_steps(self) -> dict[str, float]:
        """Each twin's median seconds a step. They take turns, so that a busy machine slows all alike."""
        twins = {kind: self.steps(Run(kind, 0, 1e-3), TIMED_STEPS) for kind in TWINS}
        seconds: dict[str, list[float]] = {kind: [] for kind in TWINS}
        for kind in [*TWINS] * TIMED_STEPS:
            start = time.perf_counter()
            next(twins[kind])
            seconds[kind].append(time.perf_counter() - start)
        return agreed({kind: statistics.median(each) for kind, each in seconds.items()})

    def train(self, run: Run, count: int) -> PreTrainedModel:
        label = f"{run.kind}, seed {run.seed}, rate {run.learning_rate:g}"
        steps = tqdm(self.steps(run, count), label, count, leave=False, disable=True if self.rank else None)
        for step, model in enumerate(steps, 1):
            if step * EVALUATIONS % count < EVALUATIONS:
                loss, run.loads = evaluate(model, self.held_out)
                run.tokens.append(step * self.processes * BATCH * LENGTH)
                run.losses.append(loss)
        run.parameters = model.num_parameters()
        return model

    def search(self, kind: str, rates: list[float], count: int) -> tuple[Run, PreTrainedModel]:
        """The first seed's run at the best of the learning rates."""
        runs = [Run(kind, 0, rate) for rate in rates]
        models = [self.train(run, count) for run in runs]
        losses = agreed([evaluate(model, self.search_rows)[0] for model in models])
        best = int(torch.tensor(losses).nan_to_num(torch.inf).argmin())
        runs[best].search = dict(zip(rates, losses, strict=True))
        return runs[best], models[best]


def table(runs: list[Run]) -> str:
    lines = ["| twin | parameters | learning rate | held-out loss, by seed | mean | ms a step |", "|---" * 6 + "|"]
    for kind in TWINS:
        own = [run for run in runs if run.kind == kind]
        first, losses = own[0], [run.losses[-1] for run in own]
        lines.append(
            f"| {kind} | {first.parameters:,} | {first.learning_rate:g} | {', '.join(f'{x:.3f}' for x in losses)} "
            f"| {statistics.mean(losses):.3f} | {1000 * first.step_seconds:.0f} |"
        )
    return "\n".join(lines)


def plot(runs: list[Run], path: Path) -> None:
    figure = Figure((10, 3), layout="constrained")
    losses, search, loads = figure.subplots(1, 3, width_ratios=[1.5, 1, 1])
    losses.set(xlabel="thousands of tokens trained on", ylabel="held-out loss, nats a token")
    search.set(xlabel="learning rate", ylabel="loss in the search", xscale="log")
    loads.set(xlabel="the last layer's experts, busiest first", ylabel="share of the load")
    for run in runs:
        style = {"color": TWINS[run.kind][1], "linewidth": 1, "marker": "."}
        losses.plot([n / 1000 for n in run.tokens], run.losses, label=None if run.seed else run.kind, **style)
        search.plot(list(run.search), list(run.search.values()), **style)
        loads.plot(range(1, EXPERTS + 1), sorted(run.loads[-1], reverse=True), **style)
    losses.legend()
    loads.axhline(1 / EXPERTS, color="grey", linestyle=":")
    loads.set_ylim(0, None)
    figure.savefig(path, dpi=100)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file; ten megabytes are enough for a CPU")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    parser.add_argument("--seeds", type=int, default=3, help="how many times to train each twin (default: 3)")
    parser.add_argument("--minutes", type=float, default=60, help="about how long all runs take (default: 60)")
    parser.add_argument(
        "--steps", type=int, help=f"of {BATCH * LENGTH} tokens a process (default: what --minutes allows)"
    )
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[1e-3, 3e-3, 9e-3], metavar="RATE")
    parser.add_argument("--hidden", type=int, default=128, help="a multiple of 64 (default: 128)")
    parser.add_argument("--layers", type=int, default=2, help="(default: 2)")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    sizes = args.seeds, args.minutes, args.hidden, args.layers, *args.learning_rates
    if min(sizes) <= 0 or (args.steps is not None and args.steps < 1) or args.hidden % 64:
        parser.error("Every number must be over 0, and --hidden a multiple of 64.")
    try:
        text = args.text.read_text(encoding="utf-8")
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if dist.is_torchelastic_launched():
        dist.init_process_group()

    tokenizer = agreed(train_tokenizer(text))
    ids = torch.tensor(tokenizer(text).input_ids)
    count = len(ids) // LENGTH
    if count < 2 * BATCH:
        parser.error(f"{args.text} has {len(ids)} tokens, and training needs {2 * BATCH * LENGTH}.")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    trial = Trial(tokenizer, ids[: count * LENGTH].view(count, LENGTH)[order].to(device), args.hidden, args.layers)
    seconds = trial.time_steps()
    runs_each = len(args.learning_rates) + args.seeds - 1
    steps = args.steps or max(int(60 * args.minutes / (runs_each * sum(seconds.values()))), 1)

    runs = []
    for kind in TWINS:
        first, model = trial.search(kind, args.learning_rates, steps)
        first.step_seconds = seconds[kind]
        if kind == "AoE" and not trial.rank:
            model.save_pretrained(args.out)
            tokenizer.save_pretrained(args.out)
        others = [Run(kind, seed, first.learning_rate) for seed in range(1, args.seeds)]
        for run in others:
            trial.train(run, steps)
        runs += [first, *others]
    if not trial.rank:
        print(f"Each run trained on {runs[0].tokens[-1]:,} tokens.\n\n{table(runs)}")
        (args.out / "results.json").write_text(json.dumps([asdict(run) for run in runs], indent=1))
        plot(runs, args.out / "training.png")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
