"""A line of results."""

from dataclasses import dataclass

_LINE = "{:<4}  {:<66}  {:>9}  {:>9}  {:>11}  {:>11}  {}"
HEADER = _LINE.format("", "", "found", "limit", "ours, µs", "PyTorch, µs", "")


@dataclass(frozen=True)
class Row:
    name: str
    found: float | None = None  # an error, unless the name says otherwise
    limit: float | None = None
    seconds: float | None = None
    baseline_seconds: float | None = None
    note: str = ""
    crashed: bool = False
    at_least: bool = False  # the limit is a floor

    @property
    def passed(self) -> bool:
        if self.crashed or self.limit is None:
            return not self.crashed
        return self.found is not None and (self.found >= self.limit if self.at_least else self.found <= self.limit)

    def __str__(self) -> str:
        bounds = ("" if x is None else f"{x:.3g}" for x in (self.found, self.limit))
        times = ("" if x is None else f"{x * 1e6:,.1f}" for x in (self.seconds, self.baseline_seconds))
        return _LINE.format("ok" if self.passed else "FAIL", self.name, *bounds, *times, self.note).rstrip()
