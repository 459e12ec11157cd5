"""Shows a run: as a table in the terminal, and as a page that needs no other file."""

import json
from collections.abc import Callable
from importlib.resources import files
from operator import itemgetter
from pathlib import Path
from typing import Any

import jinja2

from aquaserve.bench.chart import Chart, Series
from aquaserve.system.errors import UserError

Figures = dict[str, Any]
MOST_POINTS = 2000  # of one stage in a plot


def _milliseconds(name: str, cut: str) -> Callable[[Figures], str]:
    return lambda stage: f"{stage[name][cut] * 1000:,.1f}" if stage[name] else "-"


COLUMNS: dict[str, Callable[[Figures], str]] = {
    "load": lambda stage: stage["name"],
    "sent": lambda stage: f"{stage['sent']:,}",
    "failed": lambda stage: f"{stage['failed']:,}",
    "req/s": lambda stage: f"{stage['requests_per_second']:,.2f}",
    "goodput": lambda stage: f"{stage['goodput']:,.2f}",
    "out tok/s": lambda stage: f"{stage['output_tokens_per_second']:,.1f}",
    "cached": lambda stage: f"{stage['cached_tokens'] / (stage['prompt_tokens'] or 1):.0%}",
    "first p50 ms": _milliseconds("first_token", "p50"),
    "first p99 ms": _milliseconds("first_token", "p99"),
    "gap p50 ms": _milliseconds("between_tokens", "p50"),
    "gap p99 ms": _milliseconds("between_tokens", "p99"),
    "whole p50 ms": _milliseconds("latency", "p50"),
    "whole p99 ms": _milliseconds("latency", "p99"),
}


def table_line(stage: Figures | None) -> str:
    """A stage's row of the terminal's table, or the heading if `stage` is None."""
    (_, load), *cells = ((name, show(stage) if stage else name) for name, show in COLUMNS.items())
    return f"{load:<15}" + "".join(f" {cell:>{max(len(name), 6) + 1}}" for name, cell in cells)


def _short_name(stage: Figures) -> str:
    applied = stage["applied"]
    return f"×{applied['concurrency']}" if applied["concurrency"] else f"{applied['rate']:.3g}/s"


def _by_load(stages: list[Figures], kind: str) -> list[Figures]:
    return sorted((stage for stage in stages if stage["applied"][kind]), key=lambda stage: stage["applied"][kind])


def _charts(stages: list[Figures]) -> list[Chart]:
    kinds = {
        "fixed users": _by_load(stages, "concurrency"),
        "Poisson": _by_load(stages, "rate"),
    }

    def series(name: str, own: list[Figures], point: Callable[[Figures], tuple[float, float]]) -> Series:
        labels = () if name.endswith("p50") else tuple(map(_short_name, own))  # its p99 stands right above it
        return Series(name, list(map(point, own)), labels=labels)

    def against_throughput(title: str, name: str) -> Chart:
        def point(cut: str) -> Callable[[Figures], tuple[float, float]]:
            return lambda stage: (stage["output_tokens_per_second"], stage[name][cut] * 1000)

        lines = [
            series(f"{kind}, {cut}", [stage for stage in own if stage[name]], point(cut))
            for kind, own in kinds.items()
            for cut in ("p50", "p99")
        ]
        return Chart.of(title, "output tokens a second", "ms", lines)

    def each_request(title: str, name: str) -> Chart:
        series = []
        for stage in stages:
            points = [(one["due"], one[name] * 1000) for one in stage["requests"] if one[name] is not None]
            series.append(Series(stage["name"], points[:: 1 + len(points) // MOST_POINTS], joined=False))
        return Chart.of(title, "seconds into the stage", "ms", series)

    good = [series(kind, own, itemgetter("requests_per_second", "goodput")) for kind, own in kinds.items()]
    return [
        against_throughput("Time to first token", "first_token"),
        against_throughput("Time between tokens", "between_tokens"),
        against_throughput("Time for a whole request", "latency"),
        Chart.of("Goodput", "requests a second", "within the target", good),
        each_request("Each request's first token", "first_token"),
        each_request("Each request's mean time a token", "per_token"),
    ]


def page(run: Figures) -> str:
    source = files("aquaserve.bench").joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return template.render(run=run, columns=COLUMNS, charts=_charts(run["stages"]))


def paths(name: Path) -> tuple[Path, Path]:
    stem = str(name).removesuffix(".json").removesuffix(".html")
    return Path(f"{stem}.json"), Path(f"{stem}.html")


def save(run: Figures, name: Path) -> None:
    for path, text in zip(paths(name), (json.dumps(run, indent=1), page(run)), strict=True):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n", encoding="utf-8", errors="replace")
        except OSError as error:
            raise UserError(f"Can't write {path}: {error.strerror}.") from None
