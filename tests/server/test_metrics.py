from dataclasses import replace
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from aquaserve.engine.info import DraftCounts
from aquaserve.server.http.metrics import Metrics
from tests.server.scripted_engine import INFO, ScriptedEngine

VLLMS = {
    "gauge": {"num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "cache_config_info"},
    "counter": {
        "prompt_tokens",
        "generation_tokens",
        "request_success",
        "num_preemptions",
        "prefix_cache_queries",
        "prefix_cache_hits",
    },
    "histogram": {"time_to_first_token_seconds", "inter_token_latency_seconds", "e2e_request_latency_seconds"}
    | {f"request_{stage}_time_seconds" for stage in ("queue", "prefill", "decode", "inference")}
    | {f"request_{kind}_tokens" for kind in ("prompt", "generation", "max_num_generation")}
    | {"request_time_per_output_token_seconds"},
}


def families(name="tiny"):
    engine = SimpleNamespace(calibration=None, stats=ScriptedEngine().stats(), unfinished=0, info=INFO)
    return list(text_string_to_metric_families(Metrics(name, engine).text().decode()))


def test_each_metric_has_vllms_name_and_type_or_our_prefix():
    theirs = {(f"vllm:{name}", kind) for kind, names in VLLMS.items() for name in names}
    assert {(one.name, one.type) for one in families() if not one.name.startswith("aquaserve:")} == theirs


def test_every_sample_is_labelled_with_the_models_name_whatever_it_spells():
    name = 'a"} 1\n\\é'
    assert {sample.labels["model_name"] for family in families(name) for sample in family.samples} == {name}


def test_speculation_has_vllms_counters():
    stats = replace(ScriptedEngine().stats(), speculation=DraftCounts(4, 7, (3, 2)))
    text = Metrics("m", SimpleNamespace(calibration=None, stats=stats, unfinished=0, info=INFO)).text().decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    assert {(s.name, s.labels.get("position")): s.value for s in samples if "spec_decode" in s.name} == {
        ("vllm:spec_decode_num_drafts_total", None): 4,
        ("vllm:spec_decode_num_draft_tokens_total", None): 7,
        ("vllm:spec_decode_num_accepted_tokens_total", None): 5,
        ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "0"): 3,
        ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "1"): 2,
    }
