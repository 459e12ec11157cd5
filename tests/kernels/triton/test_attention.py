from unittest import mock

import pytest
import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.cache import CacheCase, check_exact, check_records
from aquaserve.kernels.check.decode import check_decodes
from aquaserve.kernels.check.hot import check_hot
from aquaserve.kernels.layout import Heads
from aquaserve.kernels.worklist import Segment, Worklist


def heads(queries, kv, size, dtype):
    return Heads(queries, kv, size, size**-0.5, dtype)


@pytest.mark.parametrize(
    "shape",
    [
        (8, 2, 128, torch.bfloat16),
        (3, 1, 64, torch.float32),
        pytest.param((7, 1, 128, torch.float16), marks=pytest.mark.long),
        pytest.param((3, 3, 64, torch.float16), marks=pytest.mark.long),
        pytest.param((20, 1, 64, torch.float16), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_prefill_and_decode_in_one_step_match_the_reference(passes, shape):
    spans = (0, 1), (0, PAGE + 5), (PAGE - 1, 1), (PAGE - 3, 40), (PAGE, 1), (2 * PAGE + 17, 2)
    passes(check_exact, CacheCase(heads(*shape), spans))


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.long)], ids=str)
def test_long_contexts_are_split_and_merged_beside_short_ones(passes, dtype):
    spans = (3, 1), (41 * PAGE + 9, 1), (9 * PAGE + 100, 50), (8 * PAGE, 1), (4 * PAGE + 1, 1)
    passes(check_exact, CacheCase(heads(3, 1, 64, dtype), spans, layers=1))


def check_replayed(backend, case):
    """Each launch is captured on other work: a segment more, of other lengths, and the longest in another place."""
    from tests.kernels.triton.frozen import capturing

    backend = capturing(backend)
    attend = backend.attend_exact

    def replayed(q, pages, segments, layer, into):
        work = Worklist(Segment, len(segments) + 1, backend.device)
        work.fill([Segment(0, 1, position, 0, 0) for position in (*[0] * len(segments), 5 * PAGE)])
        (replay,) = backend.capture([lambda: attend(q, pages, work, layer, into)], None)
        work.fill(segments.rows())
        replay()

    backend.attend_exact = replayed
    return check_exact(backend, case)


def test_a_captured_launch_stays_right_when_contexts_grow_and_requests_leave(passes):
    spans = (9 * PAGE + 3, 1), (7, 1), (5 * PAGE, 1)
    passes(check_replayed, CacheCase(heads(4, 1, 64, torch.float16), spans, layers=1))


def items(backend, lengths, spare):
    """The (segment, first page, last page + 1) of each program that has work, as the kernels share it out."""
    from tests.kernels.triton.probe import share_out

    return share_out(backend.device, lengths, spare)


@pytest.mark.parametrize(("lengths", "spare"), [([1000, 1, 3, 90], 15), ([8, 8, 5], 7), ([9, 9, 9], 1), ([50, 7], 0)])
def test_splits_cover_each_context_once_and_none_is_longer_than_a_fair_share(run, lengths, spare):
    found = run(items, lengths, spare)
    for segment, length in enumerate(lengths):
        assert sorted(p for s, begin, end in found if s == segment for p in range(begin, end)) == list(range(length))
    assert max(end - begin for _, begin, end in found) <= max(4, -(-sum(lengths) // (spare + 1)))


def test_more_segments_than_a_launch_takes_are_all_served(run):
    assert run(launched, 600) == [(0, 256), (256, 256), (512, 88)]


def launched(backend, count):
    from aquaserve.kernels.triton.attention import Share, launch_splits, tile_for

    shape, found = heads(4, 1, 64, torch.float16), []
    work = Worklist(Segment, count, backend.device).fill([Segment(row, 1, 5, 0, 0) for row in range(count)])
    into = backend.empty_attention(torch.empty(count, 256, device=backend.device), shape)
    launch_splits(
        lambda grid, shared: found.append(shared[5:7]), tile_for(4, 2, 64), shape, Share(work, range(count)), into
    )
    return found


def check_in_small_windows(backend, check, case):
    """The real windows would take the interpreter minutes."""
    from aquaserve.kernels.triton import hot, prefill

    with (
        mock.patch.multiple(prefill, WINDOWS=(2, 1), TILES=(256, 128)),
        mock.patch.object(hot, "UNPACKED_FROM", 1),
        mock.patch.object(prefill, "_torch_attention", wraps=prefill._torch_attention) as attention,
    ):
        results = check(backend, case)
    assert attention.call_count == 4
    return results


@pytest.mark.parametrize("check", [check_exact, check_hot, check_records])
def test_a_long_chunks_distant_pages_go_to_torch_a_window_at_a_time(passes, check):
    spans = (PAGE + 9, 2), (3 * PAGE + 90, 2 * PAGE + 9), (2 * PAGE, 1)
    passes(check_in_small_windows, check, CacheCase(heads(4, 2, 64, torch.float16), spans, layers=1))


@pytest.mark.parametrize(
    "shape",
    [
        (8, 2, 128, torch.bfloat16),
        pytest.param((9, 3, 64, torch.float32), marks=pytest.mark.long),
        (2, 2, 64, torch.float16),
    ],
    ids=str,
)
def test_a_decodes_fused_attention_matches_the_reference(passes, shape):
    spans = (0, 1), (70, 1), (PAGE - 1, 1), (PAGE, 1), (PAGE + 64, 1), (6 * PAGE + 17, 1)
    passes(check_decodes, CacheCase(heads(*shape), spans[: 6 if shape[2] == 64 else 5]))


WINDOWED = {
    "the least window": CacheCase(Heads(3, 1, 64, 0.125, torch.float16, PAGE), ((0, 2 * PAGE + 70), (PAGE + 1, 1)), 1),
    "split, capped, with sinks": CacheCase(
        Heads(2, 1, 64, 0.2, torch.float16, 5 * PAGE + 50, 3.0),
        ((8 * PAGE + 3, 1), (5 * PAGE + 51, 1), (6 * PAGE, PAGE + 9)),
        layers=1,
        learned_sinks=True,
    ),
    "heads of 256": CacheCase(Heads(2, 1, 256, 0.06, torch.bfloat16), ((PAGE + 70, 1), (2 * PAGE, PAGE + 9)), 1),
}


@pytest.mark.parametrize("check", [check_exact, check_records, check_hot, check_decodes])
@pytest.mark.parametrize("name", WINDOWED)
def test_windows_caps_learned_sinks_and_wide_heads_match_the_reference(passes, name, check):
    passes(check, WINDOWED[name])


def test_hot_copies_of_wide_heads_are_unpacked_for_a_long_chunk(passes):
    passes(check_hot, CacheCase(Heads(2, 1, 256, 0.06, torch.bfloat16), ((8 * PAGE, 2 * PAGE),), 1))
