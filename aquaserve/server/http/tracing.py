"""OpenTelemetry traces: a span for each generation request, with vLLM's names, and inside it one for each stage."""

import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from aquaserve.frontend.frontend import Generation
from aquaserve.server.http.exporter import exporter_class
from aquaserve.server.http.timings import Timings
from aquaserve.system.version import __version__

_LAST_EXPORT_SECONDS = 2


class Tracer:
    """Sends spans from a thread of its own. If the collector is slow or away, they are dropped."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        kind = exporter_class()
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        plain = {"insecure": True} if ".grpc." in kind.__module__ and not endpoint.startswith("https:") else {}
        name = os.environ.get("OTEL_SERVICE_NAME") or "aquaserve"
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(kind(endpoint=endpoint, **plain)))
        self._tracer, self._model_name = self._provider.get_tracer("aquaserve", __version__), model_name

    def record(
        self,
        id: str,
        headers: Mapping[str, str],
        timings: Timings,
        generation: Generation | None,
        outcome: dict[str, Any],
    ) -> str:
        """Adds an ended request, under the span that its `traceparent` names. Returns the trace's id."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        now, wall = time.monotonic(), time.time_ns()

        def stamp(moment: float) -> int:
            return wall - int((now - moment) * 1e9)

        attributes: dict[str, Any] = {"gen_ai.request.id": id, "gen_ai.response.model": self._model_name}
        attributes |= _of_generation(generation) | {"gen_ai.latency.e2e": now - timings.arrival} | outcome
        parent = TraceContextTextMapPropagator().extract(headers)
        span = self._tracer.start_span(
            "llm_request", parent, trace.SpanKind.SERVER, attributes, start_time=stamp(timings.arrival)
        )
        if first := timings.first:
            last = max(choice.last_token for choice in timings.choices.values())
            span.set_attribute("gen_ai.latency.time_to_first_token", first.first_token - timings.arrival)
            for name, attribute, start, end in (
                ("queue", "time_in_queue", timings.submitted, first.started),
                ("prefill", "time_in_model_prefill", first.started, first.first_token),
                ("decode", "time_in_model_decode", first.first_token, last),
            ):
                span.set_attribute(f"gen_ai.latency.{attribute}", end - start)
                self._tracer.start_span(name, trace.set_span_in_context(span), start_time=stamp(start)).end(stamp(end))
        if outcome["http.response.status_code"] >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end(wall)
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Sends what is left, if that is quick."""
        (closing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        closing.join(_LAST_EXPORT_SECONDS)


def _of_generation(generation: Generation | None) -> dict[str, Any]:
    if not generation:
        return {}
    prepared = generation.choices[0].prepared
    _, params = prepared.choices[0]
    return {
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_p": params.top_p,
        "gen_ai.request.n": prepared.request.n,
        "gen_ai.usage.prompt_tokens": prepared.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": generation.num_cached,
        "gen_ai.usage.completion_tokens": generation.num_generated,
    }
