"""When a recurrent state is copied, so that a later request, or the same one after a preemption, can start from it.

A snapshot is as large as thousands of tokens' pages, so there is one only where a hit is likely: at a sequence's
`resume_points`, and at the last page boundary of its reply. Each is taken in passing by the step that crosses it, and
only if there is room. A running sequence holds on to its latest once its pages are the larger.
"""

from array import array
from collections.abc import Iterable

from aquaserve.config.paging import PAGE
from aquaserve.kv_cache.block_pool import BlockPool, Page
from aquaserve.kv_cache.layout import CacheLayout, PageAddress, Span, StateTable
from aquaserve.scheduler.sequence import Sequence

Save = tuple[bytes, tuple[PageAddress, ...]]


def _table(blocks: tuple[int, ...]) -> bytes:
    return array("i", blocks).tobytes()


class Snapshots:
    """The policy for snapshots, on behalf of the KVCacheManager."""

    def __init__(self, pool: BlockPool, layout: CacheLayout, enabled: bool) -> None:
        self._pool, self._layout, self._enabled = pool, layout, enabled
        self._unpublished: dict[int, list[tuple[Sequence, int, Page]]] = {}  # by step, with the pages before each

    def due(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """The positions in a span, in order, before which the state is worth keeping."""
        if not self._enabled:
            return []
        points = {pages * PAGE for pages in sequence.resume_points}
        if len(sequence.prompt) < end == sequence.length:
            points.add(end // PAGE * PAGE)
        return sorted(point for point in points if start < point <= end)

    def plan(self, sequence: Sequence, span: Span, others: Iterable[Sequence]) -> Span:
        """Gives a span its states. It takes one snapshot at most, and only if all who run could then open a page."""
        held = sequence.state
        table = StateTable(sequence.state_table, _table(sequence.restore.blocks) if sequence.restore else b"")
        due, layout = self.due(sequence, span.start, span.end), self._layout
        if due and self._pool.available >= layout.state + layout.page.running * sum(bool(one.room) for one in others):
            self._pool.extend(held, len(held.pages) + 1, hot=False)
            table = table._replace(snapshot=_table(held.pages[-1].blocks), snapshot_at=due[-1])
        return span._replace(state=table)

    def mark_launched(self, step: int, sequence: Sequence, span: Span) -> None:
        sequence.restore = None
        if span.state and span.state.snapshot:
            taken = sequence, span.state.snapshot_at // PAGE, sequence.state.pages[-1]
            self._unpublished.setdefault(step, []).append(taken)

    def keys_in_progress(self) -> set[bytes]:
        """The keys of the snapshots that launched steps take in prompts."""
        taken = (item for items in self._unpublished.values() for item in items)
        return {one.key(pages - 1) for one, pages, page in taken if page.users and pages in one.resume_points}

    def publish(self, step: int) -> list[Save]:
        """Lets others find a step's snapshots, and returns those that a lower tier should have."""
        pool, saves = self._pool, list[Save]()
        for sequence, pages, snapshot in self._unpublished.pop(step, ()):
            if not snapshot.users:
                continue
            held, key = sequence.state, sequence.key(pages - 1)
            if pool.publish(snapshot, key) and pages in sequence.resume_points:
                saves.append((key, (snapshot.address(pages - 1),)))
            holds_on = snapshot.key and pages * self._layout.page.running >= self._layout.state
            pool.release_before(held, held.pages.index(snapshot, held.first) + (not holds_on))
            if sequence.reply_snapshot:
                pool.demote(pool.find(held.group, sequence.key(sequence.reply_snapshot - 1)))
            sequence.reply_snapshot = 0 if pages in sequence.resume_points else pages
        return saves

    def release(self, sequence: Sequence) -> list[Save]:
        """Releases a sequence's state and snapshots, and returns its reply's if a lower tier should have that."""
        pages, sequence.reply_snapshot, sequence.restore = sequence.reply_snapshot, 0, None
        self._pool.release(sequence.state)
        found = self._pool.match(sequence.state.group, [sequence.key(pages - 1)] if pages else [])
        return [(sequence.key(pages - 1), (snapshot.address(pages - 1),)) for snapshot in found]
