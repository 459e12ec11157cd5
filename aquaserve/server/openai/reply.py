"""Translates a generation's outputs into OpenAI's replies, whole or in chunks."""

import time
from typing import Any

from aquaserve.frontend.input_processor import PreparedRequest
from aquaserve.frontend.request import ChoiceOutput, TokenScore
from aquaserve.server.http.errors import DONE, event
from aquaserve.server.openai import responses as api
from aquaserve.server.openai.requests import Body, ChatBody
from aquaserve.tokenizer.detokenizer import Vocabulary
from aquaserve.tokenizer.tools.calls import CallDelta
from aquaserve.worker.request import Logprob


def ranked_logprobs(token: int, logprob: Logprob, count: int) -> dict[int, tuple[float, int | None]]:
    """A token and so many alternatives, each with its log-probability and, if it is among those, its rank."""
    found: dict[int, tuple[float, int | None]] = {token: (logprob.value, None)}
    return found | {id: (value, rank) for rank, (id, value) in enumerate(logprob.top[:count], 1)}


class OpenAIReply:
    """Serializes one request's outputs as a completion or a chat completion, whole or streamed."""

    def __init__(self, id: str, model: str, body: Body, prepared: PreparedRequest, vocabulary: Vocabulary) -> None:
        self.streams, self._chat, self._options = body.stream, isinstance(body, ChatBody), body.stream_options
        self._body, self._prepared, self._vocabulary = body, prepared, vocabulary
        self._prompt_tokens, self._reasoning_tokens = prepared.prompt_tokens, 0
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self._chat else "text_completion"
        self._head: dict[str, Any] = {"id": id, "object": kind, "created": int(time.time()), "model": model}
        self._chunk = api.ChatCompletionChunk if self._chat else api.CompletionChunk

    def chunks(self, outputs: list[ChoiceOutput], generated: int, cached: int) -> bytes:
        """Returns a server-sent event for each output. `generated` counts the tokens that came before them."""
        events, options = [], self._options
        for output in outputs:
            generated += output.num_tokens
            self._reasoning_tokens += output.num_reasoning_tokens
            chunk = self._chunk(
                **self._head, choices=[self.choice(output)], **self._of_prompt(output) if self._chat else {}
            )
            if output.progress:
                total = len(self._prepared.choices[output.choice][0].tokens)
                chunk.prompt_progress = api.PromptProgress(
                    total=total, cache=output.num_cached, processed=output.progress
                )
            if options.include_usage:
                chunk.usage = self._usage(generated, cached) if options.continuous_usage_stats else None
            events.append(event(chunk.dump()))
        return b"".join(events)

    def end_of_stream(self, generated: int, cached: int) -> bytes:
        last = self._chunk(**self._head, choices=[], usage=self._usage(generated, cached))
        return event(last.dump()) + DONE if self._options.include_usage else DONE

    def whole(self, choices: list[ChoiceOutput], generated: int, cached: int) -> bytes:
        kind = api.ChatCompletion if self._chat else api.Completion
        self._reasoning_tokens = sum(choice.num_reasoning_tokens for choice in choices)
        fields = self._head | (self._of_prompt(choices[0]) if self._chat else {})
        return kind(**fields, choices=list(map(self.choice, choices)), usage=self._usage(generated, cached)).dump()

    def _of_prompt(self, output: ChoiceOutput) -> dict[str, Any]:
        """What was asked about a choice's prompt. It comes with the first output."""
        body, fields = self._body, dict[str, Any]()
        if output.first and body.return_token_ids:
            fields["prompt_token_ids"] = self._prepared.choices[output.choice][0].tokens
        if output.first and (count := body.prompt_logprobs) is not None:
            scored = zip(self._prepared.choices[output.choice][0].tokens[1:], output.prompt_logprobs or (), strict=True)
            fields["prompt_logprobs"] = [None, *(self._ranked(token, logprob, count) for token, logprob in scored)]
        return fields

    def _ranked(self, token: int, logprob: Logprob, count: int) -> dict[str, api.RankedLogprob]:
        return {
            str(id): api.RankedLogprob(logprob=value, rank=rank, decoded_token=self._vocabulary.label(id))
            for id, (value, rank) in ranked_logprobs(token, logprob, count).items()
        }

    def choice(self, output: ChoiceOutput) -> Any:
        score = self._chat_logprobs if self._chat else self._completion_logprobs
        shared: dict[str, Any] = {"index": output.choice, "finish_reason": output.finish}
        shared["logprobs"] = None if output.scores is None else score(output.scores)
        shared |= {"stop_reason": output.stop_reason} if output.finish else {}
        shared |= {"token_ids": output.token_ids} if self._body.return_token_ids else {}
        if not self._chat:
            return api.CompletionChoice(text=output.text, **shared, **self._of_prompt(output))
        message = api.ReplyMessage(content=output.text or (None if output.calls or output.reasoning else ""))
        if output.first:
            message.role = "assistant"
        if output.reasoning:
            message.reasoning = message.reasoning_content = output.reasoning
        if output.calls:
            message.tool_calls = [self._call(call) for call in output.calls]
        return (
            api.ChatChunkChoice(delta=message, **shared) if self.streams else api.ChatChoice(message=message, **shared)
        )

    def _usage(self, generated: int, cached: int) -> api.Usage:
        return api.Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=generated,
            total_tokens=self._prompt_tokens + generated,
            prompt_tokens_details=api.PromptTokensDetails(cached_tokens=cached),
            completion_tokens_details=api.CompletionTokensDetails(reasoning_tokens=self._reasoning_tokens),
        )

    def _call(self, call: CallDelta) -> api.ReplyToolCall:
        written = api.ReplyToolCall(function=api.FunctionCall(arguments=call.arguments))
        if self.streams:
            written.index = call.index
        if call.id:
            written.id, written.type, written.function.name = call.id, "function", call.name
        return written

    def _chat_logprobs(self, scores: list[TokenScore]) -> api.ChatLogprobs:
        def entry(token: int, value: float) -> dict[str, Any]:
            vocabulary = self._vocabulary
            return {"token": vocabulary.label(token), "logprob": value, "bytes": list(vocabulary.bytes_of(token))}

        content = [
            entry(token, logprob.value) | {"top_logprobs": [entry(*top) for top in logprob.top]}
            for token, logprob, _ in scores
            if logprob
        ]
        return api.ChatLogprobs.model_validate({"content": content})

    def _completion_logprobs(self, scores: list[TokenScore]) -> api.CompletionLogprobs:
        def alternatives(score: TokenScore) -> dict[str, float] | None:
            if not score.logprob:
                return None
            labelled: dict[str, float] = {}
            for token, value in (*score.logprob.top, (score.token, score.logprob.value)):
                labelled.setdefault(self._vocabulary.label(token), value)  # of two that read alike, the likelier
            return labelled

        return api.CompletionLogprobs(
            tokens=[self._vocabulary.label(score.token) for score in scores],
            token_logprobs=[score.logprob.value if score.logprob else None for score in scores],
            top_logprobs=[alternatives(score) for score in scores],
            text_offset=[score.offset for score in scores],
        )
