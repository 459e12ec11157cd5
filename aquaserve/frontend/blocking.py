"""The engine for a caller that blocks: plans go in, and whole answers come out, with no HTTP between."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any

from aquaserve.engine.client import EngineClient, EngineUnavailable
from aquaserve.engine.loop import Loader
from aquaserve.frontend.input_processor import Plan
from aquaserve.frontend.output_processor import Choice, Delta
from aquaserve.server.openai.reply import Reply
from aquaserve.tokenizer.detokenizer import Vocabulary
from aquaserve.worker.request import EngineInfo

_CLOSED = "This LLM is closed."


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One choice. `tool_calls` and `logprobs` have the shapes that they have over HTTP."""

    text: str
    finish_reason: str  # "stop", "length" or "tool_calls"
    reasoning: str
    tool_calls: list[dict[str, Any]]
    logprobs: dict[str, Any] | None
    prompt_tokens: int
    completion_tokens: int


class EmbeddedEngine:
    """It has a thread and an event loop of its own, since the engine's process lives only as long as the thread that
    starts it, and a notebook's thread already runs a loop."""

    def __init__(self, load: Loader, stall_seconds: float) -> None:
        self.info: Future[EngineInfo] = Future()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._lock = threading.RLock()  # so that no work is handed to the loop after it was told to end
        self._thread = threading.Thread(target=self._main, args=(load, stall_seconds), name="aquaserve", daemon=True)
        self._thread.start()

    def _main(self, load: Loader, stall_seconds: float) -> None:
        async def live() -> None:
            loading = asyncio.create_task(self.process.connect())
            closing = asyncio.create_task(self._closing.wait())
            await asyncio.wait([loading, closing], return_when=asyncio.FIRST_COMPLETED)
            if loading.done() and not loading.exception():
                self.info.set_result(loading.result())
                await closing
            self.process.stop(_CLOSED)
            await loading

        runner = asyncio.Runner(loop_factory=lambda: self._loop)
        try:
            with EngineClient(load, stall_seconds) as self.process, runner:
                runner.run(live())
        except Exception as error:
            if not self.info.done():
                self.info.set_exception(error)

    def close(self) -> None:
        """Returns once the engine's process has ended."""
        with self._lock, contextlib.suppress(RuntimeError):  # the loop has ended already if the engine never loaded
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this from any thread
            self._thread.join()

    def run(self, plans: Sequence[Plan], vocabulary: Vocabulary) -> list[Completion]:
        """Whatever interrupts the wait also takes the requests out of the engine."""
        future = None
        try:
            with self._lock:
                if self._closed:
                    raise EngineUnavailable(_CLOSED)
                if not self._thread.is_alive():
                    raise EngineUnavailable("An LLM can't be used in a process that was forked after it was made.")
                future = asyncio.run_coroutine_threadsafe(self._generate(plans, vocabulary), self._loop)
            runs = iter(future.result())
        except CancelledError:
            raise EngineUnavailable(_CLOSED) from None
        finally:
            if future:
                future.cancel()
        return [one for plan in plans for one in _completions(plan, [next(runs) for _ in plan.choices], vocabulary)]

    async def _generate(self, plans: Sequence[Plan], vocabulary: Vocabulary) -> list[list[Delta]]:
        """The deltas of each choice of each plan."""
        choices = [(plan, Choice(plan, index, vocabulary)) for plan in plans for index in range(len(plan.choices))]
        runs: list[list[Delta]] = [[] for _ in choices]
        unfinished = len(choices)
        job = self.process.submit([(prompt.tokens, params) for plan in plans for prompt, params in plan.choices])
        try:
            while unfinished:
                for _, output in await job.read():
                    plan, choice = choices[place := output.id - job.ids.start]
                    if choice.finish:
                        continue  # the engine ran on past a stop string
                    if output.finish == "error":
                        if plan.constraint and not output.error:
                            raise plan.constraint.refusal("it proved too complex partway through the output")
                        raise RuntimeError(output.error or "The engine failed to finish the request.")
                    runs[place].append(choice.push(output))
                    if choice.finish:
                        self.process.abort([output.id])
                        unfinished -= 1
        finally:
            self.process.abort(job.ids)
        return runs


def _completions(plan: Plan, runs: list[list[Delta]], vocabulary: Vocabulary) -> list[Completion]:
    reply = json.loads(Reply("", "", plan, vocabulary).whole([delta for run in runs for delta in run], 0, 0))
    found = []
    for choice, run in zip(reply["choices"], runs, strict=True):
        message = choice.get("message", {})
        found.append(
            Completion(
                text=choice.get("text") or message.get("content") or "",
                finish_reason=choice["finish_reason"],
                reasoning=message.get("reasoning", ""),
                tool_calls=message.get("tool_calls", []),
                logprobs=choice["logprobs"],
                prompt_tokens=plan.prompt_tokens,
                completion_tokens=sum(delta.generated for delta in run),
            )
        )
    return found
