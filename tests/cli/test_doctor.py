"""`aquaserve doctor`, held to what a real engine then does."""

import argparse
import json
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
from tests.models.published import PUBLISHED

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
    """For each form: its bits, tokens, running users and idle users, and those that stay with a host tier."""

    def table(*arguments):
        out = run(*arguments, "--kernels", "reference")[1].replace(",", "")
        return {
            form: tuple(map(float, row)) for form, *row in map(str.split, re.findall(r"(?m)^\S+(?: +[\d.]+){4,5}", out))
        }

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
    assert found["exact"] == (16, tokens, tokens // 8192, tokens // 8192)
    assert found["aqua"][:2] == (1.5, pytest.approx(16 / 1.5 * tokens, rel=0.001))
    assert "15.0 GiB of bfloat16 weights" in run(*flags, "--kernels", "reference")[1]  # 8.03 billion of them


def test_a_gpu_is_named_or_sized_and_pays_for_the_weights_and_the_codes(table, run, tmp_path):
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path)
    found = table(tmp_path, "--gpu", "NVIDIA h100", "--context", "8K")
    assert found == table(tmp_path, "--gpu", "81559M", "--context", "8K")
    budget, values = int(0.9 * (81_559 << 20)) - 2 * 8_030_261_248 - (1 << 30), 32 * 2 * 8 * 128
    assert found["(FP8)"] == (8, budget // values, budget // values // 8192, budget // values // 8192)
    assert found["exact"][1] == budget // (2 * values) // 128 * 128
    # A layer has two predictors of 2C × C, and two maps of C × C for each half, in fp16.
    codes, scratch = (32 * 8 - 3) * 1024**2 * 2, 131_072 * 8 * 1024
    assert found["aqua"][1] == pytest.approx((budget - codes - scratch) * 8 / 1.5 / values, rel=0.002)

    with pytest.raises(UserError, match="no room for a cache on that GPU"):
        run(tmp_path, "--kernels", "reference", "--gpu", "16G")
    with pytest.raises(UserError, match="asks for 10,240 MiB, but 7,717 are left"):
        run(tmp_path, "--kernels", "reference", "--gpu", "L4", "--kv-cache-memory-bytes", "10G")


@pytest.mark.parametrize("text", ["H1000", "A100", "80"])
def test_an_unknown_gpu_is_refused_with_the_known_ones(run, capsys, text):
    with pytest.raises(SystemExit):
        run("--gpu", text)
    assert "nor one of L4" in capsys.readouterr().err


def test_the_host_tier_keeps_as_many_users_as_it_is_said_to(table, config_only, tiny, tiny_bundle):
    sizes = {"kv_cache_memory_bytes": 3 << 20, "kv_host_memory_bytes": 4 << 20}
    flags = [word for name, size in sizes.items() for word in (f"--{name.replace('_', '-')}", size)]
    found = table(config_only, *flags, "--context", 256, "--kv-bits", tiny_bundle.bits)
    assert found["exact"][4] == found["exact"][3] and found["(FP8)"][4] == (4 << 20) // (3 * 2 * 128 * 256)
    idle, users = map(int, found["adaptive"][3:])
    engine = Engine(load_model(ModelConfig(tiny[0], kernels="cpu")), EngineConfig(**sizes), tiny_bundle)

    def cached(user):
        (output,) = engine.run([Request(0, (user + 3,) * 257, SamplingParams(1))])
        engine.runner.tiers.flush()
        return output.cached_tokens

    assert users > 2 * idle
    assert [cached(user) for user in [*range(users)] * 2] == [0] * users + [256] * users
    assert 0 in [cached(user) for user in [*range(users + idle + 2)] * 2][users + idle + 2 :]  # more than both hold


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
    monkeypatch.setattr("aquaserve.models.loading.hub._download", None)
    monkeypatch.setattr(
        "aquaserve.models.loading.hub.hf_hub_download", lambda *a, **_: asked.append(a) or config_only / a[1]
    )
    assert set(table("acme/tiny")) == {*CACHE_MODES, "(FP8)"}
    assert asked == [("acme/tiny", "config.json")]


def test_bad_arguments_are_refused_by_name(run, config_only):
    for arguments, message in (
        ([config_only, "--context", 1025], "only 1,024 tokens"),
        ([config_only, "--max-model-len", 2000], "only 1024 positions"),
        ([config_only / "no such folder"], "neither a folder nor a model"),
    ):
        with pytest.raises(UserError, match=message):
            run(*arguments)


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_familys_published_shape_is_sized(run, tmp_path, name):
    billions, fields = PUBLISHED[name]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    status, out = run(tmp_path, "--kernels", "reference", "--gpu", "300GiB", "--context", 4096)
    size, unit = re.search(r"([\d,.]+) (.)iB of bfloat16 weights", out).groups()
    assert status == 0
    assert float(size.replace(",", "")) * {"M": 2**20, "G": 2**30}[unit] == pytest.approx(2e9 * billions, rel=0.03)
    idle = {row[0]: int(row[4]) for row in map(str.split, re.findall(r"(?m)^\S+(?: +[\d.]+){4}", out.replace(",", "")))}
    assert idle["adaptive"] > idle["(FP8)"] > idle["exact"] > 0
