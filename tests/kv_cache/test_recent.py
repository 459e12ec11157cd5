"""Plans for tails and staging, played on slots that remember which position was last stored in them."""

import random

import pytest

from aquaserve.config.paging import HALF_PAGE, PAGE
from aquaserve.kv_cache.layout import Span
from aquaserve.kv_cache.recent import RecentWork


def seen_by_each(span, recent, tail):
    """The positions that each of a span's queries finds in the slots that it attends to."""
    work, staging, seen = RecentWork(recent), {}, {}
    pieces = work.add(span, 0, 0)
    for turn, (stores, attends) in enumerate(zip(work.stores, work.attends, strict=True)):
        staged = turn == len(work.stores) - 1

        def slot(segment, position, staged=staged):
            return (segment.entry + position // PAGE - segment.first // PAGE) * PAGE * staged + position % PAGE

        memory = staging if staged else tail
        memory |= {slot(s, p): p for s in stores for p in range(s.position, s.position + s.size)}
        for s in attends:
            assert s.row == s.position - span.start
            for p in range(s.position, s.position + s.size):
                assert p not in seen
                seen[p] = [memory.get(slot(s, key)) for key in range(s.first, p + 1)]
    assert all(seen[s.position][0] == s.first for s in pieces)  # where the sealed keys end
    return seen


@pytest.mark.parametrize("recent", [0, HALF_PAGE])
@pytest.mark.parametrize("seed", range(12))
def test_however_a_text_is_cut_each_query_sees_the_same_recent_tokens(recent, seed):
    rng, tail = random.Random(seed), {}
    start = exact_from = rng.choice([0, 0, 2 * PAGE, 2 * PAGE - recent])
    for _ in range(12):
        end = start + rng.choice([1, 30, HALF_PAGE, 100, PAGE, 2 * PAGE, 2 * PAGE + 9, PAGE + 100])
        if start % PAGE:
            end = min(end, (Span(start, end, (), exact_from).filled.start + 1) * PAGE)
        seen = seen_by_each(Span(start, end, (), exact_from), recent, tail)
        assert sorted(seen) == list(range(start, end))
        for position, found in seen.items():
            first = position // PAGE * PAGE - (recent if position % PAGE < HALF_PAGE else 0)
            assert found == list(range(max(first, exact_from), position + 1))
        start = end
