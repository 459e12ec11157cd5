"""Measure what each way of reading the cache costs on a text: bits a value, perplexity, KL divergence and recall."""

import argparse
import importlib.util
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from aquaserve.cli.parser import add_settings
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import PATHS, CalibrationConfig, Config, EngineConfig, ModelConfig
from aquaserve.config.values import number
from aquaserve.system.errors import UserError

DEFAULT_CONTEXT = 2048
_NAMES = {"record": "record (aqua)", "hot": "hot (direct)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = number(int, 2, 2**31)
    add_settings(parser, ModelConfig)
    add_settings(parser, CalibrationConfig)
    add_settings(parser, EngineConfig, "kv_bundle")
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", required=True, help="the text to score, plain or as JSON Lines")
    add("--context", type=count, metavar="N", help=f"tokens in each piece of it (default: {DEFAULT_CONTEXT})")
    add("--tokens", type=count, default=8192, metavar="N", help="how much of it to score (default: %(default)s)")
    add("--facts", type=number(int, 0, 10**6), default=40, metavar="N", help="to plant and recall (default: 40)")
    add("--compare", type=Path, action="append", default=[], metavar="PATH", help="another bundle to score; repeatable")
    add("--plot", type=Path, metavar="FILE", help="draw loss against bits, as a .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON rather than a table")


def _print_table(label: str, paths: dict[str, dict[str, Any]]) -> None:
    exact = paths["exact"]
    print(f"{label}: {exact['tokens']:,} tokens at context {exact['context']:,}")
    print(f"{'path':<14}{'bits a value':>13}{'perplexity':>12}{'rise':>9}{'KL':>9}{'recall':>11}")
    for path, row in paths.items():
        recalled = f"{row['recalled']}/{row['facts']}" if row["facts"] else "-"
        figures = f"{row['bits']:>13.2f}{row['perplexity']:>12.3f}{row['perplexity_rise']:>+9.2%}{row['kl']:>9.4f}"
        print(f"{_NAMES.get(path, path):<14}{figures}{recalled:>11}")


def run(args: argparse.Namespace) -> int:
    from aquaserve.calibration.bundles import locate_files, with_bundle
    from aquaserve.calibration.loss import score
    from aquaserve.calibration.text import file_rows
    from aquaserve.evaluation.reader import FrontendReader
    from aquaserve.evaluation.recall import build_haystacks, recall
    from aquaserve.models.loading.configs import read_spec
    from aquaserve.models.loading.model import load_model, open_bundle
    from aquaserve.tokenizer.tokenizer import Tokenizer

    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise UserError("--plot needs matplotlib, which the `plot` extra installs.")
    model = (config := locate_files(Config.from_settings(vars(args)))).model
    longest = read_spec(model.path).max_length
    context = args.context or min(DEFAULT_CONTEXT, longest)
    if context > longest:
        raise UserError(f"--context is {context}, but this model takes at most {longest} tokens.")
    rows = [row for row in file_rows(args.text, model.path, context, args.tokens) if len(row) > 1]
    if (length := max(map(len, rows), default=1)) <= PAGE + 1:
        raise UserError(
            f"The longest piece of {args.text} has {length} tokens. The first {PAGE} are never compressed, so there "
            "is nothing to compare. Use a longer text, --context or --tokens."
        )
    facts = args.facts if length >= 4 * PAGE else 0  # they need room to lie in sealed pages
    tokenizer = Tokenizer.load(model.path)
    stacks = build_haystacks(tokenizer.pretrained, [row for row in rows if len(row) == length], length, facts)

    opened = [open_bundle(path, model) for path in args.compare]
    opened.insert(0, open_bundle(with_bundle(config).engine.kv_bundle or Path(), model))
    labels = [f"{bundle.method} {bundle.bits:g}" for bundle in opened]
    labels = [f"{label} #{i + 1}" if labels.count(label) > 1 else label for i, label in enumerate(labels)]
    loaded, paths = load_model(model), PATHS["adaptive"]
    readers = {"exact": FrontendReader(loaded, opened[0], "exact", length, tokenizer)}
    for label, bundle in zip(labels, opened, strict=True):
        readers |= {f"{label} {path}": FrontendReader(loaded, bundle, path, length, tokenizer) for path in paths}
    scores, recalled = score(readers, rows), recall(readers, stacks)

    names = {label: {"exact": "exact"} | {path: f"{label} {path}" for path in paths} for label in labels}
    figures = {
        name: {"bits": s.bits, "perplexity": s.perplexity, **asdict(s.loss), "recalled": recalled[name], "facts": facts}
        for name, s in scores.items()
    }
    report = {label: {path: figures[name] for path, name in own.items()} for label, own in names.items()}
    if args.json:
        print(json.dumps([{"bundle": label, "paths": found} for label, found in report.items()]))
    else:
        for label, found in report.items():
            _print_table(label, found)
    if args.plot:
        from aquaserve.evaluation.plot import plot_loss

        runs = {label: {path: scores[name] for path, name in own.items()} for label, own in names.items()}
        plot_loss(runs, f"{Path(args.model).name} on {args.text.name}, context {length:,}", args.plot)
    return 0
