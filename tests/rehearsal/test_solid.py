"""All that runs on a GPU, on a pretend one that computes with the reference kernels."""

import contextlib
import io
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from aquaserve.calibration.bundles import with_quantization
from aquaserve.calibration.capture import capture
from aquaserve.calibration.quantization.fill import fill_store
from aquaserve.calibration.quantization.store import store_path
from aquaserve.cli.main import main
from aquaserve.config.paging import PAGE
from aquaserve.config.settings import CACHE_MODES, Config, EngineConfig, ModelConfig
from aquaserve.config.speculation import SpeculativeConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels import transfer
from aquaserve.kv_cache.bundle import save_bundle
from aquaserve.models.loading.model import load_model, model_spec, open_bundle, start_workers
from aquaserve.worker.grammar import Grammar, GrammarVocabulary
from aquaserve.worker.request import Request, SamplingParams
from tests.models.families import MODELS
from tests.rehearsal.process import Rehearsal, faults

TEXT = Path(json.decoder.__file__)


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    with Rehearsal(tmp_path_factory.mktemp("cache"), hollow=False) as rehearsal:
        yield rehearsal


@pytest.fixture(scope="module")
def files(tiny, tiny_bundle, tmp_path_factory):
    save_bundle(tiny_bundle, path := tmp_path_factory.mktemp("bundle") / "bundle")
    return ModelConfig(tiny[0], "float32"), path


def requests():
    """They use all that a request can ask for, in short prompts and a long one, and fill pages as they decode."""
    vocabulary = GrammarVocabulary([b"", b"", b"", *(bytes([i]) for i in range(256))], frozenset())
    grammar = Grammar('%llguidance {"no_forcing": true}\nstart: /[a-c]{9}/', vocabulary)
    settings = [
        (PAGE - 2, {"top_p": 0.9, "top_k": 5, "repetition_penalty": 1.2, "frequency_penalty": 0.1}),
        (PAGE + 9, {"grammar": grammar, "logprobs": 2}),
        (3, {"min_tokens": 2, "logit_bias": {4: 1}, "prompt_logprobs": 1, "hidden_states": True}),
        (2 * PAGE + 70, {}),
    ]
    return [
        Request(
            id, tuple(3 + (id + i) % 200 for i in range(length)), SamplingParams(4, seed=id, ignore_eos=True, **own)
        )
        for id, (length, own) in enumerate(settings)
    ]


def serve(gpu, files, settings, peers=None):
    """The log-probabilities that two rounds report, the tokens that the second found cached, and what blocked."""
    model, bundle = files
    config = EngineConfig(**{"kv_cache_memory_bytes": 2**25, "max_num_batched_tokens": 2 * PAGE} | settings)
    engine = Engine(load_model(model, peers), config, open_bundle(bundle, model))
    with gpu.counting() if gpu else contextlib.nullcontext() as tally:
        rounds = [list(engine.run(requests())) for _ in range(2)]
    assert not any(output.error for outputs in rounds for output in outputs)
    if engine.runner.tiers:
        engine.runner.tiers.flush()
    scores = [one.value for output in rounds[0] for one in output.prompt_logprobs or ()]
    return (
        scores,
        [sum(output.cached_tokens for output in outputs) for outputs in rounds],
        tally and list(tally.blocking_copies),
    )


@pytest.mark.parametrize("mode", CACHE_MODES)
def test_every_mode_serves_every_kind_of_request_with_no_blocking_copy(rehearse, files, mode):
    scores, cached, blocked = rehearse.clean(serve, files, {"kv_cache": mode})
    want, want_cached, _ = serve(None, files, {"kv_cache": mode})
    assert (scores, cached, blocked) == (pytest.approx(want, abs=1e-4), want_cached, [])


def test_records_go_to_the_tiers_and_come_back_with_no_blocking_copy_in_a_step(rehearse, files, tmp_path):
    found = [rehearse.clean(serve, files, {"kv_cache_dir": tmp_path})[1:] for _ in range(2)]
    assert found == [([0, 3 * PAGE], []), ([3 * PAGE, 3 * PAGE], [])]


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-next"])
def test_windows_and_states_serve_as_on_a_cpu_and_come_back_from_the_tiers(
    rehearse, make_model, calibrate_tiny, tmp_path, name
):
    folder, _ = make_model(MODELS[name][0], **MODELS[name][1])
    save_bundle(calibrate_tiny(folder), folder / "bundle")
    files = ModelConfig(folder, "float32"), folder / "bundle"
    for mode in ("exact", "adaptive"):
        scores, cached, blocked = rehearse.clean(serve, files, {"kv_cache": mode, "max_model_len": 4 * PAGE})
        want, want_cached, _ = serve(None, files, {"kv_cache": mode})
        assert (scores, cached, blocked) == (pytest.approx(want, abs=1e-4), want_cached, [])
    found = [rehearse.clean(serve, files, {"kv_cache_dir": tmp_path})[1:] for _ in range(2)]
    assert found == [([0, 3 * PAGE], []), ([3 * PAGE, 3 * PAGE], [])]


def by_several_workers(gpu, cases, folder):
    with contextlib.closing(start_workers(replace(cases[0][0], tensor_parallel_size=2))) as peers:
        found = [serve(gpu, files, settings, peers) for files in cases for settings in in_every_mode(folder)]
        return found, peers.ask(faults)


def in_every_mode(folder):
    return [{"kv_cache": "exact"}, {"kv_cache": "aqua"}, *[{"kv_cache_dir": folder, "max_model_len": 4 * PAGE}] * 2]


def test_two_workers_serve_as_one_cpu_does_with_no_blocking_copy(rehearse, files, make_model, calibrate_tiny, tmp_path):
    folder, _ = make_model(MODELS["qwen3-next"][0], **MODELS["qwen3-next"][1])
    save_bundle(calibrate_tiny(folder), folder / "bundle")
    cases = files, (ModelConfig(folder, "float32", enable_expert_parallel=True), folder / "bundle")
    found, everyones_faults = rehearse.clean(by_several_workers, cases, tmp_path / "two")
    wanted = [serve(None, case, settings) for case in cases for settings in in_every_mode(tmp_path / "one")]
    assert found == [(pytest.approx(scores, abs=1e-4), cached, []) for scores, cached, _ in wanted]
    assert everyones_faults == [[], []]


def speculating(gpu, files, speculation):
    model, bundle = files
    config = EngineConfig(kv_cache_memory_bytes=2**25, max_model_len=2 * PAGE, speculative_config=speculation)
    engine = Engine(load_model(model), config, open_bundle(bundle, model))
    params = SamplingParams(12, 0, presence_penalty=0.1, logit_bias={9: 100}, logprobs=0)
    outputs = list(engine.run([Request(0, (9,) * (PAGE + 5), params)]))
    return [output.logprob.value for output in outputs], engine.stats().speculation


@pytest.mark.parametrize("by_model", [False, True])
def test_drafts_are_made_and_checked_with_no_device_mixed(rehearse, files, by_model):
    speculation = SpeculativeConfig(3, range(2, 3), folder=files[0].path if by_model else None)
    scores, counts = rehearse.clean(speculating, files, speculation)
    assert counts.drafts and scores == pytest.approx(speculating(None, files, None)[0], abs=1e-3)


def with_a_fault(gpu, files, fault):
    def left_on_the_host(device, *arrays):
        return list(map(torch.from_numpy, arrays))

    def unpinned(device, *arrays):
        return [torch.from_numpy(array).to(device, non_blocking=True) for array in arrays]

    def reads_at_once(download, source):
        download.wait = source.tolist

    def through_numpy(download, source):
        download.wait = source.numpy().copy().tolist

    patch = {
        "left on the host": mock.patch("aquaserve.worker.sampler.on_device", left_on_the_host),
        "unpinned": mock.patch("aquaserve.worker.sampler.on_device", unpinned),
        "read": mock.patch.object(transfer.Download, "__init__", reads_at_once),
        "numpy": mock.patch.object(transfer.Download, "__init__", through_numpy),
    }[fault]
    with patch:
        return serve(gpu, files, {"kv_cache": "exact"})[2]


@pytest.mark.parametrize(
    ("fault", "refusal", "blocker"),
    [
        ("left on the host", "mixed devices in index_add_, at worker/sampler.py", None),
        ("numpy", "numpy of a device's tensor", None),
        ("unpinned", None, "worker/sampler.py"),
        ("read", None, "worker/pending_step.py"),
    ],
)
def test_a_planted_fault_is_caught_and_placed(rehearse, files, fault, refusal, blocker):
    blocked, faults = rehearse(with_a_fault, files, fault)
    for wanted, found in ((refusal, faults), (blocker, blocked)):
        assert any(one.startswith(wanted) for one in found) if wanted else not found


def command(gpu, *words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main(list(map(str, words)))
    share, gpu.share = gpu.share, 1.0
    return status, out.getvalue(), share


def test_calibration_within_its_share_and_then_eval(rehearse, make_model, tiny, tmp_path):
    folder, _ = make_model(num_hidden_layers=1, max_position_embeddings=PAGE + 32)
    for file in tiny[0].glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    bundle, fixed = tmp_path / "bundle", ["--dtype", "float32", "--kv-bits", 4]
    status, _, share = rehearse.clean(
        briefly, "calibrate", folder, *fixed, "--out", bundle, "--gpu-memory-utilization", 0.3
    )
    assert status == 0 and 0.28 < share < 0.3
    scored = ["--text", TEXT, "--tokens", PAGE + 32, "--json"]
    status, report, _ = rehearse.clean(command, "eval", folder, *fixed, "--kv-bundle", bundle, *scored)
    assert status == 0 and {"fp8", "record", "hot", "rebuilt"} < json.loads(report)[0]["paths"].keys()


def briefly(gpu, *words):
    """The model writes a few short pieces, since the reference takes its streams one by one."""
    with (
        mock.patch("aquaserve.calibration.calibrate.tokens_wanted", lambda width: 0),
        mock.patch("aquaserve.calibration.calibrate.CONTEXT", 2 * PAGE),
    ):
        return command(gpu, *words)


def converted_and_served(gpu, source, out):
    assert command(gpu, "convert", source, "--out", out, "--data", TEXT, "--tokens", 1024, "--d-low", 16)[0] == 0
    engine = Engine(load_model(ModelConfig(out, "float32")), EngineConfig(kv_cache_memory_bytes=2**22))
    with gpu.counting() as tally:
        outputs = list(engine.run(requests()[:1]))
        load = engine.stats().expert_load
    return [output.finish for output in outputs][-1], sum(load[0]), list(tally.blocking_copies)


def test_a_routed_model_is_converted_and_its_experts_serve(rehearse, make_model, tiny, tmp_path):
    source, _ = make_model("mixtral", num_hidden_layers=1, num_local_experts=3, intermediate_size=40)
    for file in tiny[0].glob("tokenizer*"):
        (source / file.name).write_bytes(file.read_bytes())
    assert rehearse.clean(converted_and_served, source, tmp_path / "out") == ("length", 2 * (PAGE + 1), [])


def quantized_and_served(gpu, folder, method):
    """Quantizing has a process of its own, which here would have no pretend GPU."""
    model = ModelConfig(folder, "float32", quantization=method)
    with mock.patch("aquaserve.calibration.quantization.fill.TOKENS", 2 * PAGE):
        fill_store(model, store_path(folder, method))
    engine = Engine(load_model(model := with_quantization(model)), EngineConfig(kv_cache_memory_bytes=2**22))
    with gpu.counting() as tally:
        finish = [output.finish for output in engine.run(requests()[:1])][-1]
    with capture(model.path, torch.arange(PAGE + 32, dtype=torch.int32)[None]) as found:
        assert found.fisher.any()
    return finish, list(tally.blocking_copies)


@pytest.mark.parametrize("method", ["fp8", "int4"])
def test_a_model_is_quantized_served_and_captured(rehearse, make_model, tiny, method):
    family, fields = MODELS["glm-4.5"]
    folder, _ = make_model(family, **fields | {"max_position_embeddings": PAGE + 32, "n_routed_experts": 4})
    for file in tiny[0].glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    assert rehearse.clean(quantized_and_served, folder, method) == ("length", [])


def dtypes(gpu, folder):
    settings = [{}, {"dtype": "float32"}, {"kernels": "cpu"}, {"kv_cache_dir": folder}]
    return [model_spec(Config.from_settings({"model": folder} | own).model).dtype for own in settings]


def test_an_fp32_checkpoint_is_cast_down_unless_that_would_strand_pages_on_disk(rehearse, tiny):
    assert rehearse.clean(dtypes, tiny[0]) == [torch.bfloat16, *[torch.float32] * 3]
