"""The child process that an engine runs in. No torch."""

import contextlib
import socket
import subprocess
from typing import Self

from aquaserve.engine.loop import PRELOAD
from aquaserve.system.children import start_child


class EngineProcess:
    """A process that waits on `socket` to be told which engine to load. With `preload` it imports torch meanwhile.

    On Linux it is killed when the thread that made this object ends, however it ends.
    """

    def __init__(self, *, preload: bool = False) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.child = start_child(
                "aquaserve.engine.loop",
                [str(theirs.fileno()), *[PRELOAD] * preload],
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent, also before the child has set its handlers
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver can't be reaped
            self.child.wait(10)
