"""Prometheus metrics. Those that mean what vLLM's do have vLLM's names, which autoscalers and gateways key on."""

from collections.abc import Iterator, Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from aquaserve.engine.client import EngineClient
from aquaserve.engine.info import CalibrationStatus, DraftCounts

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics(Collector):
    """The server's own counters and histograms, and what the engine last reported."""

    def __init__(self, name: str, engine: EngineClient) -> None:
        self._name = name
        self._engine = engine
        prometheus_client.disable_created_metrics()
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(metric: str, meaning: str) -> Counter:
            return Counter(metric, meaning, ["model_name"], registry=registry).labels(name)

        def histogram(metric: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(metric, meaning, ["model_name"], registry=registry, buckets=buckets).labels(name)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens processed.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.first_token = histogram("vllm:time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.inter_token = histogram("vllm:inter_token_latency_seconds", "From one token of a choice to the next.")
        self.latency = histogram("vllm:e2e_request_latency_seconds", "From a request's arrival to a choice's end.")
        self.queue_time = histogram("vllm:request_queue_time_seconds", "That a choice waited for the engine to begin.")
        self.prefill_time = histogram("vllm:request_prefill_time_seconds", "From then to its first token.")
        self.decode_time = histogram("vllm:request_decode_time_seconds", "From its first token to its last.")
        self.inference_time = histogram("vllm:request_inference_time_seconds", "Its prefill and decode together.")
        self.per_token = histogram("vllm:request_time_per_output_token_seconds", "Its mean time between tokens.")
        self.prompt_length = histogram("vllm:request_prompt_tokens", "Tokens in a choice's prompt.", _TOKENS)
        self.output_length = histogram("vllm:request_generation_tokens", "Tokens that a choice generated.", _TOKENS)
        self.longest_choice = histogram("vllm:request_max_num_generation_tokens", "Of a request's choices.", _TOKENS)
        finished = Counter(
            "vllm:request_success", "Choices finished.", ["model_name", "finished_reason"], registry=registry
        )
        self.finished = {reason: finished.labels(name, reason) for reason in ("stop", "length", "abort", "error")}

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats, info = self._engine.stats, self._engine.info
        # A request that arrives during a step is waiting too, though the engine hasn't seen it yet.
        waiting = max(stats.waiting, self._engine.unfinished - stats.running)
        for family, metric, meaning, value in (
            (GaugeMetricFamily, "vllm:num_requests_running", "Choices being computed.", stats.running),
            (GaugeMetricFamily, "vllm:num_requests_waiting", "Choices queued.", waiting),
            (GaugeMetricFamily, "vllm:kv_cache_usage_perc", "Share of the cache in use, 0 to 1.", stats.cache_usage),
            (CounterMetricFamily, "vllm:num_preemptions", "Choices set back for lack of cache.", stats.preemptions),
            (CounterMetricFamily, "vllm:prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_queries),
            (CounterMetricFamily, "vllm:prefix_cache_hits", "Prompt tokens found cached.", stats.prefix_hits),
            (CounterMetricFamily, "aquaserve:kv_rebuilds", "Hot copies made from records.", stats.rebuilds),
            (GaugeMetricFamily, "aquaserve:kv_cache_bytes", "The cache's size.", info.cache_bytes),
            (GaugeMetricFamily, "aquaserve:kv_cache_bits_per_value", "Bits a cached value.", info.bits_per_value),
        ):
            single = family(metric, meaning, labels=["model_name"])
            single.add_metric([self._name], value)
            yield single

        cache = GaugeMetricFamily(
            "vllm:cache_config_info",
            "The cache holds block_size times num_gpu_blocks tokens.",
            labels=["model_name", "block_size", "num_gpu_blocks", "cache_dtype"],
        )
        cache.add_metric([self._name, str(info.block_size), str(info.num_blocks), info.cache_mode], 1)
        yield cache

        labels = ["model_name", "form", "tier"]
        pages = GaugeMetricFamily("aquaserve:kv_pages", "Pages held, in use or only cached.", labels=labels)
        sizes = GaugeMetricFamily("aquaserve:kv_bytes", "Bytes held, in use or only cached.", labels=labels)
        for holding in stats.holdings:
            pages.add_metric([self._name, holding.form, holding.tier], holding.pages)
            sizes.add_metric([self._name, holding.form, holding.tier], holding.bytes)
        yield from (pages, sizes)

        labels = ["model_name", "path", "context"]
        kl = GaugeMetricFamily("aquaserve:kv_loss_kl", "Measured KL divergence from an exact cache.", labels=labels)
        rise = GaugeMetricFamily(
            "aquaserve:kv_loss_perplexity_rise", "Measured rise over an exact cache; 0.01 is 1%.", labels=labels
        )
        for loss in info.losses:
            kl.add_metric([self._name, loss.path, str(loss.context)], loss.kl)
            rise.add_metric([self._name, loss.path, str(loss.context)], loss.perplexity_rise)
        yield from (kl, rise)

        if status := self._engine.calibration:
            yield from self._calibration(status, stats.deferred)

        if stats.speculation:
            yield from self._speculation(stats.speculation)

        if stats.expert_load:
            experts = CounterMetricFamily(
                "aquaserve:expert_tokens", "Tokens that each expert took.", labels=["model_name", "layer", "expert"]
            )
            for layer, loads in enumerate(stats.expert_load):
                for expert, tokens in enumerate(loads):
                    experts.add_metric([self._name, str(layer), str(expert)], tokens)
            yield experts

    def _speculation(self, counts: DraftCounts) -> Iterator[Metric]:
        for metric, meaning, value in (
            ("drafts", "Drafts checked.", counts.drafts),
            ("draft_tokens", "Tokens in those drafts.", counts.tokens),
            ("accepted_tokens", "Drafted tokens that were accepted.", sum(counts.accepted)),
        ):
            single = CounterMetricFamily(f"vllm:spec_decode_num_{metric}", meaning, labels=["model_name"])
            single.add_metric([self._name], value)
            yield single
        metric, labels = "vllm:spec_decode_num_accepted_tokens_per_pos", ["model_name", "position"]
        by_position = CounterMetricFamily(metric, "Accepted tokens, by their place in the draft.", labels=labels)
        for position, accepted in enumerate(counts.accepted):
            by_position.add_metric([self._name, str(position)], accepted)
        yield by_position

    def _calibration(self, status: CalibrationStatus, deferred: int) -> Iterator[Metric]:
        labels = ["model_name", "state", "stage"]
        state = GaugeMetricFamily("aquaserve:calibration_info", "The calibration beside this server.", labels=labels)
        state.add_metric([self._name, status.state, status.stage], 1)
        yield state
        for metric, meaning, value in (
            ("aquaserve:calibration_progress", "Share of the calibration that is done, 0 to 1.", status.progress),
            ("aquaserve:calibration_seconds_left", "If the server's load stays as it is.", status.seconds_left),
            ("aquaserve:num_requests_deferred", "Queued choices that need the compressed cache.", deferred),
        ):
            single = GaugeMetricFamily(metric, meaning, labels=["model_name"])
            if value is not None:
                single.add_metric([self._name], value)
            yield single
