"""What the release stored opens today, and gives the same results: bundles, pages on disk and AoE checkpoints.

The repository holds no weights, so the release is taken from git's history and run, on its reference kernels.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import aquaserve.moe
from tests.released.aoe_fields import FIELDS
from tests.released.command import ROOT, run, serving

RELEASE = "4b87c24"
IDS = list(range(3, 43))
OVERRIDES = '{"rope_scaling": {"rope_type": "linear", "factor": 2.0}}'
# The flags that choose each bundle. Between them they vary all that names a bundle's default place.
BUNDLES = {"fisher": ("--hf-overrides", OVERRIDES), "paper": ("--kv-method", "paper", "--kv-bits", "2")}
# Each Python of the release's environment notes its command line, and where it finds the package.
WATCH = """
import importlib.util, json, sys
with open({log!r}, "a") as log:
    print(json.dumps([sys.orig_argv, importlib.util.find_spec("aquaserve").origin]), file=log)
"""


@dataclass(frozen=True)
class Release:
    folder: Path

    @property
    def python(self):
        return self.folder / "venv" / "bin" / "python"

    @property
    def variables(self):
        return {"PYTHONPATH": ""}

    def assert_ran_its_own_code(self, *words):
        """Every process so far did, and for each word there was one with it in its command line."""
        started = [json.loads(line) for line in (self.folder / "started").read_text().splitlines()]
        assert {origin for _, origin in started} == {str(self.folder / "source" / "aquaserve" / "__init__.py")}
        assert set(words) <= {word for line, _ in started for word in line}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release, in an environment that has our packages but not the import hook of an editable install."""
    command = ["git", "archive", RELEASE, "aquaserve"]
    archive = shutil.which("git") and subprocess.run(command, cwd=ROOT, capture_output=True).stdout
    if not archive:
        pytest.skip(f"needs a git checkout that has the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")

    venv.create(folder / "venv", symlinks=True)
    (packages,) = (folder / "venv" / "lib").glob("python*/site-packages")
    (packages / "watch.py").write_text(WATCH.format(log=str(folder / "started")))
    # Python runs no .pth file in a folder that a .pth file lists, and that is how the hook is installed.
    ours = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (packages / "release.pth").write_text("\n".join([str(folder / "source"), *ours, "import watch"]))
    return Release(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stored")


def evaluation(model, text, method):
    return ["eval", model, *BUNDLES[method], "--text", text, "--tokens", 400, "--facts", 0, "--json"]


@pytest.fixture(scope="module")
def stored(release, folder, tiny, model, text):
    """Has the release write its bundles, in their default place, and its checkpoints. Returns what it recorded."""
    commands = {"convert": ["convert", model, "--out", folder / "converted", "--data", text, "--tokens", 256]}
    for method, flags in BUNDLES.items():
        commands[f"calibrate {method}"] = ["calibrate", tiny[0], *flags, "--data", text, "--kernels", "reference"]
        commands[f"eval {method}"] = [*evaluation(tiny[0], text, method), "--kernels", "reference"]
    job = {
        "commands": {name: list(map(str, words)) for name, words in commands.items()},
        "configs": {str(folder / "head"): FIELDS, str(folder / "layer"): FIELDS | {"qk_norm": "layer"}},
        "checkpoints": {name: str(folder / name) for name in ("converted", "head", "layer")},
        "ids": IDS,
        "out": str(folder / "recorded.pt"),
    }
    (folder / "job.json").write_text(json.dumps(job))
    script = str(Path(__file__).with_name("store.py"))
    command = [release.python, "-P", script, folder / "job.json"]
    subprocess.run(command, env=os.environ | release.variables, cwd=folder, check=True)
    release.assert_ran_its_own_code(script)
    return torch.load(folder / "recorded.pt")


def cached_bundles():
    folder = Path(os.environ["AQUASERVE_CACHE_DIR"], "bundles")
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize("method", BUNDLES)
@pytest.mark.parametrize("named", [True, False], ids=["named", "in its default place"])
def test_a_bundle_gives_the_same_losses_on_every_path(stored, tiny, text, tmp_path, method, named):
    before, (then,) = cached_bundles(), json.loads(stored["printed"][f"eval {method}"])
    flags = ("--kv-bundle", shutil.copy(stored["printed"][f"calibrate {method}"].strip(), tmp_path)) if named else ()
    (now,) = json.loads(run(*evaluation(tiny[0], text, method), *flags, "--kernels", "reference"))
    assert now["bundle"] == then["bundle"]
    for path in ("record", "hot", "rebuilt"):
        assert now["paths"][path]["kl"] == pytest.approx(then["paths"][path]["kl"], rel=0.02), path
        assert now["paths"][path]["perplexity"] == pytest.approx(then["paths"][path]["perplexity"], rel=5e-4), path
    assert cached_bundles() == before and len(before) == len(BUNDLES)


def read_prompts(server, text):
    """For prompts of three whole pages, with and without a salt: the tokens found cached, and log-probabilities.

    A bias chooses the tokens, so that rounding can't change them.
    """
    cached, logprobs = [], []
    for start, salt in ((0, None), (500, "sel de mer 日")):
        for token in range(40, 46):
            prompt = text.read_text()[start : start + 384 + token - 40]
            fields = {"cache_salt": salt, "logit_bias": {token: 100}, "max_tokens": 2, "logprobs": 0}
            reply = server.post("/v1/completions", prompt=prompt, **fields)
            cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
            logprobs += reply["choices"][0]["logprobs"]["token_logprobs"]
    return cached, logprobs


def measured_losses(server):
    names = "aquaserve:kv_loss_kl", "aquaserve:kv_loss_perplexity_rise"
    return {(one.name, one.labels["path"]): one.value for name in names for one in server.samples(name)}


def test_a_server_finds_its_bundle_and_every_page_on_disk(release, stored, tiny, text, tmp_path):
    """With `aqua`, since a page is then read in the same form whether it came from memory or from disk."""
    flags = tiny[0], *BUNDLES["fisher"], "--port", 0, "--dtype", "bfloat16", "--kv-cache", "aqua"
    flags += "--kv-cache-memory-bytes", "32M", "--kv-cache-dir", tmp_path
    old = {"python": release.python, "variables": release.variables, "cwd": release.folder}
    with serving(*flags, "--kernels", "reference", **old) as server:
        (cached, logprobs), losses = read_prompts(server, text), measured_losses(server)
    release.assert_ran_its_own_code("serve", "aquaserve.engine.worker")
    assert cached == ([0] + [384] * 5) * 2 and losses

    before = cached_bundles()
    with serving(*flags) as server:
        assert read_prompts(server, text) == ([384] * 12, pytest.approx(logprobs, abs=0.05))
        assert server.total("aquaserve:kv_pages", tier="disk") == 6
        assert measured_losses(server).items() >= losses.items()
    assert cached_bundles() == before


@pytest.mark.parametrize("name", ["converted", "head", "layer"])
def test_a_checkpoint_gives_transformers_the_same_logits(stored, folder, name):
    model, loading = AutoModelForCausalLM.from_pretrained(folder / name, output_loading_info=True)
    assert type(model) is aquaserve.moe.AoEForCausalLM and not any(loading.values())
    torch.testing.assert_close(model(torch.tensor([IDS])).logits[0], stored["logits"][name], atol=1e-4, rtol=1e-4)


def test_a_checkpoint_gives_the_engine_the_same_logprobs(stored, folder, tiny):
    for file in tiny[0].glob("tokenizer*"):
        shutil.copy(file, folder / "head")
    with aquaserve.LLM(folder / "head", kv_cache="exact", kv_cache_memory_bytes="16M") as llm:
        (result,) = llm.generate(IDS, echo=True, logprobs=0, max_tokens=0)
    expected = stored["logits"]["head"].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    assert result.logprobs["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)
