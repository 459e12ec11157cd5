"""Plans attention to the recent tokens, which a mode that seals reads exactly, from tails and from staging.

A tail is a ring, so a half page overwrites tokens that the half page before it has to see. They take turns, in passes
that each store and then attend. A decode step has work only in the first.
"""

from aquaserve.config.paging import HALF_PAGE, PAGE, first_exact
from aquaserve.kernels.worklist import Segment
from aquaserve.kv_cache.group import split_at
from aquaserve.kv_cache.layout import Span

TAIL_PASSES = 3  # the start of a span's first whole page, and the two halves of its unfinished one


class RecentWork:
    """What each of a step's passes stores, and what attends: the passes on tails in order, and then that on staging."""

    def __init__(self, recent: int) -> None:
        self.recent = recent
        self.stores: list[list[Segment]] = [[] for _ in range(TAIL_PASSES + 1)]
        self.attends: list[list[Segment]] = [[] for _ in range(TAIL_PASSES + 1)]

    def add(self, span: Span, row: int, tail: int) -> list[Segment]:
        """Adds a span that begins at `row`, and returns its pieces. Table rows `tail` and the next are its tail."""
        whole = range(0) if span.start % PAGE else span.filled
        staged = len(self.stores[-1]) - whole.start  # where page 0 would be
        for page in whole:
            self.stores[-1].append(
                Segment(row + page * PAGE - span.start, PAGE, page * PAGE, page * PAGE, staged + page)
            )
        pieces, turn = [], 0
        for at, size, position in split_at(HALF_PAGE, span, row):
            first = max(first_exact(position, self.recent), span.exact_from)
            pieces.append(piece := Segment(at, size, position, first, tail))
            if position // PAGE in whole and first // PAGE in whole:
                self.attends[-1].append(piece._replace(entry=staged + first // PAGE))
                if self.recent and position + size == whole.stop * PAGE:  # the next page's first half will read it
                    self.stores[turn].append(piece)
            else:
                self.stores[turn].append(piece)
                self.attends[turn].append(piece)
                turn += 1
        return pieces

    def add_held(self, span: Span, row: int, entry: int) -> list[Segment]:
        """Adds a span whose tail is empty, and which so needs one pass alone. Returns its pieces.

        The table's rows from `entry` on are a held page for each of its whole pages, and then its tail, twice if it
        has no whole page.
        """
        origin, pieces = entry - span.start // PAGE, []
        for at, size, position in split_at(HALF_PAGE, span, row):
            first = max(first_exact(position, self.recent), span.exact_from)
            pieces.append(Segment(at, size, position, first, origin + first // PAGE))
        self.stores[0] += pieces
        self.attends[0] += pieces
        if self.recent and span.filled and span.end % PAGE <= HALF_PAGE:  # the tail's second half is the page before's
            position = span.filled.stop * PAGE - HALF_PAGE
            tail = origin + span.filled.stop
            self.stores[0].append(Segment(row + position - span.start, HALF_PAGE, position, position, tail))
        return pieces
