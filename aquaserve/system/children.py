"""Child processes that run this same package, and don't outlive their parent."""

import ctypes
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

FROZEN_SECONDS = 5  # without a sign of life, or a thread that is trying to run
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


def describe_end(child: "subprocess.Popen[bytes]") -> str:
    """What became of a child that has closed its socket, as the rest of a sentence."""
    try:
        status = child.wait(1)  # its socket closes a moment before its status is known
    except subprocess.TimeoutExpired:
        return "closed its connection"
    if status == -signal.SIGKILL:
        return "was killed, perhaps because the machine ran out of memory"
    return f"was ended by a signal: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"


def may_be_working(pid: int) -> bool:
    """Whether a silent process may be holding the GIL, starved of CPU time or waiting for a disk. Only Linux tells."""
    try:
        states = {path.read_bytes().rpartition(b") ")[2][:1] for path in Path(f"/proc/{pid}/task").glob("*/stat")}
    except OSError:  # a thread has just ended
        return True
    return not states or bool(states & {b"R", b"D"})


if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    sys.exit(importlib.import_module(sys.argv.pop(1)).main())
