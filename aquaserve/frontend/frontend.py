"""The one generation path. HTTP, `LLM`, `eval` and the replicas all go through it, and only translate at its ends.

prepared = frontend.inputs.prepare(GenerationRequest(...))
with frontend.generate(prepared) as generation:
    async for outputs in generation:
        ...
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Self

from aquaserve.config.settings import ChatConfig
from aquaserve.engine.client import EngineClient, EngineConnection
from aquaserve.frontend.defaults import read_family, read_sampling_defaults
from aquaserve.frontend.input_processor import InputProcessor, PreparedRequest
from aquaserve.frontend.output_processor import OutputProcessor, join_outputs
from aquaserve.frontend.request import ChoiceOutput
from aquaserve.system.errors import InvalidRequest
from aquaserve.tokenizer.detokenizer import Vocabulary
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import EngineOutput


class GenerationFailed(Exception):
    """A request failed inside the engine, through no fault of its own."""


class Generation:
    """Requests that are in the engine. Iterate over it for their outputs. Leaving its `with` aborts what is left."""

    def __init__(self, engine: EngineConnection, requests: tuple[PreparedRequest, ...], vocabulary: Vocabulary) -> None:
        places = [(prepared, own) for prepared in requests for own in range(len(prepared.choices))]
        self.choices = [OutputProcessor(*place, index, vocabulary) for index, place in enumerate(places)]
        self.num_unfinished = len(places)
        self.num_generated = self.num_cached = 0  # tokens. A prompt's count once, as its first choice found them.
        self._leads = {index for index, (prepared, own) in enumerate(places) if own % prepared.request.n == 0}
        self._engine = engine
        self.batch = engine.submit([(prompt.tokens, params) for one in requests for prompt, params in one.choices])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.abort(self.batch.ids)

    def __aiter__(self) -> AsyncIterator[list[ChoiceOutput]]:
        return self

    async def __anext__(self) -> list[ChoiceOutput]:
        """Waits for the engine's next outputs, and gives what they add to the choices."""
        if not self.num_unfinished:
            raise StopAsyncIteration
        news = []
        for arrival, output in await self.batch.read():
            choice = self.choices[output.id - self.batch.ids.start]
            if choice.finish:
                continue  # the engine ran on past a stop string
            if output.finish == "error":
                raise _failure(choice.prepared, output)
            if output.progress:
                news.append(choice.progress(output))
                continue
            if choice.prepared.request.echo and not choice.tokens:
                news.append(new := await asyncio.to_thread(choice.push, output, arrival))  # decodes the whole prompt
            else:
                news.append(new := choice.push(output, arrival))
            self.num_generated += new.num_tokens
            self.num_cached += output.cached_tokens if new.choice in self._leads else 0
            if new.finish:
                self._engine.abort([output.id])
                self.num_unfinished -= 1
        return news


def whole_choices(outputs: list[ChoiceOutput]) -> list[ChoiceOutput]:
    """Joins all of a generation's outputs into one for each choice, in order."""
    runs: dict[int, list[ChoiceOutput]] = {}
    for output in outputs:
        runs.setdefault(output.choice, []).append(output)
    return [join_outputs(runs[choice]) for choice in sorted(runs)]


def _failure(prepared: PreparedRequest, output: EngineOutput) -> Exception:
    if output.error_code == "grammar" and prepared.constraint:
        return prepared.constraint.refusal("it proved too complex partway through the output")
    if output.error_code == "context_length_exceeded":
        return InvalidRequest(output.error or "", "prompt", output.error_code)
    return GenerationFailed(output.error or "The engine failed to finish the request.")


class Frontend:
    """An engine with its tokenizer: requests in, typed outputs out."""

    def __init__(self, engine: EngineConnection, inputs: InputProcessor) -> None:
        self.engine, self.inputs, self.vocabulary = engine, inputs, inputs.tokenizer.vocabulary

    @classmethod
    async def start(cls, engine: EngineClient, folder: Path, chat: ChatConfig) -> Self:
        """Loads the tokenizer in a model's folder while the engine loads, and waits for that. Raises UserError."""
        tokenizer = Tokenizer.load(folder, chat.chat_template, chat.tool_call_parser, chat.default_chat_template_kwargs)
        defaults = read_sampling_defaults(folder, chat)
        await engine.connect()
        return cls(engine, InputProcessor(engine, tokenizer, defaults, chat, read_family(folder)))

    def generate(self, *requests: PreparedRequest) -> Generation:
        """Submits requests together. Their choices are numbered in order, from the first one's to the last one's."""
        return Generation(self.engine, requests, self.vocabulary)

    async def complete(
        self, *requests: PreparedRequest, on_finish: Callable[[int], object] = int
    ) -> list[ChoiceOutput]:
        """Generates to the end, and returns the whole choices. `on_finish` hears how many more have ended."""
        outputs: list[ChoiceOutput] = []
        with self.generate(*requests) as generation:
            async for news in generation:
                outputs += news
                if ended := sum(bool(output.finish) for output in news):
                    on_finish(ended)
        return whole_choices(outputs)

    def close(self) -> None:
        self.inputs.trial.close()
