import os
import shutil
import socket
from pathlib import Path

import pytest


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}, which .ci/run provides")


@pytest.fixture(scope="session")
def tool():
    return lambda name: shutil.which(name) or lacking(f"{name} on PATH")


@pytest.fixture(scope="session")
def image_root():
    return Path(os.environ.get("IMAGE_ROOT") or lacking("IMAGE_ROOT, a folder that dockerfile.py built")).resolve()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
