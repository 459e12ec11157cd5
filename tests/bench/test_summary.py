import random

import numpy as np
import pytest

from aquaserve.bench.client import Reply
from aquaserve.bench.load import Load, Stage
from aquaserve.bench.summary import Target, distribution, summarize


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_percentiles_agree_with_numpy(count):
    rng = random.Random(count)
    found = distribution(values := [rng.expovariate(1) for _ in range(count)])
    assert [found["p50"], found["p90"], found["p99"]] == pytest.approx(np.percentile(values, [50, 90, 99]))


def test_goodput_leaves_out_the_late_the_slow_and_the_failed():
    def reply(times, error=None):
        return Reply(10, 10, times[-1], times, prompt_tokens=5, output_tokens=len(times), error=error)

    replies = [reply([11, 11.5]), reply([11]), reply([13, 13.5]), reply([11, 12, 14]), reply([11, 20], "Broke.")]
    found = summarize(Stage(Load(5), 10, 10, 0, replies), Target(first_token=2, per_token=1))
    assert (found["goodput"], found["requests_per_second"], found["output_tokens_per_second"]) == (0.2, 0.4, 0.8)
    assert (found["sent"], found["failed"], found["errors"]) == (5, 1, {"Broke.": 1})
    assert (found["first_token"]["max"], found["between_tokens"]["max"], found["per_token"]["max"]) == (3, 2, 1.5)
