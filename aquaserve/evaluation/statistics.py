"""95% confidence intervals for differences between two caches that were given the same inputs."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)
NEGLIGIBLE = 0.01  # of a score between 0 and 1


def score_interval(ours: Sequence[float], exact: Sequence[float]) -> tuple[float, float]:
    """For the mean difference in scores between 0 and 1.

    A few items that all agree prove little, so half an item is added to each of the four outcomes, as Agresti and Min
    do for paired proportions.
    """
    differences, count = [a - b for a, b in zip(ours, exact, strict=True)], len(ours) + 2
    mean = sum(differences) / count
    margin = _Z * math.sqrt(((sum(d * d for d in differences) + 1) / count - mean**2) / count)
    return max(mean - margin, -1), min(mean + margin, 1)


def rise_interval(excess: Sequence[float], tokens: int) -> tuple[float, float]:
    """For the rise in perplexity, from each page's excess nats. Pages are the sample, since neighbours err together."""
    margin, pages = _Z * stdev(excess) / math.sqrt(len(excess)), len(excess) / tokens
    return math.expm1((fmean(excess) - margin) * pages), math.expm1((fmean(excess) + margin) * pages)


def verdict(interval: tuple[float, float]) -> str:
    """What a `score_interval` shows: "worse", "as good" to within a point, or only "no loss shown"."""
    low, high = interval
    return "worse" if high < 0 else "as good" if low > -NEGLIGIBLE else "no loss shown"
