"""What a user can ask of calibration. No torch."""

from dataclasses import dataclass

METHODS = ("fisher", "paper")


@dataclass(frozen=True)
class Settings:
    method: str = METHODS[0]
    bits: float | None = None  # of a record. If unset, widths start narrow and grow until `max_loss` is met.
    max_loss: float = 0.01
