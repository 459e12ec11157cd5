import warnings

import pytest

from tests.server.live_server import LiveServer
from tests.server.scripted_engine import ScriptedEngine


@pytest.fixture(autouse=True)
def completions_are_wanted():
    """The openai client warns on each use of /v1/completions."""
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning, "tests.server.live_server")


@pytest.fixture(scope="module")
def server(folder):
    with LiveServer(ScriptedEngine, folder) as server:
        yield server
