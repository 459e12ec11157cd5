"""Measure what the cache costs, beside an exact and an FP8 one: in perplexity and recall on a text, and on tasks."""

import argparse
import importlib.util
import json
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aquaserve.cli.parser import add_settings
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EVAL_MODES, CalibrationConfig, Config, EngineConfig, ModelConfig
from aquaserve.config.values import number
from aquaserve.system.errors import UserError

if TYPE_CHECKING:
    from aquaserve.evaluation.task import Task
    from aquaserve.frontend.request import Chat
    from aquaserve.tokenizer.tokenizer import Tokenizer

DEFAULT_CONTEXT = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = number(int, 2, 2**31)
    add_settings(parser, ModelConfig)
    add_settings(parser, CalibrationConfig)
    add_settings(parser, EngineConfig, "kv_bundle")
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="the text to score, plain or as JSON Lines")
    add("--context", type=count, metavar="N", help=f"tokens in a piece or a question (default: {DEFAULT_CONTEXT})")
    add("--tokens", type=count, default=8192, metavar="N", help="of the text to score (default: %(default)s)")
    add("--facts", type=number(int, 0, 10**6), default=40, metavar="N", help="to plant and recall (default: 40)")
    tasks = "retrieval, tracing, aggregation, or JSON Lines of GSM8K, LongBench or chats"
    add("--task", nargs="+", action="extend", default=[], help=f"to answer greedily in each mode: {tasks}")
    add("--samples", type=number(int, 1, 10**6), default=50, metavar="N", help="questions in a task (default: 50)")
    add("--modes", nargs="+", action="extend", choices=list(EVAL_MODES)[1:], help="to answer in (default: all)")
    add("--compare", type=Path, action="append", default=[], metavar="PATH", help="another bundle to score; repeatable")
    add("--plot", type=Path, metavar="FILE", help="draw the result, as a .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON rather than a table")


def _text_rows(args: argparse.Namespace, folder: Path, context: int) -> list[list[int]]:
    from aquaserve.calibration.text import file_rows

    rows = [row for row in file_rows(args.text, folder, context, args.tokens) if len(row) > 1]
    if (length := max(map(len, rows), default=1)) <= PAGE + 1:
        raise UserError(
            f"The longest piece of {args.text} has {length} tokens. The first {PAGE} are never compressed, so there "
            "is nothing to compare. Use a longer text, --context or --tokens."
        )
    return rows


def _tasks(args: argparse.Namespace, tokenizer: "Tokenizer", context: int) -> list["Task"]:
    from aquaserve.evaluation.answers import ALL
    from aquaserve.evaluation.generated import PUZZLES, generate_task
    from aquaserve.evaluation.task_files import read_task
    from aquaserve.server.openai.requests import ChatBody

    def parse_chat(record: dict[str, Any]) -> "Chat":
        own = {name: record[name] for name in ("messages", "tools", "chat_template_kwargs") if name in record}
        return ChatBody.parse(json.dumps(own).encode()).to_chat()

    tasks = []
    for given in dict.fromkeys(args.task):
        if given in PUZZLES:
            tasks.append(generate_task(given, tokenizer, context, args.samples))
        elif os.path.exists(os.path.expanduser(given)):
            tasks.append(read_task(Path(given), tokenizer, context, args.samples, parse_chat))
        else:
            raise UserError(f"--task {given} is neither a file nor one of {', '.join(PUZZLES)}.")
    names = _distinct([ALL, *(task.name for task in tasks)])[1:]
    return [task._replace(name=name) for task, name in zip(tasks, names, strict=True)]


def _distinct(labels: list[str]) -> list[str]:
    return [f"{label} #{i + 1}" if labels.count(label) > 1 else label for i, label in enumerate(labels)]


def run(args: argparse.Namespace) -> int:
    if not (args.text or args.task):
        raise UserError("Give a --text to score, a --task, or both.")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise UserError("--plot needs matplotlib, which the `plot` extra installs.")

    from aquaserve.calibration.bundles import locate_files, with_bundle
    from aquaserve.cli.eval_tables import print_paths, print_tasks
    from aquaserve.evaluation.recall import build_haystacks
    from aquaserve.evaluation.report import Evaluation
    from aquaserve.models.loading.configs import read_spec
    from aquaserve.models.loading.model import load_model, open_bundle
    from aquaserve.tokenizer.tokenizer import Tokenizer

    model = (config := locate_files(Config.from_settings(vars(args)))).model
    longest = read_spec(model.path).max_length
    context = args.context or min(DEFAULT_CONTEXT, longest)
    if context > longest:
        raise UserError(f"--context is {context}, but this model takes at most {longest} tokens.")
    rows, tokenizer = _text_rows(args, model.path, context) if args.text else [], Tokenizer.load(model.path)
    length, tasks = max(map(len, rows), default=0), _tasks(args, tokenizer, context)
    facts = args.facts if length >= 4 * PAGE else 0  # they need room to lie in sealed pages
    stacks = build_haystacks(tokenizer.pretrained, [row for row in rows if len(row) == length], length, facts)

    opened = [open_bundle(path, model) for path in args.compare]
    opened.insert(0, open_bundle(with_bundle(config).engine.kv_bundle or Path(), model))
    labels = _distinct([f"{bundle.method} {bundle.bits:g}" for bundle in opened])
    with closing(load_model(model)) as loaded:
        evaluation = Evaluation(loaded, tokenizer, dict(zip(labels, opened, strict=True)))
        found = {"paths": evaluation.on_text(rows, stacks)} if rows else {}
        found |= {"modes": evaluation.on_tasks(tasks, args.modes or list(EVAL_MODES))} if tasks else {}
    report: list[dict[str, Any]] = [{"bundle": one, **{key: own[one] for key, own in found.items()}} for one in labels]
    if args.json:
        print(json.dumps(report))
    else:
        for label in labels:
            for key, figures in found.items():
                (print_paths if key == "paths" else print_tasks)(label, figures[label])
    if args.plot:
        from aquaserve.evaluation.plot import plot_report

        subject = f" on {args.text.name}" if args.text else ""
        plot_report(report, f"{Path(args.model).name}{subject}, context {length or context:,}", args.plot)
    return 0
