"""Decides which form gets more bits when a path (record, hot or rebuilt) loses too much quality. No torch.

A loss of k nats a token (`Loss.nats`) raises perplexity by eᵏ − 1, and that is what is held to the limit.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from aquaserve.system.errors import UserError

RECORD_BITS = {"fisher": (1.5, 1.75, 2.0, 2.25, 2.625, 3.0, 4.0, 6.0, 8.0), "paper": (2.0, 3.0, 4.0)}
# A block holds a sequence's sinks, which take half a bit a value of one page, so finer steps would be lost as padding.
HOT_BITS = (3.5, 4.0, 4.5, 5.25, 6.0, 7.0, 8.5)  # the last is 8 bits throughout
# The most by which a bit more divides a form's loss, as a rule. Bits go where they save most, so it can be over 4: it
# is 8 for OLMo 2's records, and 5 for granite-4.0-350m's hot copies.
CUTS = {"record": 10, "hot": 5}

AIM = 0.8  # of the limit. Other text loses more than calibration's: WikiText-2, with Granite, a quarter more.


class Widths(NamedTuple):
    """The bits per value of the record and of the hot copy."""

    record: float
    hot: float


def first_widths(method: str, bits: float | None = None) -> Widths:
    """The narrowest widths, or those for a record of fixed `bits`, whose hot copy is made to err about as much."""
    if bits is None:
        return Widths(RECORD_BITS[method][0], HOT_BITS[0])
    return Widths(bits, min(max(bits + 2, HOT_BITS[0]), 5.25))


def paths_over_limit(lost: Mapping[str, float], max_loss: float) -> list[str]:
    return [path for path, nats in lost.items() if not nats <= math.log1p(max_loss)]


def _at_best(lost: Mapping[str, float], widths: Widths, wider: Widths) -> dict[str, float]:
    """The least that each path could lose at the `wider` widths."""
    forms = {name: lost[name] / cut ** (getattr(wider, name) - getattr(widths, name)) for name, cut in CUTS.items()}
    both = lost["record"] + lost["hot"]
    return forms | {"rebuilt": lost["rebuilt"] * sum(forms.values()) / both if both else lost["rebuilt"]}


def _one_step(method: str, widths: Widths, lost: Mapping[str, float], max_loss: float) -> Widths | None:
    """Widens the forms that are to blame, or returns None if there are none or they are at their widest."""
    if not (failing := paths_over_limit(lost, max_loss)):
        return None
    ladders = {"record": RECORD_BITS[method], "hot": HOT_BITS}
    wider = {name: [bits for bits in ladder if bits > getattr(widths, name)] for name, ladder in ladders.items()}
    chosen = [name for name in ladders if name in failing]
    if not chosen:  # only the rebuilt copy fails. It has the errors of both forms, so the larger is cut.
        chosen = sorted(filter(wider.get, ladders), key=lost.__getitem__)[-1:]
    if not chosen or not all(wider[name] for name in chosen):
        return None
    return widths._replace(**{name: wider[name][0] for name in chosen})


def widen(method: str, widths: Widths, lost: Mapping[str, float], max_loss: float) -> Widths | None:
    """The next widths to try, or None if these will do. Raises UserError if even the widest would not.

    Each try reads the held-out text four times, so widths that would fall short even at best are skipped.
    """
    wider = widths
    while step := _one_step(method, wider, _at_best(lost, widths, wider), AIM * max_loss):
        wider = step
    if wider != widths:
        return wider
    if not (failing := paths_over_limit(lost, max_loss)):
        return None
    worst = max(failing, key=lost.__getitem__)
    raise UserError(
        f"No width keeps the loss within {max_loss:.2%}: the {worst} path still loses "
        f"{math.expm1(lost[worst]):.2%}. "
        "Raise --kv-max-loss, accept a width with --kv-bits, calibrate on your own text with --data, "
        f"{'use --kv-method fisher, ' * (method == 'paper')}or serve with --kv-cache exact."
    )
