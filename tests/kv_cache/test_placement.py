import random
from itertools import pairwise

import pytest

from aquaserve.kv_cache.placement import _best_block, _blocks, _pack


def test_sizes_that_first_fit_spills_over_are_packed_exactly():
    assert _blocks([16 * size for size in (4, 4, 3, 3, 3, 3)], 160) == 2


@pytest.mark.parametrize("seed", range(50))
def test_packed_parts_stay_aligned_inside_their_blocks_and_never_overlap(seed):
    rng = random.Random(seed)
    sizes = [16 * rng.randint(16, 3000) for _ in range(rng.randint(1, 40))]
    block = max(*sizes, int(sum(sizes) / rng.uniform(0.9, 6)))
    spans = sorted((part, at, at + size) for (part, at), size in zip(_pack(sizes, block), sizes, strict=True))
    assert all(at % 16 == 0 and 0 <= at < end <= block for _, at, end in spans)
    assert all(a[0] < b[0] or a[2] <= b[1] for a, b in pairwise(spans))
    assert {part for part, _, _ in spans} == set(range(_blocks(sizes, block)))


@pytest.mark.parametrize("seed", range(5))
def test_a_record_of_uneven_layers_fits_three_blocks_with_a_thousandth_to_spare(seed):
    """At SmolLM2-360M's shapes and 2 bits a value."""
    rng = random.Random(seed)
    shares = [rng.uniform(1, 2) for _ in range(32)]
    layers = [int(655_360 * share / sum(shares)) // 16 * 16 for share in shares]
    assert _blocks(layers, int(1.001 * sum(layers) / 3)) == 3


@pytest.mark.parametrize("seed", range(10))
def test_hot_slabs_of_three_sizes_are_padded_by_under_two_percent(seed):
    """At SmolLM2-135M's shapes: records of 2 bits, and 14 of the 60 keys and values at 8 bits where the rest have 4."""
    rng = random.Random(seed)
    shares = [rng.uniform(1, 2) for _ in range(30)]
    records = [int(368_640 * share / sum(shares)) // 16 * 16 for share in shares]
    widths = rng.sample([8] * 14 + [4] * 46, 60)
    slabs = [640 + 1024 * (keys + values) for keys, values in zip(widths[::2], widths[1::2], strict=True)] * 3
    block = _best_block([records, slabs], max(records + slabs))
    assert _blocks(slabs, block) * block < 1.02 * sum(slabs)
    assert _blocks(records, block) * block < 1.01 * sum(records)
