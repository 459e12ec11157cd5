"""Plots `eval`'s report: KL divergence against bits per value, and each task's change in score."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aquaserve.system.errors import UserError

_MARKERS = {"record": "o", "hot": "s", "rebuilt": "^", "fp8": "x"}

Report = Sequence[Mapping[str, Any]]


def _losses(axes: Axes, report: Report) -> None:
    for path, marker in _MARKERS.items():
        points = [(one["paths"][path]["bits"], one["paths"][path]["kl"], one["bundle"]) for one in report]
        axes.scatter([p[0] for p in points], [p[1] for p in points], marker=marker, label=path)
        for bits, kl, label in points if len(report) > 1 and path in ("record", "rebuilt") else ():
            axes.annotate(label, (bits, kl), (6, -3), textcoords="offset points", fontsize=8, parse_math=False)
    axes.set(xlabel="bits a value", ylabel="KL divergence from the exact cache (nats)", xlim=(0, 9))
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])


def _tasks(axes: Axes, report: Report) -> None:
    """Differences in score with their intervals, or if no task has marks the share of answers that changed."""
    runs = {
        f"{one['bundle']} {mode}" if len(report) > 1 else mode: figures["tasks"]
        for one in report
        for mode, figures in one["modes"].items()
        if mode != "exact"
    }
    exact = report[0]["modes"]["exact"]["tasks"]
    marked = [name for name, row in exact.items() if row["interval"]]
    names = marked or list(exact)
    for i, (label, tasks) in enumerate(runs.items()):
        places, rows = [n + 0.8 * ((i + 0.5) / len(runs) - 0.5) for n in range(len(names))], [tasks[n] for n in names]
        (dots,) = axes.plot(
            [100 * row["difference" if marked else "changed"] for row in rows], places, "o", label=label
        )
        if marked:
            low, high = ([100 * row["interval"][end] for row in rows] for end in (0, 1))
            axes.hlines(places, low, high, dots.get_color())
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_xlabel("score against the exact cache (points, 95% interval)" if marked else "answers that changed (%)")
    axes.invert_yaxis()


def plot_report(report: Report, title: str, path: Path) -> None:
    panels = [draw for key, draw in (("paths", _losses), ("modes", _tasks)) if key in report[0]]
    figure = Figure(figsize=(6.4, 4 * len(panels)), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    for draw, axes in zip(panels, figure.subplots(len(panels), squeeze=False).flat, strict=True):
        draw(axes, report)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise UserError(f"Can't write the plot to {path}: {getattr(error, 'strerror', None) or error}") from None
