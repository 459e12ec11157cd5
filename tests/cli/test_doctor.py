"""`aquaserve doctor`, held to what a real engine then does."""

import argparse
import re
import shutil
import sys

import pytest
import transformers

from aquaserve.cli import doctor
from aquaserve.config.settings import CACHE_MODES, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.cpu.backend import CpuBackend
from aquaserve.models.loading.model import load_model
from aquaserve.system.errors import UserError
from aquaserve.worker.request import Request, SamplingParams

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}


@pytest.fixture
def run(capsys):
    def run(*arguments):
        parser = argparse.ArgumentParser()
        doctor.add_arguments(parser)
        return doctor.run(parser.parse_args(map(str, arguments))), capsys.readouterr().out

    return run


@pytest.fixture
def table(run):
    """For each form: its bits, tokens, running users and idle users."""

    def table(*arguments):
        out = run(*arguments, "--kernels", "reference")[1].replace(",", "")
        return {form: tuple(map(float, row)) for form, *row in re.findall(r"(?m)^(\w+)" + r" +([\d.]+)" * 4, out)}

    return table


@pytest.fixture
def config_only(tiny, tmp_path):
    shutil.copy(tiny[0] / "config.json", tmp_path)
    return tmp_path


def test_sound_kernels_are_each_named_and_the_status_is_0(run):
    status, out = run("--kernels", "cpu")
    assert status == 0
    assert "usable cores" in out and "Kernels: C++" in out and "FAILED" not in out
    named = {kernel for line in re.findall("ok: (.*)", out) for kernel in line.split(", ")}
    assert named >= {"linear", "attend_exact", "rebuild", "expand", "attend_hot", "grouped_linear"}


def test_a_wrong_kernel_and_one_that_raises_are_named_and_the_rest_still_runs(run, config_only, monkeypatch):
    def broken(*_):
        raise RuntimeError("no\ncompiler")

    sound = CpuBackend.rms_norm
    monkeypatch.setattr(CpuBackend, "rms_norm", lambda *args: sound(*args) * 1.001)
    monkeypatch.setattr(CpuBackend, "encode_hot", broken)
    status, out = run(config_only, "--kernels", "cpu")
    assert status == 1
    assert re.search(r"dense layers +FAILED: rms_norm \(error 0.001,", out)
    assert re.search("hot copies +FAILED: RuntimeError: no compiler", out)
    assert re.search("records +ok", out) and "idle users" in out


def test_falling_back_to_the_reference_is_a_failure_unless_it_was_asked_for(run, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "aquaserve.kernels.cpu.backend", None)
    assert run()[0] == 1
    assert run("--kernels", "reference")[0] == 0


@pytest.mark.parametrize("form", CACHE_MODES)
def test_the_figures_from_a_config_are_those_of_the_calibrated_engine(form, table, config_only, tiny, tiny_bundle):
    memory, context = 6 << 20, 256
    bits, tokens, running, idle = table(
        config_only, "--kv-cache-memory-bytes", memory, "--context", context, "--kv-bits", tiny_bundle.bits
    )[form]
    bundle = None if form == "exact" else tiny_bundle
    engine = Engine(
        load_model(ModelConfig(tiny[0], kernels="cpu")),
        EngineConfig(kv_cache=form, kv_cache_memory_bytes=memory),
        bundle,
    )
    assert f"{form}, {tokens:,.0f} tokens in 6 MiB, at {bits:.2f} bits a value" in "\n".join(engine.info.summary)

    scheduler, pool, users = engine.scheduler, engine.scheduler.cache.pool, []
    requests = [Request(i, (i + 3,) * context, SamplingParams(1)) for i in range(int(idle) + 1)]
    for request in requests:
        assert all(len(pool.match(0, map(user.key, range(2)))) == 2 for user in users)
        engine.add(request)
        users.append(scheduler.waiting[request.id])
        list(engine.run([]))
    assert len(pool.match(0, map(users[0].key, range(2)))) < 2  # one more than `idle` is too many

    for i in range(int(running) + 2):
        engine.add(Request(i, (i + 100,) * context, SamplingParams(1)))
    scheduler.admit(10**9)
    assert len(scheduler.running) == running > 1


def test_a_size_need_not_fit_this_machine(table, run, tmp_path):
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path)
    flags = tmp_path, "--kv-cache-memory-bytes", "8T", "--context", "8K"
    found = table(*flags)
    tokens = (8 << 40) // (32 * 2 * 8 * 128 * 2)
    assert found["exact"] == (16, tokens, tokens // (8192 + 128), tokens // 8192)
    assert found["aqua"][:2] == (2, pytest.approx(8 * tokens, rel=0.001))
    assert "15.0 GiB of bfloat16 weights" in run(*flags, "--kernels", "reference")[1]  # 8.03 billion of them


def test_a_size_too_small_for_a_context_or_for_a_form_is_said_to_be(run, config_only):
    out = run(config_only, "--kernels", "reference", "--kv-cache-memory-bytes", "1M")[1]
    assert re.search(r"exact +32.00 +256 +0 +0 +\(a sequence has room for 256\)", out)
    assert re.search("aqua +The KV cache needs at least", out)


def test_with_no_size_given_the_weights_come_off_the_free_memory(table, tmp_path, monkeypatch):
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path)
    weights = 2 * 8_030_261_248
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("aquaserve.kv_cache.budget.available_memory", lambda: weights + (2 << 30))
    assert table(tmp_path)["exact"][1] == 8192  # in half of what is left
    monkeypatch.setattr("aquaserve.kv_cache.budget.available_memory", lambda: weights)
    with pytest.raises(UserError, match="The weights leave no room"):
        table(tmp_path)


def test_only_the_config_is_downloaded(table, config_only, monkeypatch):
    asked = []
    monkeypatch.setattr("aquaserve.models.loading.hub.snapshot_download", None)
    monkeypatch.setattr(
        "aquaserve.models.loading.hub.hf_hub_download", lambda *a, **_: asked.append(a) or config_only / a[1]
    )
    assert set(table("acme/tiny")) == set(CACHE_MODES)
    assert asked == [("acme/tiny", "config.json")]


def test_bad_arguments_are_refused_by_name(run, config_only):
    for arguments, message in (
        ([config_only, "--context", 1025], "only 1,024 tokens"),
        ([config_only, "--max-model-len", 2000], "only 1024 positions"),
        ([config_only / "no such folder"], "neither a folder nor a model"),
    ):
        with pytest.raises(UserError, match=message):
            run(*arguments)
