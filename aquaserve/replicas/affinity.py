"""The routing rule: which replica holds a conversation, and when it is too busy to get it back. No Ray.

The longest match alone would send every conversation to the first replica that saw their system prompt. So each
conversation is remembered once, by its latest transcript, and a beginning that several have belongs to none of them.
"""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Mapping

import numpy as np

CROWD = 3  # conversations; what so many share is worth computing on every replica
MARGIN = 256  # bytes, about half a page, by which a match must pass what a crowd shares
_ENTRY_BYTES = 2048  # charged beside a transcript's length, which also bounds their number


def overloaded(load: int, least: int) -> bool:
    return load > 1.5 * least + 8


class Affinity:
    """Remembers which replica served each conversation, and sends the next turn there unless it is overloaded."""

    def __init__(self, capacity: int = 128 << 20) -> None:
        self._room = capacity
        self._sorted: list[bytes] = []  # so a transcript's longest matches are its neighbours
        self._holders: OrderedDict[bytes, str] = OrderedDict()  # least recently seen first
        self._held: Counter[str] = Counter()

    def choose(self, transcript: bytes | None, loads: Mapping[str, int]) -> str:
        """One of the replicas in `loads`, which gives each one's requests in flight."""
        idlest = min(loads, key=lambda replica: (loads[replica], self._held[replica]))
        earlier = self._conversation(transcript) if transcript else None
        holder = self._holders[earlier] if earlier else idlest
        return holder if holder in loads and not overloaded(loads[holder], loads[idlest]) else idlest

    def remember(self, transcript: bytes, replica: str) -> None:
        earlier = self._conversation(transcript)
        if earlier and transcript.startswith(earlier):
            self._forget(earlier)
        bisect.insort(self._sorted, transcript)
        self._holders[transcript] = replica
        self._held[replica] += 1
        self._room -= len(transcript) + _ENTRY_BYTES
        while self._room < 0:
            self._forget(next(iter(self._holders)))

    def _conversation(self, transcript: bytes) -> bytes | None:
        """The transcript that this one continues, or else one of which it is a variant, such as an edit."""
        place = bisect.bisect(self._sorted, transcript)
        near = self._sorted[max(0, place - CROWD) : place + CROWD]
        if continued := [earlier for earlier in near if transcript.startswith(earlier)]:
            return continued[-1]
        matches = sorted(((_shared(transcript, earlier), earlier) for earlier in near), reverse=True)
        common = matches[CROWD - 1][0] if len(matches) >= CROWD else 0
        return matches[0][1] if matches and matches[0][0] >= common + MARGIN else None

    def _forget(self, transcript: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, transcript)]
        self._held -= Counter([self._holders.pop(transcript)])
        self._room += len(transcript) + _ENTRY_BYTES


def _shared(one: bytes, other: bytes) -> int:
    """The length of their common beginning."""
    length = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, length) != np.frombuffer(other, np.uint8, length)
    return int(differs.argmax()) if differs.any() else length
