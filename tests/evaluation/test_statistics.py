import math
import random

import pytest

from aquaserve.evaluation.statistics import rise_interval, score_interval, verdict


def test_an_interval_is_agresti_and_mins_for_paired_proportions():
    """With b and c discordant pairs, and m = n + 2: (c − b) / m, and variance (b + c + 1 − (c − b)² / m) / m²."""
    ours, exact = [0] * 9 + [1] * 3 + [1] * 38, [1] * 9 + [0] * 3 + [1] * 38
    margin = 1.959964 * math.sqrt(13 - 36 / 52) / 52
    assert score_interval(ours, exact) == pytest.approx((-6 / 52 - margin, -6 / 52 + margin))


def test_intervals_cover_the_truth_about_19_times_in_20():
    rng, scores, rises = random.Random(0), 0, 0
    for _ in range(1000):
        exact = [rng.random() < 0.6 for _ in range(50)]
        low, high = score_interval([rng.random() < (0.8 if right else 0.1) for right in exact], exact)
        scores += low < 0.6 * 0.8 + 0.4 * 0.1 - 0.6 < high
        low, high = rise_interval([rng.gauss(0.64, 1) for _ in range(64)], 64 * 128)
        rises += low < math.expm1(0.005) < high
    assert 925 < scores < 975 and 925 < rises < 975


@pytest.mark.parametrize(
    ("wrong", "count", "said"),
    [(0, 10, "no loss shown"), (0, 300, "as good"), (2, 50, "no loss shown"), (8, 50, "worse")],
)
def test_a_verdict_claims_only_what_so_many_questions_can_show(wrong, count, said):
    assert verdict(score_interval([0] * wrong + [1] * (count - wrong), [1] * count)) == said
