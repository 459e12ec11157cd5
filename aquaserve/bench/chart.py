"""Lays out a plot, for the report's template to draw as SVG."""

import math
from dataclasses import dataclass

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Series:
    """One named set of points in a chart, drawn as a line if `joined`."""

    name: str
    points: Points
    joined: bool = True
    labels: tuple[str, ...] = ()  # of each point, if they have any


@dataclass(frozen=True)
class Axis:
    """A chart's axis, which runs from zero to a round number."""

    label: str
    ticks: list[float]

    @classmethod
    def over(cls, label: str, values: list[float]) -> "Axis":
        top = max(values, default=0) or 1
        power = 10 ** math.floor(math.log10(top / 5))
        step = next(power * digit for digit in (1, 2, 5, 10, 20) if 5 * power * digit >= top)
        return cls(label, [step * index for index in range(math.ceil(top / step) + 1)])

    def place(self, value: float, pixels: int) -> float:
        return round(value / self.ticks[-1] * pixels, 1)


@dataclass(frozen=True)
class Chart:
    """One plot of the HTML report: its title, axes and series."""

    title: str
    x: Axis
    y: Axis
    series: list[Series]

    @classmethod
    def of(cls, title: str, x: str, y: str, series: list[Series]) -> "Chart":
        points = [point for one in series for point in one.points]
        across, up = Axis.over(x, [p[0] for p in points]), Axis.over(y, [p[1] for p in points])
        return cls(title, across, up, [one for one in series if one.points])
