"""`calibrate`, `eval`, `convert` and `doctor` run with the release's flags, or their variables, and give its JSON."""

import json
from pathlib import Path

import pytest

from tests.released.command import run, run_with_flags, run_with_variables
from tests.released.shapes import NUMBER, assert_shape

both_ways = pytest.mark.parametrize("run_with", [run_with_flags, run_with_variables])

SCORES = {
    "bits": NUMBER,
    "perplexity": NUMBER,
    "kl": NUMBER,
    "perplexity_rise": NUMBER,
    "tokens": int,
    "context": int,
    "recalled": int,
    "facts": int,
}
EVALUATION = [{"bundle": str, "paths": dict.fromkeys(("exact", "record", "hot", "rebuilt"), SCORES)}]
SIDE = {
    "perplexity": NUMBER,
    "busiest_load": NUMBER,
    "load_entropy": NUMBER,
    "parameters": int,
    "multiply_adds": int,
    "expert_multiply_adds": int,
}
CONVERSION = {
    "method": str,
    "aquaserve": str,
    "model": str,
    "d_low": int,
    "text": str,
    "tokens_distilled_on": int,
    "held_out": {
        "tokens": int,
        "source": SIDE,
        "converted": SIDE,
        "kl": NUMBER,
        "agreement": NUMBER,
        "agreement_end_to_end": NUMBER,
        "seed_share": NUMBER,
    },
}


@pytest.fixture
def model_settings(model):
    return {
        "--model": model,
        "--revision": "main",
        "--hf-overrides": '{"max_position_embeddings": 512}',
        "--dtype": "float32",
        "--kernels": "cpu",
    }


@both_ways
def test_eval_scores_and_draws_the_bundle_that_calibrate_wrote(run_with, model_settings, text, bundle, tmp_path):
    out, plot = tmp_path / "new" / "three.bundle", tmp_path / "loss.svg"
    shared = model_settings | {"--kv-method": "fisher", "--kv-bits": 3, "--kv-max-loss": "5%"}
    assert run_with("calibrate", settings=shared | {"--data": text, "--out": out}).strip() == str(out)

    sizes = {"--text": text, "--context": 512, "--tokens": 700, "--facts": 2}
    outputs = {"--kv-bundle": out, "--compare": bundle, "--plot": plot, "--json": True}
    report = json.loads(run_with("eval", settings=shared | sizes | outputs))
    assert_shape(report, EVALUATION)
    assert [one["bundle"] for one in report] == ["fisher 3", "fisher 4"]
    exact, record = report[0]["paths"]["exact"], report[0]["paths"]["record"]
    assert (exact["bits"], exact["context"], exact["tokens"], exact["facts"]) == (32, 512, 698, 2)
    assert 0 == exact["kl"] < record["kl"]
    assert record["perplexity_rise"] == pytest.approx(record["perplexity"] / exact["perplexity"] - 1, abs=1e-5)
    assert "<svg" in plot.read_text()


def test_eval_compares_several_bundles_under_labels_that_differ(model, text, bundle):
    flags = "--text", text, "--tokens", 300, "--kv-bundle", bundle, "--compare", bundle, "--compare", bundle, "--json"
    assert [one["bundle"] for one in json.loads(run("eval", model, *flags))] == [f"fisher 4 #{n}" for n in (1, 2, 3)]


def test_eval_reads_the_same_text_from_every_kind_of_file(model, text, bundle, tmp_path):
    words = text.read_text()[:400]
    files = {
        "plain.txt": words.encode(),
        "wide.txt": words.replace("\n", "\r\n").encode("utf-16"),
        "wider.txt": words.encode("utf-32"),
        "list.json": json.dumps([words]).encode(),
        "text.jsonl": json.dumps({"text": words}).encode(),
        "content.jsonl": json.dumps({"content": words}).encode(),
        "prompt.jsonl": json.dumps({"prompt": words, "completion": "So."}).encode(),
        "messages.jsonl": json.dumps({"messages": [{"role": "user", "content": words}]}).encode(),
    }
    found = {}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        printed = run("eval", model, "--text", tmp_path / name, "--tokens", 200, "--kv-bundle", bundle, "--json")
        found[name] = json.loads(printed)[0]["paths"]["exact"]["perplexity"]
    assert found == pytest.approx(dict.fromkeys(files, found["plain.txt"]))


def test_bundles_go_to_the_xdg_cache_if_no_folder_is_named(model, text, tmp_path):
    variables = {"AQUASERVE_CACHE_DIR": "", "XDG_CACHE_HOME": tmp_path}
    path = Path(run("calibrate", model, "--data", text, "--kv-bits", 4, variables=variables).strip())
    assert path.is_file() and path.parent == tmp_path / "aquaserve" / "bundles"


@both_ways
def test_convert_writes_a_checkpoint_and_its_report(run_with, model, text, tmp_path):
    run_with("convert", model, settings={"--out": tmp_path, "--d-low": 16, "--data": text, "--tokens": 512})
    config, report = (json.loads((tmp_path / name).read_text()) for name in ("config.json", "conversion.json"))
    assert (config["model_type"], config["d_low"]) == ("aquaserve_aoe", 16)
    assert_shape(report, CONVERSION | {"model": str(model), "d_low": 16, "text": text.name})
    assert report["tokens_distilled_on"] + report["held_out"]["tokens"] == 512


@both_ways
def test_doctor_sizes_each_form_of_the_cache(run_with, model_settings):
    sizes = {"--kv-cache-memory-bytes": "1G", "--gpu-memory-utilization": 0.5, "--context": 300, "--max-model-len": 400}
    printed = run_with("doctor", settings=model_settings | sizes | {"--kv-bits": 3})
    assert {"adaptive", "aqua", "direct", "exact", "300"} <= set(printed.split())


def test_doctor_checks_the_kernels_without_a_model():
    assert "ok" in run("doctor").lower()
