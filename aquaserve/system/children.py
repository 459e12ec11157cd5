"""Child processes that run this same package, and don't outlive their parent."""

import ctypes
import importlib
import os
import signal
import subprocess
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_child(module: str, arguments: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Runs `module.main()`. On Linux the child is killed when the calling thread ends, however it ends.

    Not multiprocessing, which would import the caller's main module again.
    """
    # A child has its settings from its arguments, which a flag's variable must not add to.
    env = {k: v for k, v in os.environ.items() if not k.startswith("AQUASERVE_") or k == "AQUASERVE_CACHE_DIR"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, module, *arguments],
        env=env | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        **options,
    )


if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    sys.exit(importlib.import_module(sys.argv.pop(1)).main())
