"""The promises of release 0.1.0: programs written against it keep working, and what it stored opens.

These tests are such programs. They use only public names, and spell out the release's lists. When one fails, change the
package and not the test. They allow what a later release may do: add flags, fields and keys, and accept more.
"""

import json
import os
import re

import pytest
import transformers

from tests.released.command import run

MODELS_TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"


@pytest.fixture(scope="module", autouse=True)
def clean_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AQUASERVE_") or name in ("VLLM_API_KEY", "OPENAI_API_KEY"):
                patch.delenv(name)
        patch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A file with just enough text to calibrate on."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text((json.__doc__ + re.__doc__)[:2100])
    return path


@pytest.fixture(scope="session")
def model(make_model, tiny):
    """The folder of a tiny Mixtral. It has a token for each byte, tags for thought, and a chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny[0])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = MODELS_TEMPLATE
    folder, _ = make_model("mixtral", vocab_size=len(tokenizer), num_local_experts=4, num_experts_per_tok=2)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def token_id(model):
    return transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids


@pytest.fixture(scope="module")
def bundle(model, text, tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "model.bundle"
    run("calibrate", model, "--data", text, "--kv-bits", 4, "--out", path)
    return path
