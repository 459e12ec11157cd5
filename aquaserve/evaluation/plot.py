"""Plots KL divergence against bits per value."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from aquaserve.calibration.loss import Score
from aquaserve.system.errors import UserError

_MARKERS = {"record": "o", "hot": "s", "rebuilt": "^"}


def plot_loss(runs: Mapping[str, Mapping[str, Score]], title: str, path: Path) -> None:
    """Saves the plot to `path`. `runs` maps each bundle's label to its scores: record, hot and rebuilt."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, marker in _MARKERS.items():
        points = [(scores[name].bits, scores[name].loss.kl, label) for label, scores in runs.items()]
        axes.scatter([p[0] for p in points], [p[1] for p in points], marker=marker, label=name)
        for bits, kl, label in points if len(runs) > 1 and name != "hot" else ():
            axes.annotate(label, (bits, kl), (6, -3), textcoords="offset points", fontsize=8, parse_math=False)
    axes.set(xlabel="bits a value", ylabel="KL divergence from the exact cache (nats)", xlim=(0, 9))
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise UserError(f"Can't write the plot to {path}: {getattr(error, 'strerror', None) or error}") from None
