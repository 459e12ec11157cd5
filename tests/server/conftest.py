import warnings

import pytest

from tests.server import tiny_tokenizers
from tests.server.live_server import LiveServer
from tests.server.scripted_engine import ScriptedEngine


@pytest.fixture(autouse=True)
def completions_are_wanted():
    """The openai client warns on each use of /v1/completions."""
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning, "tests.server.live_server")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """All that the server reads of a model."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny_tokenizers.byte_level().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with LiveServer(ScriptedEngine, folder) as server:
        yield server


@pytest.fixture(params=tiny_tokenizers.KINDS)
def make_pretrained(request):
    return tiny_tokenizers.KINDS[request.param]
