from bisect import bisect_left

import pytest

from aquaserve.engine.warmup import trial_lengths
from aquaserve.worker.graphs import MOST_ROWS, batch_sizes


@pytest.mark.parametrize("sequences", [1, 2, 3, 8, 100, 128, 256, 9000])
def test_start_ups_trial_passes_through_every_batch_size(sequences):
    sizes = batch_sizes(sequences)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == min(sequences, MOST_ROWS)
    lengths = trial_lengths(sizes, 4096)
    batches = [sum(length > step for length in lengths) for step in range(max(lengths))]
    assert [sizes[bisect_left(sizes, batch)] for batch in batches] == sizes[::-1]
