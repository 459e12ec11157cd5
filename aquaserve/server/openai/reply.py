"""OpenAI's shapes for an answer, whole or in chunks."""

import time
from itertools import chain
from typing import Any

from pydantic_core import to_json

from aquaserve.frontend.input_processor import Plan
from aquaserve.frontend.output_processor import Delta, Score
from aquaserve.tokenizer.detokenizer import Vocabulary
from aquaserve.tokenizer.tool_calls import CallDelta, join_calls

DONE = b"data: [DONE]\n\n"


def event(data: bytes) -> bytes:
    # JSON leaves these three as they are, but a client that splits lines as Python does would break the event there.
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: %b\n\n" % data


class Reply:
    def __init__(self, id: str, model: str, plan: Plan, vocabulary: Vocabulary) -> None:
        self._plan = plan
        self._vocabulary = vocabulary
        kind = ("chat.completion.chunk" if plan.stream else "chat.completion") if plan.chat else "text_completion"
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    def chunks(self, deltas: list[Delta], generated: int, cached: int) -> bytes:
        """An event for each delta. `generated` counts the tokens that came before them."""
        events = []
        for delta in deltas:
            generated += delta.generated
            chunk = {**self._head, "choices": [self._choice(delta)]}
            if self._plan.final_usage:
                chunk["usage"] = self._usage(generated, cached) if self._plan.running_usage else None
            events.append(event(to_json(chunk)))
        return b"".join(events)

    def end_of_stream(self, generated: int, cached: int) -> bytes:
        if not self._plan.final_usage:
            return DONE
        return event(to_json({**self._head, "choices": [], "usage": self._usage(generated, cached)})) + DONE

    def whole(self, deltas: list[Delta], generated: int, cached: int) -> bytes:
        """The unstreamed answer is the stream, joined, so the two can't differ."""
        runs: list[list[Delta]] = [[] for _ in self._plan.choices]
        for delta in deltas:
            runs[delta.index].append(delta)
        choices = []
        for index, run in enumerate(runs):
            scores = None if run[0].scores is None else list(chain.from_iterable(delta.scores or () for delta in run))
            text = "".join(delta.text for delta in run)
            tokens = sum(delta.generated for delta in run)
            reasoning = "".join(delta.reasoning for delta in run)
            calls = join_calls([call for delta in run for call in delta.calls])
            choices.append(self._choice(Delta(index, True, tokens, text, scores, run[-1].finish, reasoning, calls)))
        return to_json({**self._head, "choices": choices, "usage": self._usage(generated, cached)})

    def _usage(self, generated: int, cached: int) -> dict[str, Any]:
        return {
            "prompt_tokens": self._plan.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._plan.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _choice(self, delta: Delta) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": delta.index}
        if self._plan.chat:
            choice["delta" if self._plan.stream else "message"] = self._message(delta)
        else:
            choice["text"] = delta.text
        logprobs = self._chat_logprobs if self._plan.chat else self._completion_logprobs
        choice["logprobs"] = None if delta.scores is None else logprobs(delta.scores)
        choice["finish_reason"] = delta.finish
        return choice

    def _message(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if delta.first else {}
        message["content"] = delta.text or (None if delta.calls or delta.reasoning else "")
        if delta.reasoning:  # vLLM's name today, and the one that it had before, which many clients still read
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._call(call) for call in delta.calls]
        return message

    def _call(self, call: CallDelta) -> dict[str, Any]:
        place: dict[str, Any] = {"index": call.index} if self._plan.stream else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _chat_logprobs(self, scores: list[Score]) -> dict[str, Any]:
        def entry(token: int, value: float) -> dict[str, Any]:
            vocabulary = self._vocabulary
            return {"token": vocabulary.label(token), "logprob": value, "bytes": list(vocabulary.bytes_of(token))}

        return {
            "content": [
                entry(score.token, score.logprob.value) | {"top_logprobs": [entry(*top) for top in score.logprob.top]}
                for score in scores
                if score.logprob
            ]
        }

    def _completion_logprobs(self, scores: list[Score]) -> dict[str, Any]:
        def alternatives(score: Score) -> dict[str, float] | None:
            if not score.logprob:
                return None
            labelled: dict[str, float] = {}
            for token, value in (*score.logprob.top, (score.token, score.logprob.value)):
                labelled.setdefault(self._vocabulary.label(token), value)  # of two that read alike, the likelier
            return labelled

        return {
            "tokens": [self._vocabulary.label(score.token) for score in scores],
            "token_logprobs": [score.logprob.value if score.logprob else None for score in scores],
            "top_logprobs": [alternatives(score) for score in scores],
            "text_offset": [score.offset for score in scores],
        }
