"""One choice of a reply: the engine's outputs become text, scores and a reason to finish."""

from collections.abc import Sequence
from itertools import accumulate

from aquaserve.frontend.input_processor import PreparedRequest
from aquaserve.frontend.request import Chat, ChoiceOutput, TokenScore
from aquaserve.frontend.stop_strings import StopStrings
from aquaserve.tokenizer.detokenizer import Detokenizer, Vocabulary
from aquaserve.tokenizer.reasoning import CLOSE, GAP, OPEN, Thinking
from aquaserve.tokenizer.tool_calls import CallDelta, ToolCallParser, join_calls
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
        self._stops = StopStrings(self._request.stop)
        self._offset = 0
        self._thinking = prepared.thinking
        self._gap = 0  # how many newlines may yet be dropped, after a tag
        self._blank = True  # the text so far is only white space
        self._calls = ToolCallParser(prepared.calling) if prepared.calling else None
        self._tags = {} if prepared.thinking is Thinking.NO else {vocabulary.added[tag]: tag for tag in (OPEN, CLOSE)}
        if prepared.calling:  # the reader needs them, special or not
            format = prepared.calling.format
            self._hidden -= {vocabulary.added.get(tag) for tag in (*format.openers, format.closer)}

    @property
    def num_cached_tokens(self) -> int:
        """How many tokens it is known to have had in the cache. The last one drawn is never computed."""
        return len(self.prompt.tokens) + max(self.tokens - 1, 0) if self.tokens or self.finish else 0

    def push(self, output: EngineOutput, arrival: float = 0) -> ChoiceOutput:
        """Takes each of the request's outputs in turn, until `finish` is set."""
        first = self.tokens == 0
        echo, scores = self._begin(output) if first else ("", [])
        piece = ""
        tag = "" if output.finish == "stop" else self._tag(output.token)
        if output.token is not None:
            self.tokens += 1
            scores.append(TokenScore(output.token, output.logprob, self._offset))
            # The engine finishes with "stop" on an EOS or stop token, which is counted and scored but not shown.
            if output.finish != "stop" and (tag or output.token not in self._hidden):
                piece = self._detokenizer.push(output.token)
        if output.finish:
            piece += self._detokenizer.flush()
        self._offset += len(piece)
        text = self._stops.push(piece, armed=self.tokens > self._params.min_tokens)
        self.finish = "stop" if self._stops.found else output.finish
        if self.finish or tag:
            text += self._stops.flush()
        reasoning, text = self._split(text if self._stops.found else text.removesuffix(tag), tag)
        text, calls = self._read_calls(self._calls, text) if self._calls else (text, [])
        scored = None if self._params.logprobs is None else scores
        generated = int(output.token is not None)
        text, hidden = echo + text, output.hidden_states
        return ChoiceOutput(self._index, first, generated, text, scored, self.finish, reasoning, calls, hidden, arrival)

    def _tag(self, token: int | None) -> str:
        """The tag that this token is, if it opens or closes the thought here."""
        tag = "" if token is None or self._thinking is Thinking.NO else self._tags.get(token, "")
        return tag if (self._blank if tag == OPEN else self._thinking is Thinking.YES) else ""

    def _split(self, text: str, tag: str) -> tuple[str, str]:
        """Divides text into reasoning and content. The tag, if there is one, came after it."""
        while self._gap and text:
            text, self._gap = (text[1:], self._gap - 1) if text[0] == "\n" else (text, 0)
        self._blank = self._blank and not text.strip()
        thought = self._thinking is Thinking.YES
        if tag:
            self._thinking, self._gap = (Thinking.YES, 1) if tag == OPEN else (Thinking.NO, len(GAP))
        return (text if self.prepared.include_reasoning else "", "") if thought else ("", text)

    def _read_calls(self, reader: ToolCallParser, text: str) -> tuple[str, list[CallDelta]]:
        content, calls = reader.push(text)
        if self.finish or reader.done:
            content += reader.flush()
            cut = reader.cut_short or (self.finish == "length" and not reader.done)
            self.finish = "length" if cut else "tool_calls" if reader.calls else self.finish
        return content, calls

    def _begin(self, output: EngineOutput) -> tuple[str, list[TokenScore]]:
        """The prompt's echo and its scores. A completion's text goes on from its prompt's, and a chat's starts anew."""
        prompt = self.prompt
        if not self._request.echo:
            if not isinstance(self._request.prompts, Chat):
                for token in prompt.tokens[-_UTF8_TAIL:]:
                    self._detokenizer.push(token)
            return "", []
        pieces = [""] * prompt.added + [self._detokenizer.push(token) for token in prompt.tokens[prompt.added :]]
        text = "".join(pieces) if prompt.text is None else prompt.text
        self._offset = len(text)
        if self._params.prompt_logprobs is None:
            return text, []
        logprobs = (None, *(output.prompt_logprobs or ()))
        offsets = accumulate(map(len, pieces[:-1]), initial=0)
        return text, [
            TokenScore(token, logprob, min(offset, len(text)))
            for token, logprob, offset in zip(prompt.tokens, logprobs, offsets, strict=True)
        ]
