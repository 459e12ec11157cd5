"""When each choice of a request reached each stage, by the monotonic clock. Metrics and traces are made from it."""

import time
from dataclasses import dataclass

from aquaserve.frontend.frontend import Generation
from aquaserve.frontend.request import ChoiceOutput
from aquaserve.server.http.metrics import Metrics


@dataclass(slots=True)
class ChoiceTimes:
    """The stages of a choice that has had an output."""

    started: float  # the engine first gave it work
    first_token: float
    last_token: float


class Timings:
    """Follows one request, and adds what it sees to the metrics."""

    def __init__(self, metrics: Metrics) -> None:
        self.arrival = self.submitted = time.monotonic()
        self.choices: dict[int, ChoiceTimes] = {}  # in the order of their first tokens
        self._metrics = metrics

    @property
    def first(self) -> ChoiceTimes | None:
        return next(iter(self.choices.values()), None)

    def count(self, generation: Generation, news: list[ChoiceOutput]) -> list[ChoiceOutput]:
        """Notes outputs, and passes them on."""
        metrics = self._metrics
        for output in news:
            if output.progress:
                continue
            if output.first:
                started = min(max(output.started, self.submitted), output.arrival)
                self.choices[output.choice] = ChoiceTimes(started, output.arrival, output.arrival)
                metrics.prompt_tokens.inc(len(generation.choices[output.choice].prompt.tokens))
                metrics.first_token.observe(output.arrival - self.arrival)
            else:
                metrics.inter_token.observe(output.arrival - self.choices[output.choice].last_token)
                self.choices[output.choice].last_token = output.arrival
            metrics.generation_tokens.inc(output.num_tokens)
            if output.finish:
                self._finished(generation, output)
        if not generation.num_unfinished and news:
            metrics.longest_choice.observe(max(choice.tokens for choice in generation.choices))
        return news

    def _finished(self, generation: Generation, output: ChoiceOutput) -> None:
        metrics, times, choice = self._metrics, self.choices[output.choice], generation.choices[output.choice]
        metrics.finished["length" if output.finish == "length" else "stop"].inc()
        metrics.latency.observe(times.last_token - self.arrival)
        metrics.prompt_length.observe(len(choice.prompt.tokens))
        metrics.output_length.observe(choice.tokens)
        metrics.queue_time.observe(times.started - self.submitted)
        metrics.prefill_time.observe(times.first_token - times.started)
        metrics.decode_time.observe(decoding := times.last_token - times.first_token)
        metrics.inference_time.observe(times.last_token - times.started)
        if choice.tokens > 1:
            metrics.per_token.observe(decoding / (choice.tokens - 1))
