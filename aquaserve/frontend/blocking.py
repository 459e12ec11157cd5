"""The generation path for a caller that blocks."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from aquaserve.config.settings import Config
from aquaserve.engine.client import EngineClient, EngineUnavailable
from aquaserve.engine.loop import Loader
from aquaserve.frontend.frontend import Frontend
from aquaserve.frontend.input_processor import PreparedRequest
from aquaserve.frontend.request import ChoiceOutput

T = TypeVar("T")

CLOSED = "This LLM is closed."


class BlockingFrontend:
    """A Frontend on a thread and an event loop of its own.

    The engine's process lives only as long as the thread that starts it, and a notebook's thread already runs a loop.
    """

    def __init__(self, load: Loader, config: Config) -> None:
        self.started: Future[Frontend] = Future()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._lock = threading.RLock()  # so that no work is handed to the loop after it was told to end
        self._thread = threading.Thread(target=self._main, args=(load, config), name="aquaserve", daemon=True)
        self._thread.start()

    def _main(self, load: Loader, config: Config) -> None:
        async def live() -> None:
            closing = asyncio.create_task(self._closing.wait())
            closing.add_done_callback(lambda _: self.client.stop(CLOSED))  # which also ends a start
            with contextlib.closing(await Frontend.start(self.client, config.model.path, config.chat)) as frontend:
                self.started.set_result(frontend)
                await closing

        runner = asyncio.Runner(loop_factory=lambda: self._loop)
        try:
            with EngineClient(load, config.engine.stall_seconds) as self.client, runner:
                runner.run(live())
        except Exception as error:
            if not self.started.done():
                self.started.set_exception(error)

    def close(self) -> None:
        """Ends the engine's process, and waits for that."""
        with self._lock, contextlib.suppress(RuntimeError):  # the loop has ended already if the engine never loaded
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this from any thread
            self._thread.join()

    def complete(self, requests: list[PreparedRequest], on_finish: Callable[[int], object]) -> list[ChoiceOutput]:
        """Waits for whole choices. Whatever interrupts the wait also takes the requests out of the engine."""
        return self.wait(lambda: self.started.result().complete(*requests, on_finish=on_finish))

    def wait(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs a coroutine on the loop, and cancels it if the wait is interrupted."""
        future = None
        try:
            with self._lock:
                if self._closed:
                    raise EngineUnavailable(CLOSED)
                if not self._thread.is_alive():
                    raise EngineUnavailable("An LLM can't be used in a process that was forked after it was made.")
                future = asyncio.run_coroutine_threadsafe(work(), self._loop)
            return future.result()
        except CancelledError:
            raise EngineUnavailable(CLOSED) from None
        finally:
            if future:
                future.cancel()
