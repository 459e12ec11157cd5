import importlib.util

import pytest
import torch

from tests.kernels.triton.worker import Worker

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def run():
    """Calls a function with a back end: on the GPU if there is one, and otherwise under the interpreter."""
    gpu = torch.cuda.is_available()
    with Worker("cuda" if gpu else "cpu", interpret=not gpu) as worker:
        yield worker


@pytest.fixture(scope="session")
def passes(run):
    def check(function, *args):
        results = run(function, *args)
        assert results
        assert [result for result in results if not result.passed] == []

    return check
