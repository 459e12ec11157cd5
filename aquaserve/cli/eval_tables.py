"""Prints `eval`'s report as tables."""

from typing import Any

from aquaserve.evaluation.answers import ALL

_NAMES = {"record": "record (aqua)", "hot": "hot (direct)", "fp8": "fp8 (simulated)", "resumed": "adaptive, resumed"}


def print_paths(label: str, paths: dict[str, dict[str, Any]]) -> None:
    exact = paths["exact"]
    print(f"{label}: {exact['tokens']:,} tokens at context {exact['context']:,}")
    print(f"{'path':<16}{'bits a value':>13}{'perplexity':>12}{'rise':>9}{'95% interval':>19}{'KL':>9}{'recall':>11}")
    for path, row in paths.items():
        recalled = f"{row['recalled']}/{row['facts']}" if row["facts"] else "-"
        interval = "" if path == "exact" else "{:+.2%} to {:+.2%}".format(*row["rise_interval"])
        figures = f"{row['bits']:>13.2f}{row['perplexity']:>12.3f}{row['perplexity_rise']:>+9.2%}{interval:>19}"
        worse = " (worse)" if row["facts"] and row["recall_interval"][1] < 0 else ""
        print(f"{_NAMES.get(path, path):<16}{figures}{row['kl']:>9.4f}{recalled:>11}{worse}")


def _task_line(mode: str, bits: float, row: dict[str, Any]) -> str:
    line = f"{_NAMES.get(mode, mode):<19}{bits:>6.2f}" + (f"{100 * row['score']:>8.1f}" if row["interval"] else " " * 8)
    if mode == "exact":
        return line.rstrip()
    if not row["interval"]:
        return f"{line}{row['changed']:>39.0%}"
    interval = "{:+.1f} to {:+.1f}".format(*(100 * end for end in row["interval"]))
    return f"{line}{100 * row['difference']:>+12.1f}{interval:>17}{row['changed']:>10.0%}  {row['verdict']}"


def print_tasks(label: str, modes: dict[str, dict[str, Any]]) -> None:
    tasks = modes["exact"]["tasks"]
    for task in (name for name in tasks if name != ALL or len(tasks) > 2):
        print(f"\n{label}: {task}, {tasks[task]['questions']:,} questions")
        print(f"{'mode':<19}{'bits':>6}{'score':>8}{'difference':>12}{'95% interval':>17}{'changed':>10}  verdict")
        for mode, figures in modes.items():
            print(_task_line(mode, figures["bits"], figures["tasks"][task]))
