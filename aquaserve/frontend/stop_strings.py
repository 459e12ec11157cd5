"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Mapping
from functools import reduce

_FIRST_MARK, _MARKS = 0xFDD0, 32  # Unicode's noncharacters


def marks_for(stops: tuple[str, ...], hidden: Mapping[str, int]) -> dict[int, tuple[str, str]]:
    """For each hidden token that a stop string spells, its spelling and a character that stands in for it."""
    every = "\0".join(stops)
    spelled = [(token, text) for text, token in hidden.items() if text in every][:_MARKS] if stops else []
    return {token: (text, chr(_FIRST_MARK + i)) for i, (token, text) in enumerate(spelled)}


class StopStrings:
    """Stops at the string that is complete first, or the longest of those, so the cut doesn't depend on the pieces."""

    def __init__(self, stops: tuple[str, ...], keep: bool = False, marks: Mapping[str, str] | None = None) -> None:
        """With `keep` the text includes its stop string. `marks` stand in it for hidden tokens, by their spellings."""
        self.found = ""
        self._keep, self._unmark = keep, dict.fromkeys(map(ord, (marks or {}).values()))
        self._stops = {stop: stop for stop in stops}  # as it was asked for, by how it may come
        for stop in stops if marks else ():
            self._stops[reduce(lambda text, pair: text.replace(*pair), (marks or {}).items(), stop)] = stop
        self._held = ""  # the longest end of the text so far that could still become a stop string

    def push(self, piece: str, armed: bool = True) -> str:
        """The text that is now safe to send. Unless `armed`, a stop string that ends in this piece is plain text."""
        if not self._stops:
            return piece
        text = self._held + piece
        if armed:
            starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
                end, start = min(matches)
                self.found, self._held = self._stops[text[start:end]], ""
                return text[:start].translate(self._unmark) + self.found * self._keep
        safe = next((at for at in range(len(text)) if self._could_grow(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe].translate(self._unmark)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.translate(self._unmark)

    def _could_grow(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
