"""Writes English of a given length in tokens, fast enough not to disturb the timing of other streams."""

import random
from collections.abc import Callable

TokenCounter = Callable[[str], float]  # the tokens in a text

_WORDS = {
    kind: words.split(", ")
    for kind, words in {
        "who": "engineer, farmer, council, teacher, pilot, nurse, editor, crew, auditor, student, mayor, chemist, "
        "driver, judge, baker, curator, surveyor, manager, committee, librarian, architect, merchant, doctor, captain",
        "did": "inspected, described, repaired, measured, ordered, questioned, moved, painted, reviewed, sold, found, "
        "replaced, tested, recorded, approved, cleaned, studied, delivered, borrowed, rejected, designed, insured",
        "sort": "old, narrow, northern, damaged, quiet, expensive, second, wooden, empty, public, unusual, temporary, "
        "heavy, modern, forgotten, small, bright, famous, private, coastal, original, spare, frozen, crowded",
        "what": "bridge, ledger, engine, garden, contract, harbour, map, pump, archive, roof, schedule, telescope, "
        "warehouse, road, sample, budget, orchard, cable, station, letter, furnace, boat, laboratory, fence",
        "when": "on Monday, last winter, before dawn, after the storm, in March, during the strike, at noon, "
        "a year later, that evening, within a week, over the summer, by the end of May, on Friday, in the autumn",
        "why": "prices had risen, nobody else would, the rules had changed, the river was high, time was short, "
        "a neighbour had complained, the first attempt had failed, the money had arrived, the figures looked wrong",
    }.items()
}
_SHAPES = (
    "{when}, the {who} {did} the {sort} {what} because {why}.",
    "the {sort} {what} was {did} {when}, although the {who} said that {why}.",
    "{when}, when {why}, the {who} {did} the {sort} {what}.",
    "because {why}, the {sort} {what} that the {who} {did} was not ready {when}.",
    "the {who} who {did} the {sort} {what} {when} later wrote that {why}.",
)
_STOCK = 512  # sentences that are counted once, and make up the body of every text


def sentence(rng: random.Random) -> str:
    """A random sentence, one of some 200 million."""
    text = rng.choice(_SHAPES).format_map({kind: rng.choice(words) for kind, words in _WORDS.items()})
    return text[0].upper() + text[1:]


class TextGenerator:
    """Generates random English prompts of a given length in tokens."""

    def __init__(self, count: TokenCounter, rng: random.Random) -> None:
        self._count, self._rng = count, rng
        self._stock = [(text, count(text)) for text in (" " + sentence(rng) for _ in range(_STOCK))]

    def write(self, tokens: int, ending: str = "") -> str:
        """A text of about `tokens` tokens. Its first sentence is new, so texts share only a few tokens of prefix."""
        ending = ending if 2 * self._count(ending) <= tokens else ""
        parts, left = [], tokens - self._count(ending)
        cost = self._count(text := sentence(self._rng))
        while cost <= left:
            parts.append(text)
            left -= cost
            text, cost = self._rng.choice(self._stock)
        while self._count(text) > left and " " in text:
            text = text.rpartition(" ")[0]
        return "".join([*parts, text, ending])
