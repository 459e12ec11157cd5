"""Finds stop strings in text that arrives in pieces."""


class StopStrings:
    """Stops at the string that is complete first, or the longest of those, so the cut doesn't depend on the pieces."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.found = False
        self._stops = stops
        self._held = ""  # the longest end of the text so far that could still become a stop string

    def push(self, piece: str, armed: bool = True) -> str:
        """The text that is now safe to send. Unless `armed`, a stop string that ends in this piece is plain text."""
        if not self._stops:
            return piece
        text = self._held + piece
        if armed:
            starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
                self.found, self._held = True, ""
                return text[: min(matches)[1]]
        safe = next((at for at in range(len(text)) if self._could_grow(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_grow(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
