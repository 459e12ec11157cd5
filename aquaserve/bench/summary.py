"""A stage's figures, as they stand in the JSON report. Times are in seconds."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from aquaserve.bench.client import Reply
from aquaserve.bench.load import Stage


@dataclass(frozen=True)
class Target:
    """The latency limits, in seconds. A request that succeeds within both counts towards goodput."""

    first_token: float
    per_token: float

    def is_met(self, reply: Reply) -> bool:
        return not reply.error and reply.first_token <= self.first_token and (reply.per_token or 0) <= self.per_token


def distribution(values: Iterable[float]) -> dict[str, float] | None:
    if not (found := list(values)):
        return None
    cuts = statistics.quantiles(found, n=100, method="inclusive") if len(found) > 1 else found * 99
    return {"mean": statistics.fmean(found), "p50": cuts[49], "p90": cuts[89], "p99": cuts[98], "max": max(found)}


def _record(reply: Reply, start: float) -> dict[str, Any]:
    return {
        "due": reply.due - start,
        "first_token": None if reply.error else reply.first_token,
        "per_token": None if reply.error else reply.per_token,
        "latency": reply.end - reply.due,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": reply.cached_tokens,
        "output_tokens": reply.output_tokens,
        "error": reply.error,
    }


def summarize(stage: Stage, target: Target) -> dict[str, Any]:
    done = [reply for reply in stage.replies if not reply.error]
    prompt_tokens, output_tokens = sum(r.prompt_tokens for r in done), sum(r.output_tokens for r in done)
    return {
        "name": str(stage.applied),
        **asdict(stage.load),
        "applied": asdict(stage.applied),
        "seconds": stage.seconds,
        "sent": len(stage.replies),
        "failed": len(stage.replies) - len(done),
        "errors": dict(Counter(reply.error for reply in stage.replies if reply.error).most_common()),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(reply.cached_tokens for reply in done),
        "output_tokens": output_tokens,
        "requests_per_second": stage.throughput,
        "prompt_tokens_per_second": prompt_tokens / stage.seconds,
        "output_tokens_per_second": output_tokens / stage.seconds,
        "goodput": sum(map(target.is_met, done)) / stage.seconds,
        "first_token": distribution(reply.first_token for reply in done),
        "between_tokens": distribution(after - before for reply in done for before, after in pairwise(reply.times)),
        "per_token": distribution(reply.per_token for reply in done if reply.per_token is not None),
        "latency": distribution(reply.end - reply.due for reply in done),
        "send_delay": distribution(reply.sent - reply.due for reply in stage.replies),
        "client_cpu": stage.cpu_seconds / stage.seconds,
        "requests": [_record(reply, stage.start) for reply in stage.replies],
    }
