"""One choice of a reply: the engine's outputs become text, scores and a reason to finish."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from aquaserve.frontend.input_processor import PreparedRequest
from aquaserve.frontend.request import Chat, ChoiceOutput, TokenScore
from aquaserve.frontend.stop_strings import StopStrings
from aquaserve.tokenizer.detokenizer import Detokenizer, Vocabulary
from aquaserve.tokenizer.reasoning import CLOSE, ChannelSplitter, SpelledSplitter, Splitter, Thinking, ThoughtSplitter
from aquaserve.tokenizer.tools.calls import CallDelta, join_calls
from aquaserve.tokenizer.tools.parsers import make_parser
from aquaserve.worker.request import EngineOutput

_UTF8_TAIL = 4  # tokens that cover any character left open at a prompt's end


def join_outputs(outputs: Sequence[ChoiceOutput]) -> ChoiceOutput:
    """A whole choice. It is its stream, joined, so the two can't differ."""
    return outputs[-1]._replace(
        first=True,
        num_tokens=sum(output.num_tokens for output in outputs),
        text="".join(output.text for output in outputs),
        scores=None if outputs[0].scores is None else [score for output in outputs for score in output.scores or ()],
        reasoning="".join(output.reasoning for output in outputs),
        calls=join_calls([call for output in outputs for call in output.calls]),
        hidden_states=[part for output in outputs for part in output.hidden_states],
        token_ids=[token for output in outputs for token in output.token_ids],
        num_reasoning_tokens=sum(output.num_reasoning_tokens for output in outputs),
        prompt_logprobs=outputs[0].prompt_logprobs,
        num_cached=outputs[0].num_cached,
    )


class OutputProcessor:
    """Follows one choice: detokenizes its tokens, stops it, and splits off reasoning and tool calls."""

    def __init__(self, prepared: PreparedRequest, own: int, index: int, vocabulary: Vocabulary) -> None:
        """`own` is the choice's number in its request, and `index` its number in the generation."""
        self.tokens = 0  # generated
        self.finish: str | None = None
        self.prepared, self._index, self._request = prepared, index, prepared.request
        self.prompt, self._params = prepared.choices[own]
        self._hidden = vocabulary.special if self._request.skip_special_tokens else frozenset()
        continues = isinstance(chat := self._request.prompts, Chat) and chat.continue_final_message
        self._detokenizer = Detokenizer(vocabulary, verbatim=bool(prepared.constraint) or continues)
        self._stops = StopStrings(self._request.stop, self._request.include_stop, dict(prepared.stop_marks.values()))
        self._offset = 0
        self._splitter: Splitter = ThoughtSplitter(Thinking.NO, vocabulary)
        if prepared.thinking is Thinking.CHANNELS:
            self._splitter = ChannelSplitter(vocabulary, bool(prepared.calling))
        elif prepared.thinking is not Thinking.NO:
            has_tags = CLOSE in vocabulary.added
            self._splitter = ThoughtSplitter(prepared.thinking, vocabulary) if has_tags else SpelledSplitter()
        self._calls = make_parser(prepared.calling) if prepared.calling else None
        self._called = False
        if prepared.calling and self._calls:  # the parser needs them, special or not
            self._hidden -= {vocabulary.added.get(tag) for tag in prepared.calling.format.tags}

    @property
    def num_cached_tokens(self) -> int:
        """How many tokens it is known to have had in the cache. The last one drawn is never computed."""
        return len(self.prompt.tokens) + max(self.tokens - 1, 0) if self.tokens or self.finish else 0

    def push(self, output: EngineOutput, arrival: float = 0) -> ChoiceOutput:
        """Takes each of the request's outputs in turn, until `finish` is set."""
        first, token, thought = self.tokens == 0, output.token, self._splitter.in_thought
        echo, scores = self._begin(output) if first else ("", [])
        if token is not None:
            self.tokens += 1
            scores.append(TokenScore(token, output.logprob, self._offset))
        tag = "" if token is None or output.finish == "stop" else self._splitter.tag(token)
        reasoning, text, in_channel = self._splitter.split(self._decode(output, tag), tag, bool(output.finish))
        text, reason = self._stop(output, text, tag)
        text, calls = self._read_calls(text, in_channel)
        ids = () if token is None else (token,)
        return ChoiceOutput(
            self._index, first, len(ids), echo + text, None if self._params.logprobs is None else scores, self.finish,
            reasoning if self.prepared.include_reasoning else "", calls, output.hidden_states, arrival, ids,
            len(ids) * (thought or self._splitter.in_thought), reason, output.prompt_logprobs, output.cached_tokens,
            output.started,
        )  # fmt: skip

    def progress(self, output: EngineOutput) -> ChoiceOutput:
        """Takes an output that comes before the first token's."""
        return ChoiceOutput(
            self._index, False, 0, "", None, None, num_cached=output.cached_tokens, progress=output.progress
        )

    def _decode(self, output: EngineOutput, tag: str) -> str:
        """The text that a token completes, less the tag that it is. An EOS or stop token is scored, but not shown."""
        token, piece = output.token, ""
        shown = output.finish != "stop" or (self._request.include_stop and token in self._params.stop_token_ids)
        if token is not None and shown and (tag or token not in self._hidden):
            piece = self._detokenizer.push(token)
        self._offset += len(piece)
        rest = self._detokenizer.flush() if output.finish else ""
        return ("" if tag else piece) + rest

    def _stop(self, output: EngineOutput, text: str, tag: str) -> tuple[str, str | int | None]:
        """Sets `finish`, and returns the answer's text that is safe to send. Of reasoning only its tags can stop it."""
        marks, armed = self.prepared.stop_marks, self.tokens > self._params.min_tokens
        if output.token in marks and output.token in self._hidden and not (tag or self._splitter.in_thought):
            text += marks[output.token][1] * (output.finish != "stop")
        text = self._stops.push(text, armed)
        reason: str | int | None = self._stops.found or (tag if armed and tag in self._request.stop else None)
        self.finish = "stop" if reason else output.finish
        if not reason and output.finish == "stop" and output.token in self._request.params.stop_token_ids:
            reason = output.token
        return text + self._stops.flush() if self.finish else text, reason

    def _read_calls(self, text: str, in_channel: Sequence[CallDelta]) -> tuple[str, Sequence[CallDelta]]:
        if not (reader := self._calls):
            self._called |= bool(in_channel)
            self.finish = "tool_calls" if self._called and self.finish == "stop" else self.finish
            return text, in_channel
        content, calls = reader.push(text)
        if self.finish or reader.done:
            rest, last = reader.flush()
            content, calls = content + rest, join_calls(calls + last)
            cut = reader.cut_short or (self.finish == "length" and not reader.done)
            self.finish = "length" if cut else "tool_calls" if reader.calls else self.finish
        return content, calls

    def _begin(self, output: EngineOutput) -> tuple[str, list[TokenScore]]:
        """The prompt's echo and its scores. A completion's text goes on from its prompt's, and a chat's starts anew.

        So does a constrained one, since its grammar knows nothing of a character that the prompt left open.
        """
        prompt = self.prompt
        if not self._request.echo:
            if not (isinstance(self._request.prompts, Chat) or self.prepared.constraint):
                for token in prompt.tokens[-_UTF8_TAIL:]:
                    self._detokenizer.push(token)
            return "", []
        pieces = [""] * prompt.added + [self._detokenizer.push(token) for token in prompt.tokens[prompt.added :]]
        pieces[-1] += self._detokenizer.flush() if self.prepared.constraint else ""
        text = "".join(pieces) if prompt.text is None else prompt.text
        self._offset = len(text)
        if (count := self._params.logprobs) is None:
            return text, []
        logprobs = (None, *(replace(one, top=one.top[:count]) for one in output.prompt_logprobs or ()))
        offsets = accumulate(map(len, pieces[:-1]), initial=0)
        return text, [
            TokenScore(token, logprob, min(offset, len(text)))
            for token, logprob, offset in zip(prompt.tokens, logprobs, offsets, strict=True)
        ]
