"""The commands, as a user types them."""

import argparse
import json
import os
import re
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
import torch

from aquaserve.calibration.calibrate import calibrate_on
from aquaserve.calibration.text import file_rows
from aquaserve.cli.main import main
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.config.values import share, size
from aquaserve.kv_cache.bundle import save_bundle


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("signal.signal", lambda *_: None)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(json.__doc__ + re.__doc__)
    return tmp_path / "text"


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    save_bundle(tiny_bundle, tmp_path / "bundle")
    return tmp_path / "bundle"


def run(*arguments):
    return main([str(argument) for argument in arguments])


@contextmanager
def serving(*arguments):
    """Gives a client, and the log up to the moment that the server was ready."""
    command = [sys.executable, "-m", "aquaserve", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"TQDM_DISABLE": "1"}) as server:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            with openai.OpenAI(base_url=f"{address[0]}/v1", api_key="none", max_retries=0) as client:
                yield client, log
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_serve_calibrates_once_and_finds_its_pages_on_disk_after_a_restart(tiny, tmp_path):
    flags = tiny[0], "--kv-bits", 3, "--kv-cache-memory-bytes", "16MiB", "--kv-cache-dir", tmp_path / "pages"
    flags += "--kv-cache", "adaptive"
    request = {"model": str(tiny[0]), "prompt": "x" * 300, "max_tokens": 5, "extra_body": {"ignore_eos": True}}
    with serving(*flags) as (client, log):
        assert "No calibration is cached" in log
        assert "KV cache: adaptive" in log and "Measured loss, rebuilt" in log
        assert [client.completions.create(**request).usage.prompt_tokens_details.cached_tokens for _ in "12"] == [
            0,
            256,
        ]
        metrics = urllib.request.urlopen(str(client.base_url.join("/metrics"))).read().decode()
    config = re.search(r'cache_config_info{block_size="(\d+)".*num_gpu_blocks="(\d+)"', metrics)
    assert f"{int(config[1]) * int(config[2]):,} tokens in 16 MiB" in log
    with serving(*flags) as (client, log):
        assert "No calibration" not in log
        *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
        assert (len(chunks), last.usage.prompt_tokens_details.cached_tokens) == (5, 256)


@pytest.mark.real_model
def test_the_openai_client_streams_an_answer_that_smollm2_read_from_two_bit_records(smollm, tmp_path):
    """Calibrated on a quarter of the usual text, so the limits on the loss are looser than the default's."""
    rows = torch.tensor(file_rows(Path(argparse.__file__), smollm, 512, 5120), dtype=torch.int32)
    bundle = calibrate_on(ModelConfig(smollm), rows, CalibrationConfig(kv_bits=2))
    assert all(0 < loss.kl < 0.02 for loss in bundle.losses.values())
    save_bundle(bundle, tmp_path / "bundle")
    story = "The name of my cat is Biscuit. " + "The weather was mild that day, and nothing else happened. " * 25
    with serving(smollm, "--kv-cache", "aqua", "--kv-bundle", tmp_path / "bundle") as (client, log):
        assert "at 2.00 bits a value" in log
        messages = [{"role": "user", "content": story + "What is the name of my cat?"}]
        stream = client.chat.completions.create(
            model=str(smollm), messages=messages, temperature=0, max_tokens=30, stream=True
        )
        assert "Biscuit" in "".join(chunk.choices[0].delta.content for chunk in stream)


def test_calibrate_takes_a_users_text_and_eval_scores_and_draws_it(tiny, text, bundle, tmp_path, capsys):
    out, plot = tmp_path / "new" / "paper", tmp_path / "loss.svg"
    assert run("calibrate", tiny[0], "--kv-method", "paper", "--kv-bits", 2.15, "--data", text, "--out", out) == 0
    assert capsys.readouterr().out.strip() == str(out)
    flags = "--text", text, "--tokens", 1100, "--facts", 3, "--kv-bundle", bundle
    assert run("eval", tiny[0], *flags, "--compare", out, "--plot", plot, "--json") == 0
    fisher, paper = json.loads(capsys.readouterr().out)
    assert (fisher["bundle"], paper["bundle"]) == ("fisher 4", "paper 2")
    assert 0 == fisher["paths"]["exact"]["kl"] < fisher["paths"]["record"]["kl"] < paper["paths"]["record"]["kl"]
    assert (fisher["paths"]["hot"]["tokens"], fisher["paths"]["hot"]["facts"]) == (1098, 3)
    assert "paper 2" in plot.read_text()
    assert run("eval", tiny[0], *flags) == 0
    assert f"{fisher['paths']['rebuilt']['perplexity']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve ./no/such/folder", "neither a folder nor a model"),
        ("serve {tmp}", "config.json"),
        ("serve {model}/config.json", "is a file"),
        ("serve {model} --max-model-len 2K", "only 1024 positions"),
        ("serve {model} --kv-cache exact --kv-bits 2", "--kv-bits has no effect"),
        ("serve {model} --kv-cache direct --kv-cache-dir {tmp}", "has no records"),
        ("serve {model} --kv-cache-dir {tmp} --no-enable-prefix-caching", "without prefix caching"),
        ("serve {model} --kv-bundle {bundle} --kv-bits 2", "has 4 bits"),
        ("serve {model} --kv-bundle {bundle} --kv-max-loss 1e-9", "loses more than"),
        ("eval {model} --text {text} --kv-bundle {text}", "damaged or cut short"),
        ("eval {model} --text {text} --context 100", "never compressed"),
        ("eval {model}", "a --text to score, a --task"),
        ("eval {model} --task needle", "neither a file nor one of retrieval"),
        ("eval {model} --text {tmp}/none", "No such file"),
        ("calibrate {model} --kv-method paper --kv-bits 6", "2, 3 and 4 bits"),
        ("calibrate {model} --out {tmp}", "is a folder"),
        ("calibrate {model} --out {text}/bundle", "Can't write"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tiny, text, bundle, tmp_path, capsys, line, message):
    words = line.format(model=tiny[0], text=text, bundle=bundle, tmp=tmp_path).split()
    assert run(*words, *["--port", 0] * (words[0] == "serve")) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


@pytest.mark.parametrize(
    "flag", ["--kv-bits=nan", "--kv-bits=0", "--port=70000", "--max-num-seqs=1.5", "--kv-max-loss=1"]
)
def test_a_value_out_of_range_is_refused_before_anything_loads(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("serve", "model", flag)
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_sizes_and_shares_read_as_people_write_them():
    assert [size(text) for text in ("67108864", "64M", "64MiB", "0.0625 GiB")] == [2**26] * 4
    assert [size(text) for text in ("8k", "8KB", "8000B")] == [8000] * 3
    assert share("0.5%") == share("0.005") == 0.005
